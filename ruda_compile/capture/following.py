"""Copies the user's changes to the model after `compile` to the program's copy of it."""

import weakref
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ruda_compile.capture.skeleton import widened
from ruda_compile.hf.models import is_bookkeeping
from ruda_compile.storage.tensor_files import raw_bytes
from ruda_compile.support.copying import Copier
from ruda_compile.support.torch_private import (
    BUFFERS,
    CHILDREN,
    HOOK_OPTIONS,
    HOOK_TABLES,
    MODULE_TABLES,
    PARAMETERS,
    has_gradient_hooks,
    own_buffers,
    pytree,
    version_of,
)

_WAY_OUT = "Compile the changed model again, or delete it if the program is to go on as it is."
# A write through `.data` counts no version, so the values of a small buffer are compared too.
_SMALL_BUFFER = 1024


class Follower:
    """Holds the model weakly, object by object, so that deleting it frees its weights."""

    def __init__(self, model: nn.Module, copier: Copier, written: set[tuple[type, str]]) -> None:
        """`written` are the attributes that belong to the forward, and `updated` the buffers."""
        self._copier, self._written = copier, written
        self.updated: set[str] = set()
        self._paths = {id(copier.copy_of(module)): name for name, module in model.named_modules()}
        self._pairs = [_Pair(source, copy, copier) for source, copy in copier.objects()]
        self._twin: nn.Module = copier.copy_of(model)
        # Loading may have tied, untied or packed some of the model's parameters.
        sources = dict(model.named_parameters(remove_duplicate=False))
        names = (name for name, _ in self._twin.named_parameters() if name in sources)
        self._parameters = [_Parameter(name, sources[name]) for name in names]
        self._buffers = [_Buffer(name, value) for name, value in model.named_buffers()]

    def follow(self, parameters: dict[str, Any]) -> list[str]:
        """Returns what cannot be carried over, for as long as it lasts. `parameters` are the program's."""
        faults: list[str] = []
        for pair in self._pairs:
            if (source := pair.source()) is not None and pair.marks != pair.marks_of(source):
                faults += self._carry(source, pair)
        for watched in self._parameters:
            faults += watched.carry(parameters[watched.name])
        for buffer in self._buffers:
            if buffer.has_changed() and buffer.name not in self.updated:
                self._set_buffer(buffer.name, buffer.source())
        return faults

    def _carry(self, source: Any, pair: "_Pair") -> list[str]:
        fields, own = vars(source), vars(pair.copy)
        path = f"{self._paths.get(id(pair.copy), type(source).__name__)}.".lstrip(".")
        faults: list[str] = []
        for name in sorted(fields.keys() | pair.seen.keys()):
            if name not in fields:
                own.pop(name, None)
            elif pair.seen.get(name) == pair.mark_of(name, fields[name]) or is_bookkeeping(name, None):
                continue
            elif name in (*HOOK_TABLES, *HOOK_OPTIONS, *MODULE_TABLES[:3]):
                faults += self._carry_table(name, fields[name], own[name], dict(pair.seen[name]), path)
            elif (type(source), name) not in self._written and _is_plain(fields[name]):
                own[name] = self._copier.copy_of(fields[name])
        if not faults:
            pair.look_at(source, self._copier)
        return faults

    def _carry_table(self, name: str, table: Any, own: Any, seen: dict[Any, int], path: str) -> Iterator[str]:
        for key in [
            key for key in (*seen, *table) if seen.get(key) != (id(table[key]) if key in table else None)
        ]:
            new, old = table.get(key), own.get(key)
            if name == PARAMETERS or any(map(_has_tensors, (new, old) if name == CHILDREN else ())):
                # Moving the model to the meta device only frees its weights.
                if not (isinstance(new, Tensor) and new.is_meta):
                    yield f"{path}{key} was replaced, added or removed after compiling. {_WAY_OUT}"
            elif name == BUFFERS and new is not None:
                if f"{path}{key}" not in self.updated and not new.is_meta:
                    self._set_buffer(f"{path}{key}", new)
                    self._buffers.append(_Buffer(f"{path}{key}", new))
            elif key not in table:
                own.pop(key, None)
            elif not is_bookkeeping(key, new):
                own[key] = self._copier.copy_of(new)
        self._pairs += [_Pair(source, copy, self._copier) for source, copy in self._copier.objects()]

    def _set_buffer(self, name: str, values: Any) -> None:
        path, _, key = name.rpartition(".")
        device = next(chain(self._twin.parameters(), self._twin.buffers())).device
        with torch.inference_mode(False):
            copy = values.detach().to(device, widened(values.dtype), copy=True).contiguous()
        own_buffers(self._twin.get_submodule(path))[key] = copy


class _Pair:
    """An object of the model and its copy. `seen` marks each attribute as it was at the latest look."""

    def __init__(self, source: Any, copy: Any, copier: Copier) -> None:
        self.source, self.copy = weakref.ref(source), copy
        self.look_at(source, copier)

    def look_at(self, source: Any, copier: Copier) -> None:
        fields, own = vars(source), vars(self.copy)
        containers = (name for name, value in fields.items() if isinstance(value, dict | list))
        self._nested = {name for name in containers if name in own and own[name] is not fields[name]}
        self.seen = {name: self.mark_of(name, value) for name, value in fields.items()}
        self.marks = self.marks_of(source)
        # A value that died could pass its id on to the next.
        self._alive = [
            value
            for name, value in fields.items()
            if own.get(name) is value or isinstance(value, int | float | str)
        ]

    def mark_of(self, name: str, value: Any) -> Any:
        if name not in self._nested or not isinstance(value, dict | list):
            return id(value)
        return list(
            zip(value, map(id, value.values()), strict=True) if isinstance(value, dict) else map(id, value)
        )

    def marks_of(self, source: Any) -> list[Any]:
        """Changes whenever `seen` would, and is quicker to make."""
        fields = vars(source)
        filled = [name for name in self._nested if fields.get(name)]
        return [*map(id, fields.values()), *(self.mark_of(name, fields[name]) for name in filled)]


class _Parameter:
    def __init__(self, name: str, source: Tensor) -> None:
        self.name, self._source = name, weakref.ref(source)
        self._trainable = source.requires_grad

    def carry(self, own: Any) -> Iterator[str]:
        if (source := self._source()) is None:
            return
        if source.requires_grad != self._trainable:
            self._trainable = own.requires_grad = source.requires_grad
        if has_gradient_hooks(source):
            yield (
                f"{self.name} of the model has a gradient hook, which would never run. Register it on the "
                "program's parameter instead."
            )


class _Buffer:
    def __init__(self, name: str, source: Tensor) -> None:
        self.name, self.source = name, weakref.ref(source)
        self._mark = self._mark_of(source)

    def has_changed(self) -> bool:
        if (source := self.source()) is None:
            return False
        before, self._mark = self._mark, self._mark_of(source)
        return before != self._mark

    @staticmethod
    def _mark_of(source: Tensor) -> Any:
        small = source.is_cpu and source.numel() <= _SMALL_BUFFER
        return (
            raw_bytes(source.detach().contiguous().view(-1)).numpy().tobytes()
            if small
            else version_of(source)
        )


def _has_tensors(module: Any) -> bool:
    return module is not None and next(chain(module.parameters(), module.buffers()), None) is not None


def _is_plain(value: Any) -> bool:
    """A tensor with a graph behind it is left over from an eager call."""
    return all(leaf.is_leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor))
