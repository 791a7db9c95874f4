"""Describes each collective once, for the schedule, the deadlock check, the report, the page and the MLIR."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import fx

from ruda_compile import ops
from ruda_compile.analysis.costs import gathered_bytes, result_bytes, rows_move_less, shard_bytes
from ruda_compile.ir.graph import map_sizes
from ruda_compile.ir.layout import Layout
from ruda_compile.ir.parts import parts_of
from ruda_compile.ir.sharding import TENSOR
from ruda_compile.ir.sizes import Size
from ruda_compile.ir.specs import arguments, spec_of
from ruda_compile.ops.step_samples import sum_over_ranks


class Transfer(NamedTuple):
    """One collective. `bytes` is the size of the unsharded tensors; for an all-to-all, of what is sent."""

    kind: str
    group: str
    bytes: int


class Setting(NamedTuple):
    """`value` gives a size its number."""

    layout: Layout
    value: Callable[[Size], int]

    def bytes(self, nodes: Sequence[fx.Node]) -> int:
        return sum(self.value(result_bytes(node)) for node in nodes)


class Collective(NamedTuple):
    """`event` is the kind of event as which the ranks merge it into one order, whatever graphs they run.

    The others are part of an expert layer's event, or stay among ranks that run one step together.
    """

    transfer: Callable[[fx.Node, Setting], Transfer]
    why: str
    event: str | None = None


def _gather(node: fx.Node, setting: Setting) -> Transfer:
    bucket = setting.layout.bucket_named[arguments(node)[0]]
    return Transfer("all_gather", bucket.group, gathered_bytes(setting.layout, bucket))


def _reduce(node: fx.Node, setting: Setting) -> Transfer:
    name, _, gradients = arguments(node)
    return Transfer("reduce_scatter", setting.layout.bucket_named[name].group, setting.bytes(gradients))


def _reduce_rows(node: fx.Node, setting: Setting) -> Transfer:
    (_, (name,), rows, ids, _), mesh = arguments(node), setting.layout.mesh
    height, width = map(setting.value, setting.layout.parameters[name].local_spec.shape)
    if rows_move_less(height, setting.value(spec_of(ids).numel), mesh.shards):
        return Transfer("all_gather", mesh.shard_group, mesh.shards * setting.bytes([rows, ids]))
    itemsize = ops.accumulation_dtype(spec_of(rows).dtype).itemsize
    return Transfer("reduce_scatter", mesh.shard_group, height * width * itemsize)


def _all_to_all(node: fx.Node, setting: Setting) -> Transfer:
    args = arguments(node)
    counts = args[0] if node.target is ops.all_to_all_counts else arguments(args[1].args[0])[0]
    degree = setting.value(spec_of(counts).shape[0])
    return Transfer("all_to_all", setting.layout.mesh.axes(degree).expert, setting.bytes(args[:1]))


def _along(kind: str) -> Callable[[fx.Node, Setting], Transfer]:
    def transfer(node: fx.Node, setting: Setting) -> Transfer:
        """Shorter parts are padded to the longest."""
        _, axis, *where = arguments(node)
        split, shape = map_sizes(where, setting.value)
        parts = parts_of(shape, split, setting.layout.group_size(axis))
        return Transfer(kind, axis, len(parts) * parts[-1].numel * spec_of(node).dtype.itemsize)

    return transfer


def _over_stage(node: fx.Node, setting: Setting) -> Transfer:
    return Transfer("all_reduce", setting.layout.mesh.stage_group, setting.bytes([node]))


def _class_range(node: fx.Node, setting: Setting) -> Transfer:
    """The loss does this a chunk of labels at a time, and leaves out those that it ignores."""
    labels, axis = arguments(node)[:2]
    each = 2 * ops.accumulation_dtype(spec_of(next(iter(node.users)).args[0]).dtype).itemsize
    return Transfer(
        "all_gather", axis, setting.layout.group_size(axis) * each * setting.value(spec_of(labels).numel)
    )


_EXPERTS_ELSEWHERE = "other ranks own some of the experts that the tokens chose"
COLLECTIVES: dict[Any, Collective] = {
    ops.gather: Collective(_gather, "the parameters are sharded", "gather"),
    ops.reduce_scatter: Collective(_reduce, "the ranks have different samples", "reduce"),
    ops.reduce_rows: Collective(_reduce_rows, "each rank looked up its own rows of the table", "reduce rows"),
    ops.step_total: Collective(_over_stage, "the loss is a function of sums over the whole batch", "total"),
    sum_over_ranks: Collective(_over_stage, "a sum over the whole batch flows back into its samples", "sum"),
    ops.all_to_all_counts: Collective(_all_to_all, "the experts' owners must know how many tokens come"),
    ops.all_to_all: Collective(_all_to_all, _EXPERTS_ELSEWHERE),
    ops.start_all_to_all: Collective(_all_to_all, _EXPERTS_ELSEWHERE),
    ops.all_gather_along: Collective(_along("all_gather"), "a split value is needed whole"),
    ops.reduce_scatter_along: Collective(_along("reduce_scatter"), "a partial sum is needed complete"),
    ops.all_to_all_along: Collective(
        lambda node, setting: Transfer("all_to_all", arguments(node)[1], setting.bytes(arguments(node)[:1])),
        "a value is needed split in another way",
    ),
    ops.send: Collective(
        lambda node, setting: Transfer("send", "pipeline", setting.bytes(arguments(node)[2])),
        "another stage goes on from these values",
    ),
    ops.all_reduce: Collective(
        lambda node, setting: Transfer("all_reduce", arguments(node)[1], setting.bytes([node])),
        "a partial sum is needed complete",
    ),
    ops.class_range: Collective(
        _class_range, "the softmax of the loss needs the sum over all ranks' classes"
    ),
}


def once_a_step(layout: Layout, stage: int, trained: Sequence[str]) -> list[tuple[Transfer, str]]:
    """The all-reduces with which the runtime adds up the gradients of copied shards, and why."""
    shards, of_replicas = shard_bytes(layout, stage), "the replicas have different samples"
    by_bucket: Counter[str | None] = Counter()
    for name in trained:
        by_bucket[None if layout.parameters[name].copies > 1 else layout.bucket_of[name].name] += shards[name]
    found = [(Transfer("all_reduce", "replicas", size), of_replicas) for size in by_bucket.values()]
    if by_bucket[None]:
        found.append(
            (Transfer("all_reduce", TENSOR, by_bucket[None]), "unsplit parameters have partial gradients")
        )
    return [pair for pair in found if layout.group_size(pair[0].group) > 1]


def why(node: fx.Node) -> str | None:
    """The reason for a collective, as the pass that made it gave it; None for any other node."""
    return node.meta.get("why") or COLLECTIVES[node.target].why if node.target in COLLECTIVES else None
