"""Copies a model's module tree, and shares every other object with it.

So a schedule, a config or a tensor that the user goes on changing is the very one that the program reads.
"""

import copy
import functools
import gc
import weakref
from collections.abc import Iterator
from types import CellType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from ruda_compile.errors import CaptureError
from ruda_compile.support.torch_private import module_tables

_ATOMS = (type, ModuleType, FunctionType, CodeType, FrameType, Tensor, str, bytes, int, float, type(None))
_PLUMBING = (dict, FunctionType, MethodType, functools.partial)


class Copier:
    """`replacements` pairs tensors of the model with what stands for them in the copy."""

    def __init__(self, model: nn.Module, replacements: list[tuple[Tensor, Tensor]]) -> None:
        self._copies: dict[int, tuple[weakref.ref[Any], Any]] = {}
        self._new: list[int] = []
        for source, stand_in in replacements:
            self._copies[id(source)] = weakref.ref(source), stand_in
        self._copy(model, list(model.modules()))

    def copy_of(self, value: Any) -> Any:
        """`value` itself, unless it leads to a part of the model or is a new module for it."""
        if (known := self._known(id(value))) is not None:
            return known
        return self._copy(value, list(value.modules()) if isinstance(value, nn.Module) else [])

    def count_as_copy_of(self, original: nn.Module, model: nn.Module) -> None:
        """`model`, which was copied, is itself a copy of `original` with some other parameters."""
        for path, module in original.named_modules() if original is not model else ():
            self._copies[id(module)] = weakref.ref(module), self.copy_of(model.get_submodule(path))
            self._new.append(id(module))

    def objects(self) -> Iterator[tuple[Any, Any]]:
        """The modules and other objects that were copied since the last call, each with its copy."""
        while self._new:
            source, twin = self._copies[self._new.pop()]
            if (alive := source()) is not None:
                yield alive, twin

    def _known(self, key: int) -> Any:
        source, twin = self._copies.get(key, (lambda: None, None))
        return None if source() is None else twin

    def _copy(self, root: Any, modules: list[nn.Module]) -> Any:
        copied = {id(part) for module in modules for part in (module, *module_tables(module))}
        reached, holders = self._reach(root)
        memo = {key: twin for key in reached if (twin := self._known(key)) is not None}
        closures = {key: each for key, each in reached.items() if self._cells_of(each, copied)}
        pending = [*copied, *memo, *closures]
        copied = set(pending)
        while pending:
            fresh = holders.get(pending.pop(), set()) - copied
            copied |= fresh
            pending += fresh
        # A closure over the model has to see the copy, and `deepcopy` leaves functions as they are.
        cells = {
            id(cell): (cell, CellType())
            for each in closures.values()
            for cell in self._cells_of(each, copied)
        }
        memo |= {key: _with_cells(each, cells) for key, each in closures.items()}
        memo |= {key: each for key, each in reached.items() if key not in copied}
        try:
            twin = copy.deepcopy(root, memo)
            for cell, new in cells.values():
                new.cell_contents = copy.deepcopy(cell.cell_contents, memo)
        except Exception as error:
            raise CaptureError(
                f"The model cannot be copied: {error}. Remove the attribute that copy.deepcopy refuses."
            ) from error
        for key in copied & memo.keys() & reached.keys():
            if self._known(key) is None and _has_settings(reached[key]):
                self._copies[key] = weakref.ref(reached[key]), memo[key]
                self._new.append(key)
        return twin

    def _reach(self, root: Any) -> tuple[dict[int, Any], dict[int, set[int]]]:
        """Everything that `root` holds, by id, and the ids of each one's holders."""
        reached, holders, pending = {id(root): root}, dict[int, set[int]](), [root]
        while pending:
            holder = pending.pop()
            if isinstance(holder, _ATOMS) or self._known(id(holder)) is not None:
                continue
            for part in gc.get_referents(holder):
                holders.setdefault(id(part), set()).add(id(holder))
                if id(part) not in reached:
                    reached[id(part)] = part
                    pending.append(part)
        return reached, holders

    def _cells_of(self, function: Any, copied: set[int]) -> list[CellType]:
        """Those of a closure that hold a module or a tensor of the model."""
        cells = function.__closure__ or () if isinstance(function, FunctionType) else ()
        held = ((cell, cell.cell_contents) for cell in cells if cell != CellType())
        return [
            cell
            for cell, value in held
            if isinstance(value, nn.Module | Tensor)
            and (id(value) in copied or self._known(id(value)) is not None)
        ]


def _has_settings(value: Any) -> bool:
    """Whether it is an instance whose attributes a user might change."""
    return (
        bool(type(value).__weakrefoffset__)
        and hasattr(value, "__dict__")
        and not isinstance(value, _PLUMBING)
    )


def _with_cells(function: Any, cells: dict[int, tuple[CellType, CellType]]) -> FunctionType:
    closure = tuple(cells[id(cell)][1] if id(cell) in cells else cell for cell in function.__closure__)
    twin = FunctionType(
        function.__code__, function.__globals__, function.__name__, function.__defaults__, closure
    )
    twin.__kwdefaults__, twin.__qualname__ = function.__kwdefaults__, function.__qualname__
    vars(twin).update(vars(function))
    return twin
