"""What a graph does with the rows that a mask selects."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.analysis.axes import named_arguments
from ruda_compile.analysis.mixing import mixing_of
from ruda_compile.analysis.sharding_rules import kind_of
from ruda_compile.ir.graph import symbols_of
from ruda_compile.ir.sizes import product, symbol_name, symbols_in
from ruda_compile.ir.specs import arguments, is_tensor, spec_of, tensor_specs
from ruda_compile.ops.selections import coordinate

aten = torch.ops.aten

# These keep the set of values, or narrow it.
SAME_VALUES = {aten.view, aten.permute, aten.expand, aten.clone, aten.detach, aten._to_copy, ops.checked}
_TAKES_A_SHAPE = {aten.view, aten.expand, aten.full, ops.uniform}


class Access(NamedTuple):
    """A read or a write of `table` at the true entries of `mask`.

    The table's dimensions from `first` on are the mask's `dims`. A write has `values`.
    """

    table: fx.Node
    mask: fx.Node
    first: int
    dims: tuple[int, ...]
    values: fx.Node | None = None
    adds: bool = False


def access_of(node: fx.Node, count: str) -> Access | None:
    """If `node` indexes by nothing but the coordinates of the selection that has `count` entries."""
    kind, args = kind_of(node), arguments(node)
    values: Any
    if kind in (aten.index, aten.index_put):
        indices, values, adds = args[1], *(*args[2:], None, False)[:2]
    elif kind in (aten.index_select, aten.index_add, aten.index_copy) and not node.kwargs:
        indices = [*[None] * (args[1] % max(len(spec_of(args[0]).shape), 1)), args[2]]
        values, adds = (*args[3:], None)[0], kind is aten.index_add
    else:
        return None
    first = next(at for at, index in enumerate(indices) if index is not None)
    given = list(indices[first:])
    while given[-1] is None:
        given.pop()
    if not all(getattr(own, "target", None) is coordinate and str(own.args[1]) == count for own in given):
        return None
    mask, dims = given[0].args[0], tuple(own.args[2] for own in given)
    sizes = tuple(spec_of(mask).shape[dim] for dim in dims)
    fits = len(set(dims)) == len(dims) and spec_of(args[0]).shape[first : first + len(dims)] == sizes
    if not fits or has_rows(args[0], count):
        return None
    return Access(args[0], mask, first, dims, values, bool(adds))


def has_rows(node: fx.Node, count: str) -> bool:
    return count in symbols_of(node.meta.get("spec"))


def row_dim(node: fx.Node, count: str) -> int:
    return [symbol_name(size) for size in tensor_specs(node.meta["spec"])[0].shape].index(count)


def works_row_by_row(node: fx.Node, count: str) -> bool:
    """Whether each of the `count` rows of its result follows from that row of its operands alone."""
    for spec in tensor_specs(node.meta["spec"]):
        if [symbol_name(size) for size in spec.shape if count in symbols_in(size)] != [count]:
            return False
    kind, args = kind_of(node), arguments(node)
    if kind is aten.view:
        before, after = (product(spec_of(own).shape[: row_dim(own, count)]) for own in (args[0], node))
        return bool(before == after)
    if kind in _TAKES_A_SHAPE or kind is operator.getitem:
        return count not in symbols_of(args[1:] if kind is aten.full else ())
    mixing = None if count in symbols_of((node.args, node.kwargs)) else mixing_of(node)
    return has_rows(node, count) and mixing is not None and count not in mixing.meeting | mixing.moving


def choices_of(ids: fx.Node) -> tuple[int, int] | None:
    """If they come from `topk` or `argmax`: how many each token chose, and among how many."""
    while kind_of(ids) in SAME_VALUES | {aten.slice} and not spec_of(ids).dtype.is_floating_point:
        ids = arguments(ids)[0]
    call = arguments(ids)[0] if ids.target is operator.getitem and ids.args[1] == 1 else ids
    if kind_of(call) not in ((aten.argmax,) if call is ids else (aten.topk, aten.max)):
        return None
    given = {formal.name: value for formal, value in named_arguments(call)}
    size, chosen = spec_of(arguments(call)[0]).shape[given.get("dim") or 0], given.get("k", 1)
    is_known = given.get("dim") is not None and isinstance(size, int) and isinstance(chosen, int)
    return (chosen, size) if is_known else None  # type: ignore[return-value]


def zero_with(node: fx.Node) -> list[fx.Node]:
    """`node`, and the values behind it that are all zero whenever it is."""
    kind, args = kind_of(node), arguments(node)
    if kind is aten.bitwise_not and spec_of(node).dtype == torch.bool:
        inner, operands = kind_of(args[0]), arguments(args[0])
        undone = inner in (aten.logical_not, aten.bitwise_not) or (inner is aten.eq and operands[1] == 0)
        return [node, *zero_with(operands[0])] if undone else [node]
    if kind in (aten.gt, aten.sum):
        follows = _is_not_negative(args[0]) and (kind is aten.sum or args[1] == 0)
    elif kind is aten._to_copy:
        follows = spec_of(node).dtype == torch.bool or not spec_of(args[0]).dtype.is_floating_point
    else:
        follows = kind in SAME_VALUES or kind is aten.any or (kind is aten.ne and args[1] == 0)
    return [node, *zero_with(args[0])] if follows else [node]


def _is_not_negative(value: Any) -> bool:
    if not is_tensor(value):
        return isinstance(value, int | float) and value >= 0
    kind, args = kind_of(value), arguments(value)
    if kind in SAME_VALUES | {aten.sum, aten.slice, aten.index} and spec_of(value).dtype != torch.bool:
        return _is_not_negative(args[0])
    return spec_of(value).dtype == torch.bool or (kind is aten.mul and all(map(_is_not_negative, args)))


class Numbering:
    """Gives values that are computed in the same way the same number."""

    def __init__(self) -> None:
        self._numbers: dict[Any, int] = {}
        self._known: dict[fx.Node, int] = {}

    def of_key(self, key: Any) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def of_call(self, node: fx.Node, operands: Sequence[int]) -> int:
        """`operands` has the number of each of the node's inputs."""
        named = dict(zip(node.all_input_nodes, operands, strict=True))
        return self.of_key(
            (node.target, repr(fx.map_arg((node.args, node.kwargs), lambda own: f"%{named[own]}")))
        )

    def of(self, node: fx.Node) -> int:
        for own in node.graph.nodes if node not in self._known else ():
            if own not in self._known:
                unique = own.op == "placeholder" or own.target is ops.draw_seed
                operands = [self._known[source] for source in own.all_input_nodes]
                self._known[own] = self.of_key(own) if unique else self.of_call(own, operands)
        return self._known[node]
