"""Decides whether two layers would run the same code, from the attributes that one of them read."""

import functools
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ruda_compile.capture.numbers import Varying
from ruda_compile.support.patches import patched
from ruda_compile.support.torch_private import (
    BUFFERS,
    CHILDREN,
    PARAMETERS,
    real_tensors,
)

# These are compared as the inputs of the block, or module by module.
_TABLES = {PARAMETERS, BUFFERS, CHILDREN}
_ABSENT = object()
_DEEPEST = 6


@contextmanager
def recording_reads(key: Callable[[nn.Module], Any] = id) -> Iterator[dict[Any, set[str]]]:
    """The names looked up on each module, by its `key`."""
    reads: dict[Any, set[str]] = {}
    look_up = nn.Module.__getattribute__

    def read(module: nn.Module, name: str) -> Any:
        reads.setdefault(key(module), set()).add(name)
        return look_up(module, name)

    with patched("torch.nn:Module", __getattribute__=read):
        yield reads


def behaves_alike(
    traced: nn.Module,
    other: nn.Module,
    reads: dict[int, set[str]],
    ignored: set[int],
    tensors: dict[int, torch.Tensor],
) -> bool:
    """Whether every attribute read on `traced` is equal on `other`. `ignored` holds ids of values to skip.

    `tensors` gets the counterpart of each plain tensor of `traced`, by its id.
    """
    ours, theirs = (list(block.named_modules(remove_duplicate=False)) for block in (traced, other))
    if [(name, type(part)) for name, part in ours] != [(name, type(part)) for name, part in theirs]:
        return False
    twins = {id(mine): twin for (_, mine), (_, twin) in zip(ours, theirs, strict=True)}

    def equal(mine: Any, twin: Any, depth: int) -> bool:
        if id(mine) in twins:
            return twin is twins[id(mine)]
        if isinstance(mine, torch.Tensor) and tensors.setdefault(id(mine), twin) is not twin:
            return False
        if mine is twin or (id(mine) in ignored and id(twin) in ignored):
            return True
        if type(mine) is not type(twin) or depth > _DEEPEST:
            return False
        if type(mine) is Varying:  # comparing the values would count as the model's use of them
            return bool(mine.formula.text == twin.formula.text)
        if isinstance(mine, torch.Tensor):
            with real_tensors():
                return type(mine) is torch.Tensor and mine.dtype == twin.dtype and torch.equal(mine, twin)
        parts, twin_parts = _parts(mine), _parts(twin)
        if parts is None or twin_parts is None:
            return bool((mine == twin) is True)
        return len(parts) == len(twin_parts) and all(
            equal(*pair, depth + 1) for pair in zip(parts, twin_parts, strict=True)
        )

    def attribute(module: nn.Module, name: str) -> Any:
        value = vars(module).get(name, _ABSENT)
        # Hook tables are keyed by a number that is unique to each registration.
        return list(value.values()) if "_hooks" in name and isinstance(value, dict) else value

    return all(
        equal(attribute(mine, name), attribute(twins[id(mine)], name), 0)
        for _, mine in ours
        for name in reads.get(id(mine), set()) - _TABLES
    )


def _parts(value: Any) -> list[Any] | None:
    """What a value is made of, or None for one that is compared whole."""
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return [
            value.__code__,
            id(value.__globals__),
            cells,
            value.__defaults__,
            value.__kwdefaults__,
            vars(value),
        ]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, nn.Module):
        # With `kernels` installed, transformers keeps a stateless module in each attention layer.
        return None if any(vars(value)[table] for table in _TABLES) else list(vars(value).items())
    return list(vars(value).items()) if hasattr(value, "__dict__") and not callable(value) else None
