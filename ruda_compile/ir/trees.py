"""Takes the tensors out of nested arguments and results, and puts others back in their places."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ruda_compile.errors import BatchError

_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device, type)


class Hole(NamedTuple):
    """A tensor. With `is_size`, an integer that varies: the second dimension of a tensor with no entries."""

    name: str
    is_size: bool = False


class Constant(NamedTuple):
    """The type keeps 1, 1.0 and True apart."""

    kind: type
    value: Any


class Branch(NamedTuple):
    kind: type
    keys: tuple[Any, ...]
    children: tuple[Tree, ...]


Tree = Hole | Constant | Branch


def take_apart(value: Any, counters: frozenset[str] = frozenset()) -> tuple[Tree, dict[str, Tensor]]:
    """A hashable outline of `value`, and its tensors by path. Integers named in `counters` count as sizes."""
    tensors: dict[str, Tensor] = {}

    def visit(item: Any, path: tuple[Any, ...]) -> Tree:
        name = ".".join(map(str, path)) or "result"
        varies = isinstance(item, torch.SymInt) or (
            type(item) is int and item > 1 and path[-1:] and path[-1] in counters
        )
        if isinstance(item, Tensor) or varies:
            tensors[name] = torch.zeros(0, item, dtype=torch.bool) if varies else item
            return Hole(name, bool(varies))
        if isinstance(item, _CONSTANTS):
            return Constant(type(item), item)
        parts = _parts(item)
        if parts is None:
            raise BatchError(f"{name} is a {type(item).__name__}. Make it a tensor, or leave it out.")
        return Branch(
            type(item), tuple(parts), tuple(visit(part, (*path, key)) for key, part in parts.items())
        )

    return visit(value, ()), tensors


def put_together(tree: Tree, tensors: Mapping[str, Any] | Callable[[str], Any]) -> Any:
    if isinstance(tree, Hole):
        tensor = tensors(tree.name) if callable(tensors) else tensors[tree.name]
        return tensor.shape[1] if tree.is_size else tensor
    if isinstance(tree, Constant):
        return tree.value
    kind: Any = tree.kind
    parts = {key: put_together(child, tensors) for key, child in zip(tree.keys, tree.children, strict=True)}
    if issubclass(kind, tuple | list):
        return kind(*parts.values()) if hasattr(kind, "_fields") else kind(parts.values())
    if issubclass(kind, Mapping):
        return kind(**parts) if dataclasses.is_dataclass(kind) else kind(parts)  # type: ignore[operator]
    rebuilt = object.__new__(kind)
    for key, part in parts.items():
        object.__setattr__(rebuilt, key, part)
    return rebuilt


def holes(tree: Tree) -> Iterator[Hole]:
    if isinstance(tree, Hole):
        yield tree
    elif isinstance(tree, Branch):
        for child in tree.children:
            yield from holes(child)


def _parts(item: Any) -> dict[Any, Any] | None:
    if isinstance(item, tuple | list):
        return dict(zip(getattr(item, "_fields", range(len(item))), item, strict=True))
    if isinstance(item, Mapping):
        return dict(item)
    if dataclasses.is_dataclass(item):
        return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    return (
        dict(vars(item))
        if hasattr(item, "__dict__") and not callable(item) and not isinstance(item, nn.Module)
        else None
    )
