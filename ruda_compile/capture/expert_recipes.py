"""One expert's computation as text, and the same computation on the rows of many experts at once.

Experts with equal recipes are alike. A rank that only serves its experts gets the recipe from the others.
"""

import json
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ruda_compile import ops
from ruda_compile.analysis.selections import Access, access_of, has_rows, row_dim, works_row_by_row
from ruda_compile.analysis.sharding_rules import kind_of
from ruda_compile.ir.graph import symbols_of
from ruda_compile.ir.sizes import Expr, symbol_name
from ruda_compile.ir.specs import arguments, is_tensor, spec_of
from ruda_compile.ir.step import is_parameter
from ruda_compile.support.torch_private import OpOverload

aten = torch.ops.aten

_NOT_ATEN = {"getitem": operator.getitem, "draw_seed": ops.draw_seed, "uniform": ops.uniform}
_ON_WEIGHTS = {aten.view, aten.permute, aten.slice, aten._to_copy, aten.detach}
_WITH_WEIGHTS = {aten.mm: (1,), aten.addmm: (0, 2), aten.native_layer_norm: (2, 3)}


class NoRecipeError(Exception):
    pass


class Weight(NamedTuple):
    """A whole parameter, or one `piece` of the `pieces` equal ones along its first dimension."""

    parameter: fx.Node
    piece: int = 0
    pieces: int = 1


class Recipe:
    """How `result` follows from `tokens` and from `weights`, which are `stacked` or whole."""

    def __init__(self, result: fx.Node, count: str, stacked: bool) -> None:
        self.steps: list[Any] = []
        self.weights: list[Weight] = []
        self.tokens: Access | None = None
        self._count, self._stacked = count, stacked
        self._numbers: dict[fx.Node, int] = {}
        self._own: set[fx.Node] = set()
        self._add(result)

    def _add(self, node: fx.Node) -> int:
        if node not in self._numbers:
            self.steps.append(self._step(node))
            self._numbers[node] = len(self.steps) - 1
        return self._numbers[node]

    def _step(self, node: fx.Node) -> list[Any]:
        if (access := access_of(node, self._count)) and access.values is None and self.tokens is None:
            self.tokens = access
            return ["tokens", self._encoded(spec_of(node).shape), {}]
        if weight := _piece(node) if self._stacked else is_parameter(node) and Weight(node):
            self.weights.append(weight)
            self._own.add(node)
            return ["weight", self._encoded(spec_of(node).shape), {}]
        name = (
            str(node.target) if isinstance(node.target, OpOverload) else getattr(node.target, "__name__", "")
        )
        if not (name.startswith("aten.") or name in _NOT_ATEN) or symbols_of(node.meta["spec"]) - {
            self._count
        }:
            raise NoRecipeError
        step = [name, self._encoded(node.args), {key: self._encoded(own) for key, own in node.kwargs.items()}]
        weights = [own for own in node.all_input_nodes if own in self._own]
        if has_rows(node, self._count):
            if not works_row_by_row(node, self._count) or (weights and not self._takes(node, weights)):
                raise NoRecipeError
        elif any(has_rows(own, self._count) for own in node.all_input_nodes):
            raise NoRecipeError
        elif weights:
            alike = all(
                own in self._own and spec_of(own).shape == spec_of(node).shape for own in node.all_input_nodes
            )
            if kind_of(node) not in _ON_WEIGHTS and not (alike and _is_pointwise(node)):
                raise NoRecipeError
            self._own.add(node)
        return step

    def _takes(self, node: fx.Node, weights: list[fx.Node]) -> bool:
        """Whether the rows can meet these weights as matrices, or as one vector for each row."""
        kind, args = kind_of(node), arguments(node)
        rows = args[kind is aten.addmm] if kind in _WITH_WEIGHTS else node
        if not has_rows(rows, self._count) or len(spec_of(rows).shape) != 2 or row_dim(rows, self._count):
            return False
        if kind in _WITH_WEIGHTS:
            return not node.kwargs and all(args[at] in (*weights, None) for at in _WITH_WEIGHTS[kind])
        return _is_pointwise(node)

    def _encoded(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._encoded(own) for own in value]
        if isinstance(value, fx.Node):
            return {"step": self._add(value)}
        if isinstance(value, Expr) and symbol_name(value) == self._count:
            return {"rows": 0}
        if isinstance(value, torch.dtype):
            return {"dtype": str(value).removeprefix("torch.")}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        raise NoRecipeError


def _is_pointwise(node: fx.Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) and is_tensor(node)


def _piece(node: fx.Node) -> Weight | None:
    if kind_of(node) is not aten.slice:
        return None
    source, dim, start, end, step = arguments(node)
    parameter, size = (
        arguments(source)[0] if kind_of(source) is aten.view else source,
        spec_of(source).shape[0],
    )
    if not is_parameter(parameter) or (dim, step) != (0, 1) or symbols_of(node.args) or end == start:
        return None
    (index, offset), (pieces, rest) = divmod(start, end - start), divmod(size, end - start)
    return (
        None if offset or rest or spec_of(parameter).shape[0] % pieces else Weight(parameter, index, pieces)
    )


def described(steps: list[Any], names: Sequence[Sequence[str]], dtype: torch.dtype) -> str:
    """`names` has the parameters behind each of the recipe's weights, and `dtype` is that of the result."""
    return json.dumps({"steps": steps, "names": names, "dtype": str(dtype).removeprefix("torch.")})


def names_in(recipe: str) -> list[list[str]]:
    names: list[list[str]] = json.loads(recipe)["names"]
    return names


def recipe_body(recipe: str) -> Callable[..., Tensor]:
    """The computation on rows sorted by expert; see `ops.routed_experts`."""
    parts = json.loads(recipe)

    def experts(rows: Tensor, row_weights: Tensor, offsets: Tensor, *parameters: Tensor) -> Tensor:
        given, groups = iter(parameters), offsets.shape[0] - 1
        roles = iter([[next(given) for _ in names] for names in parts["names"]])
        values: list[Any] = []

        def decoded(value: Any) -> Any:
            if not isinstance(value, dict):
                return list(map(decoded, value)) if isinstance(value, list) else value
            if "step" in value:
                return values[value["step"]]
            return rows.shape[0] if "rows" in value else getattr(torch, value["dtype"])

        for name, encoded, options in parts["steps"]:
            args, kwargs = decoded(encoded), {key: decoded(own) for key, own in options.items()}
            if name == "tokens":
                values.append(rows.view(args))
            elif name == "weight":
                stack = own[0] if len(own := next(roles)) == 1 else ops.stack_rows(*own)
                values.append(_Stack(stack.view(groups, *args)))
            else:
                target = _NOT_ATEN.get(name) or operator.attrgetter(name)(torch.ops)
                values.append(_grouped(target, args, kwargs, offsets, row_weights))
        return (values[-1] * row_weights).to(getattr(torch, parts["dtype"]))

    return experts


class _Stack(NamedTuple):
    """A value of each expert, along the first dimension."""

    values: Tensor


def _grouped(target: Any, args: list[Any], kwargs: dict[str, Any], offsets: Tensor, like: Tensor) -> Any:
    def by_row(own: Any) -> Any:
        if not isinstance(own, _Stack):
            return own
        ones = torch.ones_like(like, dtype=own.values.dtype)
        return ops.grouped_matmul(ones, own.values.unsqueeze(-1).flatten(1).unsqueeze(1), offsets)

    kind = getattr(target, "overloadpacket", None)
    if not any(isinstance(own, _Stack) for own in args):
        return args[0].reshape(args[1]) if kind is aten.view else target(*args, **kwargs)
    if kind in (aten.mm, aten.addmm):
        product = ops.grouped_matmul(args[-2], args[-1].values, offsets)
        return product if kind is aten.mm else product + by_row(args[0])
    if kind is aten.native_layer_norm:
        result, *statistics = target(*args[:2], None, None, args[4])
        result = result if args[2] is None else result * by_row(args[2])
        return result if args[3] is None else result + by_row(args[3]), *statistics
    if any(isinstance(own, Tensor) for own in args):
        return target(*map(by_row, args), **kwargs)
    stack, *others = (own.values if isinstance(own, _Stack) else own for own in args)
    if kind is aten.view:
        return _Stack(stack.reshape(stack.shape[0], *others[0]))
    if kind is aten.permute:
        others = [[0, *(dim + 1 for dim in others[0])]]
    elif kind is aten.slice:
        others[0] += 1
    return _Stack(target(stack, *others, **kwargs))
