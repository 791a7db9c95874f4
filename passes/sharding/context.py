"""Splits each sequence over the context axis, in a step that is already lowered for the tensor axis."""

from collections.abc import Iterator, Sequence

from torch import fx

from ruda_compile import ops
from ruda_compile.analysis.costs import HEADS, TOKENS, flops, is_expert_layer, nominal, result_bytes
from ruda_compile.analysis.lengths import factored
from ruda_compile.analysis.pairwise import Pairwise
from ruda_compile.analysis.sharding_rules import results_of
from ruda_compile.analysis.strategies import Strategy
from ruda_compile.ir.function import Function
from ruda_compile.ir.sharding import (
    CONTEXT,
    PARTIAL,
    RANK_ON,
    TENSOR,
    Placement,
    Split,
    along,
    canonical,
    within_parts,
)
from ruda_compile.ir.sizes import symbols_in
from ruda_compile.ir.specs import TensorSpec, is_tensor, place, spec_of
from ruda_compile.ir.step import Step
from ruda_compile.passes.sharding.lower import lower_shardings
from ruda_compile.passes.sharding.propagate import Propagation
from ruda_compile.passes.sharding.queries import split_by_queries
from ruda_compile.passes.sharding.regions import Region, derived_values
from ruda_compile.passes.sharding.reshard import insert_reshards

_WITH_WEIGHTS = (ops.matmul, ops.class_range, *HEADS)
_KEY_SLOTS = {own: ops.query_position(own) + 1 for own in (ops.attention, ops.attention_backward)}
_TENSOR_RANK = str(RANK_ON[TENSOR])


def split_sequences(step: Step) -> None:
    """Afterwards each rank has some positions of every activation, and partial sums of the gradients.

    Where positions meet, as in attention, a convolution or a scan, an all-to-all trades them for heads or
    channels. Each rank then has whole sequences, so causal work is balanced, and no mask changes. Attention
    with too few heads gathers its keys instead, and each rank takes queries from all along the sequence.
    """
    if step.layout.mesh.context == 1:
        return
    _AlongLength(step).place({})
    insert_reshards(step, CONTEXT)
    lower_shardings(step, CONTEXT)
    for function in filter(is_expert_layer, step.functions()):
        for node in function.graph.nodes:
            if flops(node) != 0:
                place(
                    node,
                    CONTEXT,
                    [along(0, spec_of(node).shape[0]) if node.target is not ops.grouped_outer else PARTIAL],
                )


class _AlongLength(Propagation):
    def __init__(self, step: Step) -> None:
        super().__init__(step, CONTEXT)
        self._batch_sizes.add(_TENSOR_RANK)
        self._derived: set[fx.Node] = set()
        self._by_queries = split_by_queries(step)

    def _spread(
        self, function: Function, given: list[fx.Node], results: Sequence[Placement] | None
    ) -> Region:
        """No weight is split, so there is nothing to spread."""
        self._derived |= derived_values(function)
        return Region(self._strategies, set(), {})

    def _pairwise_splits(self, work: Pairwise, region: Region) -> Iterator[tuple[fx.Node, Split]]:
        """By heads if they divide, so that no rank has all the keys. Or else by queries."""
        parts, queries = self._strategies.parts, work.queries
        products = [node for node in work.nodes if flops(node) != 0]
        for value in (own for node in products[-1:] for own in node.all_input_nodes[:1]):
            is_attention = products[-1].target in _KEY_SLOTS
            dim, outer, heads = list(factored(spec_of(value)))[2 if is_attention else 0]
            if isinstance(heads, int) and heads % parts == 0:
                yield value, canonical(Split(dim, outer, ((heads, 1),)), parts)
        tensor = 1 if _TENSOR_RANK in symbols_in(work.length) else self._strategies.lowered_parts
        yield work.anchor, within_parts(queries.dim, queries.outer, (work.length, 1), tensor)
        yield work.anchor, queries

    def _candidates(
        self, node: fx.Node, operands: list[fx.Node], settled: list[Placement]
    ) -> Iterator[tuple[int, Split]]:
        specs = [*(operand.meta["spec"] for operand in operands), *results_of(node)]
        lengths = {
            slot: split
            for slot, spec in enumerate(
                specs if node in self._derived or node.target in _WITH_WEIGHTS else ()
            )
            if isinstance(spec, TensorSpec) and (split := self._along_length(spec))
        }
        if node.target in _WITH_WEIGHTS:
            yield from lengths.items()
            return
        if node in self._by_queries:
            yield self._by_queries[node]
        if slot := _KEY_SLOTS.get(node.target):  # type: ignore[call-overload]
            yield slot, canonical(along(2, specs[slot].shape[2]), self._strategies.parts)
        held = [(slot, own) for slot, own in enumerate(settled) if isinstance(own, Split)]
        held.sort(
            key=lambda pair: (-nominal(result_bytes(operands[pair[0]])), lengths.get(pair[0]) != pair[1])
        )
        yield from (*held, *lengths.items())
        for slot, _ in held:
            yield from ((slot, split) for split in self._across(specs[slot]))

    def _call(self, callee: Function, operands: list[fx.Node], settled: list[Placement]) -> Strategy:
        """Each rank routes its own tokens. Those of another would reach their experts twice."""
        if not is_expert_layer(callee):
            return super()._call(callee, operands, settled)

        def has_tokens(value: fx.Node) -> bool:
            return is_tensor(value) and spec_of(value).shape[:1] == (TOKENS,)

        rows = next(
            spec_of(given) for own, given in zip(callee.inputs, operands, strict=True) if has_tokens(own)
        )
        split = self._along_length(rows) or canonical(along(0, rows.shape[0]), self._strategies.parts)
        return Strategy(
            tuple(split if has_tokens(own) else None for own in callee.inputs),
            tuple(
                split if has_tokens(own) else PARTIAL if is_tensor(own) else None for own in callee.outputs
            ),
        )

    def _along_length(self, spec: TensorSpec) -> Split | None:
        """Of a length that the trace has fixed, what follows the samples is taken to be the positions."""
        parts, tensor = self._strategies.parts, self._strategies.lowered_parts
        for dim, outer, length in factored(spec):
            names = symbols_in(length)
            if names - {_TENSOR_RANK} and names <= self._batch_sizes:
                return within_parts(dim, outer, (length, 1), 1 if _TENSOR_RANK in names else tensor)
        for dim, outer, inner in factored(spec):
            if outer != 1 and isinstance(inner, int):
                following = spec.shape[dim + 1] if len(spec.shape) > dim + 2 else 1
                if inner >= parts:
                    return canonical(Split(dim, outer, ((inner, 1),)), parts)
                if inner == 1 and isinstance(following, int) and following >= parts:
                    return canonical(along(dim + 1, following), parts)
                return Split(dim, 1, ((outer, inner),))
        return None

    def _across(self, spec: TensorSpec) -> list[Split]:
        """Heads or channels, those that divide first; then the samples."""
        parts, found = self._strategies.parts, []
        for dim, outer, inner in factored(spec):
            if symbols_in(inner) <= {_TENSOR_RANK} and nominal(inner) >= parts:
                found.append((inner % parts != 0, dim, canonical(Split(dim, outer, ((inner, 1),)), parts)))
        by_sample = [Split(dim, 1, ((outer, inner),)) for dim, outer, inner in factored(spec) if outer != 1]
        return [*(split for *_, split in sorted(found)), *by_sample]
