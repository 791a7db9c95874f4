"""The arithmetic and the memory that a step needs, as functions of its sizes."""

import operator
from collections.abc import Mapping
from functools import cache

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.ir.flatten import flat_graph
from ruda_compile.ir.graph import arguments, spec_of, tensor_specs
from ruda_compile.ir.layout import Bucket, Layout
from ruda_compile.ir.sizes import Size, evaluate, minimum, symbol
from ruda_compile.ir.step import Step

aten = torch.ops.aten

# A memory budget allows for one expert rank receiving this many times its even share of the pairs.
ROUTING_IMBALANCE = 1.5

_ALIASES = (
    aten.view.default,
    aten.permute.default,
    aten.expand.default,
    aten.slice.Tensor,
    ops.rescale,
    ops.stack_rows,
)
_TICKS = 1024


def flops(node: fx.Node) -> Size:
    """Those of products and attention. The backward of attention counts as twice its forward."""
    args = arguments(node)
    if node.target in (ops.matmul, ops.grouped_matmul, aten.bmm.default):
        return 2 * spec_of(node).numel * spec_of(args[0]).shape[-1]
    if node.target is ops.grouped_outer:
        return 2 * spec_of(args[0]).numel * spec_of(args[1]).shape[1]
    if node.target is ops.linear_cross_entropy:
        return 2 * spec_of(args[0]).shape[0] * spec_of(args[1]).numel * (1 + sum(args[-1][:2]))
    if node.target in (ops.attention, ops.attention_backward):
        inputs = args if node.target is ops.attention else args[3:]
        query, key, values = (spec_of(part).shape for part in inputs[:3])
        products = 2 * query[0] * query[1] * query[2] * key[1] * (query[3] + values[3])
        return products * (1 if node.target is ops.attention else 2) // (2 if inputs[5] else 1)
    return 0


def result_bytes(node: fx.Node) -> Size:
    return sum(spec.nbytes for spec in tensor_specs(node.meta.get("spec")))


def routed_graph(step: Step, imbalance: float) -> fx.Graph:
    """The flat graph, with the sizes that routing decides set to `imbalance` times an even spread."""
    degree = step.layout.mesh.expert

    def routing(tokens: Size, top_k: Size) -> dict[str, Size]:
        owners = degree * (1 - (1 - 1 / degree) ** int(str(top_k)))

        def times(factor: float) -> Size:
            return tokens * round(factor * _TICKS) // _TICKS

        pairs = min(imbalance, degree) * int(str(top_k))
        return {
            "sent": times(owners),
            "received": times(min(owners * imbalance, degree)),
            "pairs": times(pairs),
        }

    return flat_graph(step, routing)


def shard_bytes(layout: Layout) -> dict[str, int]:
    """On rank 0, which never holds less than another rank."""
    return {
        info.name: info.piece_size(0, layout.group_size(bucket.group)) * info.stored_dtype.itemsize
        for bucket in layout.buckets
        for info in bucket.parameters
    }


def gathered_bytes(layout: Layout, bucket: Bucket) -> int:
    """What holding a bucket whole adds to its shards. Nothing, where the shards can be used as they are."""
    pieces = layout.group_size(bucket.group)
    if pieces == 1 and all(info.stored_dtype == info.compute_dtype for info in bucket.parameters):
        return 0
    return sum(
        info.piece_size(0, pieces) * pieces * info.compute_dtype.itemsize for info in bucket.parameters
    )


def rows_move_less(height: int, lookups: int, ranks: int) -> bool:
    """Whether an embedding's gradient should travel as rows. Each rank's piece must be whole rows."""
    return height % ranks == 0 and (ranks == 1 or lookups * ranks < height)


class MemoryModel:
    """The peak bytes of a rank's tensors: shards, gradients, AdamW's state, and the step's buffers.

    A buffer is held from the node that makes it to the last that reads a view of it.
    """

    def __init__(self, step: Step, imbalance: float, logit_chunk_bytes: int) -> None:
        self._layout, self._shards = step.layout, shard_bytes(step.layout)
        self._logit_chunk_bytes = logit_chunk_bytes
        self._gradients = sum(self._shards[name] for name in step.differentiated)
        self._state = sum(self._shards.values()) + 2 * self._gradients
        self._timeline = self._walk(routed_graph(step, imbalance))

    def peak(self, sizes: Mapping[str, int], accumulating: bool = False) -> int:
        """While `accumulating`, all the gradients are there from the start."""
        known = {**sizes, **self._layout.sizes(0), "fresh_gradients": int(not accumulating)}
        value = cache(lambda size: int(evaluate(size, known.__getitem__)))
        held = highest = 0
        for made, freed in self._timeline:
            held += sum(map(value, made))
            highest = max(highest, held)
            held -= sum(map(value, freed))
        return self._state + accumulating * self._gradients + highest

    def _walk(self, graph: fx.Graph) -> list[tuple[list[Size], list[Size]]]:
        owners: dict[fx.Node, list[fx.Node]] = {}
        last_reader: dict[fx.Node, fx.Node] = {}
        timeline: dict[fx.Node, tuple[list[Size], list[Size]]] = {}
        amounts: dict[fx.Node, Size] = {}
        for node in graph.nodes:
            read = [owner for source in node.all_input_nodes for owner in owners[source]]
            last_reader.update(dict.fromkeys([*read, node], node))
            base = _base_of(node)
            owners[node] = owners[base] if base else [node, *(read if node.target in ops.STARTS else ())]
            amounts[node] = 0 if base else self._own_bytes(node)
            scratch, lasting = self._scratch_bytes(node), self._lasting_bytes(node)
            timeline[node] = [amounts[node], scratch, lasting], [scratch]
        for owner, reader in last_reader.items():
            timeline[reader][1].append(amounts[owner])
        return list(timeline.values())

    def _own_bytes(self, node: fx.Node) -> Size:
        args = arguments(node)
        if node.target is ops.gather:
            return gathered_bytes(self._layout, self._layout.bucket_named[args[0]])
        if node.target is ops.reduce_scatter:
            # The parts that arrive from the peers; the first of them becomes a fresh gradient.
            peers = self._layout.group_size(self._layout.bucket_named[args[0]].group) - 1
            pieces = sum(self._shards[name] for name in args[1])
            return pieces * peers - pieces * symbol("fresh_gradients")
        return 0 if isinstance(node.meta.get("spec"), tuple) else result_bytes(node)

    def _lasting_bytes(self, node: fx.Node) -> Size:
        if node.target not in (ops.reduce_scatter, ops.reduce_rows):
            return 0
        return sum(self._shards[name] for name in arguments(node)[1]) * symbol("fresh_gradients")

    def _scratch_bytes(self, node: fx.Node) -> Size:
        if node.target is ops.reduce_rows:
            # The runtime falls back to a whole table for a long batch or uneven pieces.
            return self._shards[arguments(node)[1][0]] * (2 * self._layout.mesh.ranks - 2)
        if node.target is not ops.linear_cross_entropy:
            return 0
        hidden, weight = map(spec_of, arguments(node)[:2])
        return minimum(hidden.shape[0] * weight.shape[0] * hidden.dtype.itemsize, self._logit_chunk_bytes)


def _base_of(node: fx.Node) -> fx.Node | None:
    """The node whose memory this one's result lies in."""
    args = arguments(node)
    if "overwrites" in node.meta:
        return args[node.meta["overwrites"]]
    source = args[0] if node.target is operator.getitem else node
    is_gathered = source.target is ops.wait and source.args[0].target is ops.gather
    return args[0] if is_gathered or node.target in _ALIASES else None
