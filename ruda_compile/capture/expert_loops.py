"""Finds loops over experts in a graph, and makes each one expert layer.

A loop is a chain of writes into one tensor. Each writes, at the tokens that a mask selects, one expert's
result on those same tokens, times a weight for each.
"""

from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ruda_compile import ops
from ruda_compile.analysis.selections import SAME_VALUES, Access, access_of, choices_of, has_rows
from ruda_compile.analysis.sharding_rules import kind_of
from ruda_compile.capture.expert_recipes import NoRecipeError, Recipe, described
from ruda_compile.capture.experts import recipe_function
from ruda_compile.capture.masked_rows import gathered
from ruda_compile.ir.function import Function
from ruda_compile.ir.graph import add_item, add_node, ancestors, remove_dead_nodes
from ruda_compile.ir.layout import Bucket, ExpertLoop
from ruda_compile.ir.sizes import product
from ruda_compile.ir.specs import TensorSpec, arguments, is_tensor, spec_of
from ruda_compile.ops.selections import coordinate
from ruda_compile.tracing.splicing import spliced

aten = torch.ops.aten


class _Write(NamedTuple):
    """`node` writes `result` times all its `factors`, which are columns."""

    node: fx.Node
    access: Access
    rows: str
    result: fx.Node
    factors: list[fx.Node]


class Loop(NamedTuple):
    """`experts` has the expert of each write. `parameters` has those behind each of the recipe's weights."""

    writes: list[_Write]
    experts: list[int]
    tokens: fx.Node
    steps: list[Any]
    parameters: list[list[fx.Node]]

    def named(self, names: Mapping[fx.Node, str]) -> ExpertLoop:
        roles = tuple(tuple(names[own] for own in role) for role in self.parameters)
        return ExpertLoop(max(self.experts) + 1, roles)

    def reads_alone(self) -> bool:
        """Whether nothing else reads the experts' parameters."""
        results, last = {write.result for write in self.writes}, self.writes[-1].node
        others = ancestors(last.graph.output_node(), stop=results.__contains__)
        return others.isdisjoint(own for role in self.parameters for own in role)


def loops_in(function: Function) -> Iterator[Loop]:
    chains: dict[fx.Node, list[_Write]] = {}
    for node in function.graph.nodes:
        if write := _write_of(node):
            table = write.access.table
            only_read_here = all(
                own is node or (_is_read_back(own, node) and len(own.users) == 1) for own in table.users
            )
            chains[node] = [*(chains.pop(table, []) if only_read_here else []), write]
    for chain in chains.values():
        if loop := _as_loop(chain, stacked=True) or _as_loop(chain, stacked=False):
            yield loop


def _is_read_back(read: fx.Node, write: fx.Node) -> bool:
    """As in `out[rows] += values`."""
    total: Any = write.args[2] if kind_of(write) is aten.index_put else None
    is_sum = isinstance(total, fx.Node) and kind_of(total) is aten.add and not total.kwargs
    return is_sum and kind_of(read) is aten.index and read.args == write.args[:2] and read in total.args


def _write_of(node: fx.Node) -> _Write | None:
    counts = {str(own.args[1]) for own in node.all_input_nodes if own.target is coordinate}
    access = access_of(node, count := counts.pop()) if counts else None
    if access is None or (values := access.values) is None:
        return None
    if access.first or len(spec_of(node).shape) != len(access.dims) + 1:
        return None
    if not access.adds and any(_is_read_back(own, node) for own in values.all_input_nodes):
        values = next((own for own in values.all_input_nodes if not _is_read_back(own, node)), values)
        access = access._replace(adds=True)
    shape, factors = spec_of(values).shape, list[fx.Node]()
    if len(shape) != 2 or shape[1] != spec_of(node).shape[-1] or shape[1] == 1 or not has_rows(values, count):
        return None
    while kind_of(values) in (aten._to_copy, aten.mul):
        columns = [own for own in values.all_input_nodes if spec_of(own).shape == (shape[0], 1)]
        rest = [own for own in values.all_input_nodes if spec_of(own).shape == shape]
        if len(rest) != 1 or not (columns or kind_of(values) is aten._to_copy):
            break
        values, factors = rest[0], factors + columns
    return _Write(node, access, count, values, factors)


def _as_loop(writes: list[_Write], stacked: bool) -> Loop | None:
    try:
        recipes = [Recipe(write.result, write.rows, stacked) for write in writes]
    except NoRecipeError:
        return None
    first, table = recipes[0], spec_of(writes[0].node).shape
    if first.tokens is None or not first.weights or len({write.access.adds for write in writes}) > 1:
        return None
    tokens = first.tokens.table
    if spec_of(tokens).shape[:-1] != (*[1] * first.tokens.first, *table[:-1]):
        return None
    for write, recipe in zip(writes, recipes, strict=True):
        wanted = Access(tokens, write.access.mask, first.tokens.first, write.access.dims)
        if recipe.steps != first.steps or recipe.tokens != wanted:
            return None
    experts = list(dict.fromkeys(tuple(recipe.weights) for recipe in recipes))
    if stacked:
        experts.sort(key=lambda weights: weights[0].piece)
        count = first.weights[0].pieces
        if experts != [
            tuple(own._replace(piece=at, pieces=count) for own in first.weights) for at in range(count)
        ]:
            return None
    roles = [[own.parameter for own in role] for role in zip(*experts[: 1 if stacked else None], strict=True)]
    every = [own for role in roles for own in role]
    if (
        len(experts) < 2
        or len(set(every)) < len(every)
        or any(len({*map(spec_of, role)}) > 1 for role in roles)
    ):
        return None
    # A mask or a weight must not wait for an earlier expert's result.
    routing = ancestors([(write.access.mask, write.factors) for write in writes])
    if not routing.isdisjoint(write.node for write in writes):
        return None
    return Loop(writes, [experts.index(tuple(own.weights)) for own in recipes], tokens, first.steps, roles)


def group(loop: Loop, bucket: Bucket, names: Mapping[fx.Node, str]) -> None:
    """The loop's parameters already have the shapes that their owners hold."""
    last, base = loop.writes[-1].node, loop.writes[0].access.table
    graph, adds, spec = last.graph, loop.writes[0].access.adds, spec_of(last)
    hits = [spliced(last, _hits, own.access.mask, own.access.dims) for own in loop.writes]
    columns = [_weights_of(own, last) for own in loop.writes]
    experts, most = tuple(loop.experts), _most_for_a_token(loop)
    ids = spliced(last, _chosen, experts, most, *hits) if adds else spliced(last, _last, *hits)
    weights = spliced(last, _picked, experts if adds else tuple(range(len(experts))), ids, *columns)
    ids = ids if adds else spliced(last, _expert_of, experts, ids)
    tokens = spliced(last, _as_rows, loop.tokens)
    parameters = [own for role in loop.parameters for own in role]
    relative = [[names[own].removeprefix(f"{bucket.name}.") for own in role] for role in loop.parameters]
    recipe = described(loop.steps, relative, spec.dtype)
    body = recipe_function(recipe, [spec_of(own) for own in (tokens, weights, *parameters)])
    assert bucket.ownership is not None
    counts = TensorSpec((bucket.ownership.degree,), torch.int64)
    results = TensorSpec((product(spec.shape[:-1]), spec.shape[-1]), spec.dtype), counts, counts
    with graph.inserting_before(last):
        args = body, bucket.ownership, recipe, tokens, ids, weights, *parameters
        rows = add_item(add_node(graph, ops.routed_experts, args, results, like=last), 0)
    last.replace_all_uses_with(spliced(last, _written, base, rows, *(() if adds else hits)))
    remove_dead_nodes(graph)


def _weights_of(write: _Write, before: fx.Node) -> fx.Node:
    """Each token's weight in this write, or 0."""
    access, indices = write.access, write.node.args[1 if kind_of(write.node) is aten.index_put else 2]
    indices = [own for own in (indices if isinstance(indices, list) else [indices]) if own is not None]
    return spliced(before, _spread, access.table, access.adds, len(indices), *indices, *write.factors)


def _most_for_a_token(loop: Loop) -> int:
    """How many experts a token can have, as far as the choices behind the masks show."""
    experts, found = max(loop.experts) + 1, [_choices_behind(own.access.mask) for own in loop.writes]
    choices = {call: chosen for own in found for call, (chosen, among) in own.items() if among == experts}
    return (
        min(sum(choices.values()), experts)
        if all(own and own.keys() <= choices.keys() for own in found)
        else experts
    )


def _choices_behind(mask: Any) -> dict[fx.Node, tuple[int, int]]:
    """The ids that have to name an expert for its mask to be true. Empty if that is not known."""
    if not is_tensor(mask):
        return {}
    kind, args = kind_of(mask), arguments(mask)
    is_blank = kind is aten.scatter and kind_of(args[0]) is aten.full and args[0].args[1] == 0
    if is_blank or kind is aten.eq:
        ids = args[2 if is_blank else 0]
        choices = choices_of(ids)
        while choices and kind_of(ids) in SAME_VALUES | {aten.slice}:
            ids = arguments(ids)[0]
        return {ids: choices} if choices else {}
    if kind in (aten.mul, aten.bitwise_and, aten.logical_and):
        return _choices_behind(args[0]) or _choices_behind(args[1])
    if kind in (aten.add, aten.bitwise_or, aten.logical_or):
        left, right = map(_choices_behind, args)
        return left | right if left and right else {}
    keeps_zeros = kind in SAME_VALUES | {aten.slice, aten.index, aten.any, aten.sum}
    return _choices_behind(args[0]) if keeps_zeros or (kind in (aten.gt, aten.ne) and args[1] == 0) else {}


def _hits(mask: Tensor, dims: tuple[int, ...]) -> Tensor:
    return gathered(mask, mask.dim(), dims).bool().reshape(-1, 1)


def _spread(table: Tensor, adds: bool, count: int, *operands: Tensor) -> Tensor:
    indices, factors = operands[:count], operands[count:]
    weights = reduce(torch.mul, factors) if factors else table.new_ones(indices[0].shape[0], 1)
    weights = weights if weights.is_floating_point() else weights.to(table.dtype)
    return weights.new_zeros(*table.shape[:-1], 1).index_put(indices, weights, adds).view(-1, 1)


def _by_expert(experts: tuple[int, ...], columns: tuple[Tensor, ...]) -> Tensor:
    merged: dict[int, Tensor] = {}
    for expert, column in zip(experts, columns, strict=True):
        merged[expert] = merged[expert] + column if expert in merged else column
    return torch.cat([merged[expert] for expert in sorted(merged)], 1)


def _chosen(experts: tuple[int, ...], most: int, *hits: Tensor) -> Tensor:
    """A token with fewer experts goes to others too, with a weight of 0."""
    chosen = _by_expert(experts, hits)
    if most < chosen.shape[1]:
        ops.checked(chosen.sum(1), "the number of a token's experts", 0, most, None)
    return chosen.float().topk(most).indices


def _last(*hits: Tensor) -> Tensor:
    return (torch.cat(hits, 1) * torch.arange(1, len(hits) + 1)).argmax(1, keepdim=True)


def _picked(experts: tuple[int, ...], ids: Tensor, *columns: Tensor) -> Tensor:
    return _by_expert(experts, columns).gather(1, ids)


def _expert_of(experts: tuple[int, ...], writes: Tensor) -> Tensor:
    return writes if experts == tuple(range(len(experts))) else torch.tensor(experts)[writes]


def _as_rows(tokens: Tensor) -> Tensor:
    return tokens.reshape(-1, tokens.shape[-1])


def _written(table: Tensor, rows: Tensor, *hits: Tensor) -> Tensor:
    """With `hits`, those rows replace the table's."""
    if not hits:
        return table + rows.view(table.shape)
    return torch.where(reduce(torch.logical_or, hits), rows, _as_rows(table)).view(table.shape)
