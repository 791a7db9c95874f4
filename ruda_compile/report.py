"""What a step will cost, predicted from its graph."""

import math
import operator
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.fusion import is_view
from ruda_compile.ir.flatten import flat_graph
from ruda_compile.ir.graph import arguments, spec_of, tensor_specs
from ruda_compile.ir.layout import Layout
from ruda_compile.ir.loops import Kernel
from ruda_compile.ir.sizes import Size, evaluate
from ruda_compile.ir.step import Step
from ruda_compile.torch_private import OpOverload


@dataclass(frozen=True)
class Collective:
    """`bytes` is the size of the whole tensors, added over the `count` calls of one step on one rank."""

    kind: str
    group: str
    count: int
    bytes: int


@dataclass(frozen=True)
class Report:
    """One step on rank 0, at the example's sizes, with evenly spread routing.

    `passes` gives the number of nodes after each. The peak counts shards, gradients, AdamW's state and the
    step's buffers, but not the kernels' own scratch space.
    """

    mesh: dict[str, int]
    sizes: dict[str, int]
    passes: dict[str, int]
    parameter_bytes_per_rank: int
    peak_bytes_per_rank: int
    flops: int
    collectives: list[Collective]
    kernels: list[str]
    aten_operators: dict[str, int]

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        def listed(entries: Mapping[str, Any], form: str) -> str:
            return ", ".join(form.format(*entry) for entry in entries.items()) or "none"

        traffic = [f"{c.count} x {c.kind} over {c.group}, {_amount(c.bytes, 'B')}" for c in self.collectives]
        rows = {
            "mesh": [listed(self.mesh, "{} {}")],
            "sizes": [listed(self.sizes, "{} {}")],
            "nodes after": [f"{name:<22}{nodes}" for name, nodes in self.passes.items()],
            "parameters": [f"{_amount(self.parameter_bytes_per_rank, 'B')} per rank"],
            "peak memory": [f"{_amount(self.peak_bytes_per_rank, 'B')} per rank"],
            "products": [f"{_amount(self.flops, 'FLOP')} per rank"],
            "collectives": traffic or ["none"],
            "fused kernels": [str(len(self.kernels))],
            "left to ATen": [listed(self.aten_operators, "{} x {}")],
        }
        return "\n".join(
            f"{'' if at else key:<15}{line}" for key, lines in rows.items() for at, line in enumerate(lines)
        )


def _amount(value: float, unit: str) -> str:
    power = min(int(math.log(max(value, 1), 1000)), 5)
    return f"{value / 1000**power:.3g} {['', 'k', 'M', 'G', 'T', 'P'][power]}{unit}"


def make_report(step: Step, batch_sizes: dict[str, int], passes: dict[str, int]) -> Report:
    layout = step.layout
    sizes = {**batch_sizes, **layout.sizes(0)}

    def value(size: Size) -> int:
        return int(evaluate(size, sizes.__getitem__))

    def even_routing(tokens: Size, top_k: Size) -> dict[str, Size]:
        degree = layout.mesh.expert
        travelling = round(value(tokens) * degree * (1 - (1 - 1 / degree) ** value(top_k)))
        return {"sent": travelling, "received": travelling, "pairs": tokens * top_k}

    graph = flat_graph(step, even_routing)
    shard_bytes = {
        info.name: info.piece_size(0, layout.group_size(bucket.group)) * info.stored_dtype.itemsize
        for bucket in layout.buckets
        for info in bucket.parameters
    }
    state = sum(shard_bytes.values()) + 2 * sum(shard_bytes[name] for name in step.differentiated)
    own_nodes = (
        node for entry in step.functions() if entry is not step.prepare for node in entry.graph.nodes
    )
    aten_calls = [node for node in own_nodes if isinstance(node.target, OpOverload) and not is_view(node)]
    return Report(
        mesh={"data": layout.group_size("data"), "expert": layout.mesh.expert},
        sizes=batch_sizes,
        passes=passes,
        parameter_bytes_per_rank=sum(shard_bytes.values()),
        peak_bytes_per_rank=state + _peak_bytes(graph, value, layout, shard_bytes),
        flops=sum(value(_flops(node)) for node in graph.nodes),
        collectives=_collectives(graph, value, layout),
        kernels=sorted({node.target.name for node in graph.nodes if isinstance(node.target, Kernel)}),
        aten_operators=dict(Counter(str(node.target) for node in aten_calls)),
    )


def _result_bytes(node: fx.Node) -> Size:
    return sum(spec.nbytes for spec in tensor_specs(node.meta.get("spec")))


def _collectives(graph: fx.Graph, value: Any, layout: Layout) -> list[Collective]:
    calls: dict[tuple[str, str], list[int]] = {}
    for node in graph.nodes:
        args = arguments(node)
        if node.target is ops.gather:
            key, moved = ("all_gather", layout.bucket_named[args[0]].group), list(node.users)
        elif node.target is ops.reduce_scatter:
            key, moved = ("reduce_scatter", layout.bucket_named[args[0]].group), args[2]
        elif node.target in (ops.exchange_counts, ops.start_all_to_all):
            key, moved = ("all_to_all", "expert"), [args[0]]
        else:
            continue
        if layout.group_size(key[1]) > 1:
            calls.setdefault(key, []).append(sum(value(_result_bytes(part)) for part in moved))
    return [Collective(*key, len(amounts), sum(amounts)) for key, amounts in sorted(calls.items())]


def _flops(node: fx.Node) -> Size:
    args = arguments(node)
    if node.target in (ops.matmul, ops.grouped_matmul, torch.ops.aten.bmm.default):
        return 2 * spec_of(node).numel * spec_of(args[0]).shape[-1]
    if node.target is ops.grouped_outer:
        return 2 * spec_of(args[0]).numel * spec_of(args[1]).shape[1]
    if node.target is ops.linear_cross_entropy:
        return 2 * spec_of(args[0]).shape[0] * spec_of(args[1]).numel * (1 + sum(args[-1][:2]))
    if node.target in (ops.attention, ops.attention_backward):
        query, key, values = (spec_of(part).shape for part in args[-7:-4])
        products = 2 * query[0] * query[1] * query[2] * key[1] * (query[3] + values[3])
        return products * (1 if node.target is ops.attention else 2) // (2 if args[-2] else 1)
    return 0


def _peak_bytes(graph: fx.Graph, value: Any, layout: Layout, shard_bytes: dict[str, int]) -> int:
    """A buffer is held from the node that makes it to the last that reads a view of it."""
    owners: dict[fx.Node, list[fx.Node]] = {}
    amounts: dict[fx.Node, int] = {}
    last_reader: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        args = arguments(node)
        read = [owner for source in node.all_input_nodes for owner in owners[source]]
        last_reader.update(dict.fromkeys([*read, node], node))
        owners[node], amounts[node] = [node], 0
        if node.target is ops.gather:
            bucket = layout.bucket_named[args[0]]
            in_place = all(info.stored_dtype == info.compute_dtype for info in bucket.parameters)
            if layout.group_size(bucket.group) > 1 or not in_place:
                amounts[node] = sum(value(info.spec.nbytes) for info in bucket.parameters)
        elif node.target is ops.reduce_scatter:
            owners[node] = read
        elif "overwrites" in node.meta:
            owners[node] = owners[args[node.meta["overwrites"]]]
        elif is_view(node) or node.target in (ops.rescale, ops.stack_rows) or _is_gathered(node):
            owners[node] = owners[args[0]]
        elif not isinstance(node.meta.get("spec"), tuple):
            amounts[node] = value(_result_bytes(node))
    freed: Counter[fx.Node] = Counter()
    for owner, reader in last_reader.items():
        freed[reader] += amounts[owner]
    held = peak = 0
    for node in graph.nodes:
        held += amounts[node]
        peak = max(peak, held)
        if node.target is ops.wait and arguments(node)[0].target is ops.reduce_scatter:
            held += sum(shard_bytes[name] for name in arguments(node)[0].args[1])
        held -= freed[node]
    return max(peak, held)


def _is_gathered(node: fx.Node) -> bool:
    source = arguments(node)[0] if node.target is operator.getitem else node
    return source.target is ops.wait and arguments(source)[0].target is ops.gather
