"""What a step will cost, predicted from its graph."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from torch import fx

from ruda_compile import ops
from ruda_compile.fusion import is_view
from ruda_compile.ir.costs import (
    MemoryModel,
    flops,
    gathered_bytes,
    result_bytes,
    routed_graph,
    rows_move_less,
    shard_bytes,
)
from ruda_compile.ir.graph import arguments, spec_of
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


def make_report(
    step: Step,
    batch_sizes: dict[str, int],
    passes: dict[str, int],
    logit_chunk_bytes: int,
    gathered_once: frozenset[str],
) -> Report:
    layout, graph = step.layout, routed_graph(step, imbalance=1)
    sizes = {**batch_sizes, **layout.sizes(0)}

    def value(size: Size) -> int:
        return int(evaluate(size, sizes.__getitem__))

    kept = sum(gathered_bytes(layout, layout.bucket_named[name]) for name in gathered_once)
    own_nodes = (
        node for entry in step.functions() if entry is not step.prepare for node in entry.graph.nodes
    )
    aten_calls = [node for node in own_nodes if isinstance(node.target, OpOverload) and not is_view(node)]
    return Report(
        mesh={"data": layout.group_size("data"), "expert": layout.mesh.expert},
        sizes=batch_sizes,
        passes=passes,
        parameter_bytes_per_rank=sum(shard_bytes(layout).values()),
        peak_bytes_per_rank=MemoryModel(step, 1, logit_chunk_bytes).peak(batch_sizes) + kept,
        flops=sum(value(flops(node)) for node in graph.nodes),
        collectives=_collectives(graph, value, layout, gathered_once),
        kernels=sorted({node.target.name for node in graph.nodes if isinstance(node.target, Kernel)}),
        aten_operators=dict(Counter(str(node.target) for node in aten_calls)),
    )


def _collectives(
    graph: fx.Graph, value: Any, layout: Layout, gathered_once: frozenset[str]
) -> list[Collective]:
    calls: dict[tuple[str, str], list[int]] = {}
    resident: set[str] = set()
    for node in graph.nodes:
        args = arguments(node)
        if node.target is ops.gather and args[0] not in resident:
            resident |= gathered_once & {args[0]}
            kind, group, moved = "all_gather", layout.bucket_named[args[0]].group, result_bytes(*node.users)
        elif node.target is ops.reduce_scatter:
            kind, group, moved = (
                "reduce_scatter",
                layout.bucket_named[args[0]].group,
                sum(map(result_bytes, args[2])),
            )
        elif node.target is ops.reduce_rows:
            group, (height, width), ranks = "all", layout.parameters[args[1][0]].shape, layout.mesh.ranks
            if rows_move_less(height, value(spec_of(args[3]).numel), ranks):
                kind, moved = "all_gather", ranks * sum(map(result_bytes, args[2:4]))
            else:
                kind, moved = (
                    "reduce_scatter",
                    height * width * ops.work_dtype(spec_of(args[2]).dtype).itemsize,
                )
        elif node.target in (ops.exchange_counts, ops.start_all_to_all):
            kind, group, moved = "all_to_all", "expert", result_bytes(args[0])
        else:
            continue
        if layout.group_size(group) > 1:
            calls.setdefault((kind, group), []).append(value(moved))
    return [Collective(*key, len(amounts), sum(amounts)) for key, amounts in sorted(calls.items())]
