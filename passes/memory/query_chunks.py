"""Runs the work on pairs of positions on a chunk of the queries at a time, whatever its formula."""

import operator
from functools import cache

import torch
from torch import fx

from ruda_compile.analysis.lengths import Lengths
from ruda_compile.analysis.pairwise import Pairwise, PairwiseWork, maker_of
from ruda_compile.analysis.sharding_rules import operands_of
from ruda_compile.fusion import is_fusible
from ruda_compile.ir.chunking import CHUNK, Chunking, Cut
from ruda_compile.ir.function import Function
from ruda_compile.ir.graph import (
    add_input,
    add_item,
    add_node,
    ancestors,
    copy_node,
    label_of,
    remove_dead_nodes,
)
from ruda_compile.ir.sharding import PIECE, Placement, Split
from ruda_compile.ir.sizes import Size, exact_quotient, maximum
from ruda_compile.ir.specs import arguments, is_tensor, place, spec_of, tensor_specs
from ruda_compile.ir.step import Step
from ruda_compile.passes.sharding.lower import lower_function
from ruda_compile.passes.sharding.pairwise import replace_from, separate_regions

aten = torch.ops.aten

# A chunk has as many queries as give its largest value this many entries, so a short batch is one chunk.
# A CPU wants it in its cache, and a GPU wants few launches.
CPU_ENTRIES, GPU_ENTRIES = 2**21, 2**25
# With fewer, adding up the keys' gradients would take longer than making them.
FEWEST_QUERIES = 128


def work_in_query_chunks(step: Step, on_cpu: bool = True) -> None:
    """Afterwards each region of such work is a function with a `Chunking`, and its memory is linear."""
    lengths, entries = Lengths(step), CPU_ENTRIES if on_cpu else GPU_ENTRIES
    for function in step.functions():
        if function is not step.prepare and any(map(lengths.is_squared, function.graph.nodes)):
            separate_regions(function, lengths)
            for region in PairwiseWork(function, lengths).regions():
                _outline(region, function, lengths, entries)
            remove_dead_nodes(function.graph)


def _outline(region: Pairwise, caller: Function, lengths: Lengths, entries: int) -> None:
    inside, length = set(region.nodes), region.length
    results = [node for node in region.nodes if not inside.issuperset(node.users)]
    if any(map(lengths.is_squared, results)):
        return
    body = _Body(region, f"{caller.name}_chunk")
    function = body.returning(results)
    largest = max(
        (spec.numel for node in region.nodes for spec in tensor_specs(node.meta["spec"])), key=lengths.nominal
    )
    function.chunking = Chunking(
        length,
        _count(length, exact_quotient(largest, length) or 1, entries),
        tuple(_cut(placement) for _, placement in body.given),
        tuple(_cut(body.placement_of(result)) for result in results),
    )
    end = region.nodes[-1].next
    with caller.graph.inserting_before(end):
        args = tuple(value for value, _ in body.given)
        call = add_node(caller.graph, function, args, tuple(map(spec_of, results)), region.nodes[-1])
        items = {result: add_item(call, index) for index, result in enumerate(results)}
    replace_from(items, end)


def _count(length: Size, entries_of_query: Size, entries: int) -> Size:
    queries = maximum(entries // maximum(entries_of_query, 1), FEWEST_QUERIES)
    return maximum((length + queries - 1) // queries, 1)


def _cut(placement: Placement) -> Cut | None:
    return (placement.dim, placement.outer) if isinstance(placement, Split) else None


class _Body:
    """A region as a function of one chunk. `given` has its inputs, each with its placement."""

    def __init__(self, region: Pairwise, name: str) -> None:
        self._region, self._function = region, Function(name)
        self.given: dict[tuple[fx.Node, Placement], fx.Node] = {}
        self._copies: dict[fx.Node, fx.Node] = {}
        self._input = cache(self._made_input)
        inside = set(region.nodes)
        # With the last products at the end, all that they read can come from one kernel.
        for node in sorted(region.nodes, key=lambda node: is_tensor(node) and inside.isdisjoint(node.users)):
            self._copy(node)

    def placement_of(self, value: fx.Node) -> Placement:
        maker, index = maker_of(value)
        return self._region.strategies[maker].results[index]

    def returning(self, results: list[fx.Node]) -> Function:
        function = self._function
        function.graph.output(tuple(self._copies[node] for node in results))
        function.result_names = tuple(map(label_of, results))
        lower_function(function, 1, PIECE)
        for node in function.graph.nodes:
            if count := len(tensor_specs(node.meta.get("spec"))):
                place(node, PIECE, [None] * count)
        return function

    def _copy(self, node: fx.Node) -> None:
        graph = self._function.graph
        if node.target is operator.getitem:
            call, index = arguments(node)
            self._copies[node] = add_item(self._copies[call], index)
            return
        strategy = self._region.strategies[node]
        pairs = zip(operands_of(node), strategy.operands, strict=True)
        operands = iter([self._copies.get(value) or self._input(value, own) for value, own in pairs])
        copy = self._copies[node] = copy_node(graph, node, lambda _: next(operands))
        # The call already stands in its module.
        copy.meta.pop("module", None)
        place(copy, PIECE, list(map(_in_chunk, strategy.results)))

    def _made_input(self, value: fx.Node, placement: Placement) -> fx.Node:
        graph = self._function.graph
        if value.target is aten.permute.default:
            # A function takes contiguous tensors, and a matmul reads a transpose as it lies.
            source, order = arguments(value)
            before = placement._replace(dim=order[placement.dim]) if isinstance(placement, Split) else None
            made = add_node(graph, aten.permute.default, (self._input(source, before), order), spec_of(value))
        elif placement is None and all(map(is_fusible, ancestors(value))):
            # A kernel makes a constant or the keys' positions faster than it reads them.
            made = copy_node(graph, value, lambda source: self._input(source, None))
            made.meta.pop("module", None)
        else:
            made = self.given[value, placement] = add_input(graph, label_of(value), spec_of(value))
        place(made, PIECE, [_in_chunk(placement)])
        return made


def _in_chunk(placement: Placement) -> Placement:
    if not isinstance(placement, Split):
        return placement
    return placement._replace(blocks=((CHUNK, placement.blocks[0][1]),))
