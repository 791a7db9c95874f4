"""Deals a step's blocks to the stages of a pipeline, by their cost."""

import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate, groupby, pairwise

import networkx
from torch import fx

from ruda_compile import ops
from ruda_compile.analysis.costs import flops, is_expert_layer, result_bytes
from ruda_compile.analysis.pipeline_schedule import route_of
from ruda_compile.fusion import is_view
from ruda_compile.ir.chunking import CHUNK
from ruda_compile.ir.function import Function, is_chunked
from ruda_compile.ir.layout import Chunk, Layout
from ruda_compile.ir.sizes import Size, evaluate
from ruda_compile.ir.specs import arguments, spec_of
from ruda_compile.ir.step import Step
from ruda_compile.passes.stages.values import Values


def balanced_layout(step: Step, values: Values) -> Layout:
    """Buckets that one node reads stay together. A stage comes up again where its weights are read again.

    So a tied head runs on the embedding's stage, and no weight has two copies.
    """
    mesh, sizes = step.layout.mesh, step.layout.sizes() | step.hints
    sizes |= {name: size for name, size in step.example_sizes.items() if size}
    nodes = [node for node in values.forward if node in values.pinned]
    together = networkx.utils.UnionFind()
    for node in nodes:
        together.union(*sorted(values.buckets[node]))
    groups = {node: together[min(values.buckets[node])] for node in nodes if values.buckets[node]}
    costs = {node: _costs(node, sizes, step.backward is not None) for node in nodes}
    loads, latest = dict[str, int](), next(iter(groups.values()), "")
    for node in nodes:
        latest = groups.get(node, latest)
        loads[latest] = loads.get(latest, 0) + sum(costs[node])
    route = route_of(mesh.pipeline, mesh.schedule)
    dealt = [route[part] for part in _parts(list(loads.values()), route)]
    runs = [(stage, len(list(run))) for stage, run in groupby(dealt)]
    stages = [stage for stage, _ in runs] or [0]
    first = dict(zip(loads, (at for at, (_, count) in enumerate(runs) for _ in range(count)), strict=True))

    chunk_of: dict[fx.Node, int] = {}
    for node in values.forward:
        chunk = max((chunk_of[own] for own in node.all_input_nodes), default=0)
        if node in groups:
            stage, chunk = stages[first[groups[node]]], max(chunk, first[groups[node]])
            stages += [] if stage in stages[chunk:] else [stage]
            chunk = stages.index(stage, chunk)
        chunk_of[node] = chunk
    chunks = tuple(
        Chunk(stage, *(sum(costs[node][side] for node in nodes if chunk_of[node] == at) for side in (0, 1)))
        for at, stage in enumerate(stages)
    )
    read = {name for node in groups for name in values.buckets[node]}
    return step.layout.with_chunks(chunks, {name: first[together[name]] for name in read})


def _parts(loads: Sequence[int], route: Sequence[int]) -> list[int]:
    """Each load's place on the `route` of stages, balanced by stage, and then by visit."""
    sums, visits = [0, *accumulate(loads)], Counter(route)
    wanted = accumulate((sums[-1] / len(visits) / visits[stage] for stage in route), initial=0)
    cuts = [min(range(len(sums)), key=lambda at, goal=goal: abs(sums[at] - goal)) for goal in wanted]  # type: ignore[misc]
    cuts[-1] = len(loads)

    def badness(cuts: Sequence[int]) -> tuple[list[int], list[int]]:
        parts, totals = [sums[stop] - sums[start] for start, stop in pairwise(cuts)], Counter[int]()
        for stage, part in zip(route, parts, strict=True):
            totals[stage] += part
        each = (part * visits[stage] for stage, part in zip(route, parts, strict=True))
        return sorted(totals.values(), reverse=True), sorted(each, reverse=True)

    while True:
        moved = (
            [cut + by * (start <= at < stop) for at, cut in enumerate(cuts)]
            for start in range(1, len(route))
            for stop in range(start + 1, len(route) + 1)
            for by in (-1, 1)
        )
        best = min((own for own in moved if own == sorted(own)), key=badness, default=cuts)
        if badness(best) >= badness(cuts):
            return [part for part, (start, stop) in enumerate(pairwise(cuts)) for _ in range(start, stop)]
        cuts = best


def _costs(node: fx.Node, sizes: Mapping[str, int], trains: bool) -> tuple[int, int]:
    """Of the forward and the backward. The fused head makes its gradients in the forward."""
    forward = _cost(node, sizes)
    if isinstance(node.target, Function):
        return forward, 2 * forward * (node.target.backward is not None or (trains and is_chunked(node)))
    return forward, 2 * forward * (trains and node.target is not ops.linear_cross_entropy)


def _cost(node: fx.Node, sizes: Mapping[str, int]) -> int:
    def value(size: Size) -> int:
        return int(evaluate(size, lambda name: sizes.get(name, 1)))

    if not isinstance(node.target, Function):
        is_free = node.op != "call_function" or node.target is operator.getitem or is_view(node)
        return 0 if is_free else value(flops(node) + result_bytes(node))
    if is_expert_layer(node.target):
        tokens, top_k = map(value, spec_of(arguments(node)[1]).shape)
        sizes = {**sizes, **dict.fromkeys(("tokens", "sent", "received"), tokens), "pairs": tokens * top_k}
    if node.target.chunking is not None:
        sizes = {**sizes, str(CHUNK): value(node.target.chunking.length)}
    return sum(_cost(own, sizes) for own in node.target.graph.nodes)
