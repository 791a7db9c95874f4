"""Catches the ways in which Python reads a traced tensor without calling an operator."""

import builtins
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from ruda_compile import ops
from ruda_compile.capture.own_code import mentions
from ruda_compile.capture.slots import Walk
from ruda_compile.ir.graph import symbols_of
from ruda_compile.support.patches import patched
from ruda_compile.support.torch_private import FakeTensor, torch_check
from ruda_compile.tracing.host_graph import on_host
from ruda_compile.tracing.values import ValueReader


@contextmanager
def reading_values(reader: ValueReader) -> Iterator[None]:
    plain_list = FakeTensor.tolist

    def tolist(tensor: Any) -> Any:
        if not tensor.dim():
            return tensor.item()
        return plain_list(tensor) if (values := reader.values(tensor)) is None else _real(values, "tolist")

    def numpy(tensor: Any, **options: Any) -> Any:
        values = reader.values(tensor)
        return Tensor.numpy(tensor, **options) if values is None else _real(values, "numpy").copy()

    def check(error: type, condition: Any, message: Any = None) -> None:
        if isinstance(condition, Tensor) and reader.local(condition) is None:
            ops.checked(condition, "the condition of an assertion", None, None, None)
            return
        if reader.given.is_stand_in:
            return
        with reader.checking():
            holds = condition.all().item() if isinstance(condition, Tensor) else reader.sizes.size(condition)
        if not holds:
            raise error(message() if callable(message) else message or "a check has failed")

    def check_sizes(error: type, condition: Any, message: Any = None) -> None:
        """The rules of torch check sizes too, at their hints."""
        caller = sys._getframe(1)
        caller = caller.f_back if caller.f_back and caller.f_globals is vars(torch) else caller
        is_torch = caller.f_globals.get("__name__", "").partition(".")[0] == "torch"
        (torch_check if is_torch else check)(error, condition, message)

    with (
        patched("torch._subclasses.fake_tensor:FakeTensor", tolist=tolist, numpy=numpy),
        patched("torch", _check_with=check_sizes, _check_tensor_all_with=check),
    ):
        yield


def _real(values: Tensor, method: str) -> Any:
    with on_host():
        return getattr(values, method)()


@contextmanager
def symbolic_lengths(reader: ValueReader, walk: Walk, files: Iterable[dict[str, Any]]) -> Iterator[None]:
    """Python's `len` and `int` must give an int, which would fix the number of samples.

    So the user's own code, and the library's `files`, find others of those names among their globals.
    """

    def counts_samples(value: Any) -> bool:
        return isinstance(value, torch.SymInt) and bool(reader.samples & symbols_of(reader.sizes.size(value)))

    def length(value: Any) -> Any:
        first = value.shape[0] if isinstance(value, FakeTensor) and value.dim() else None
        return first if counts_samples(first) else len(value)

    def whole(value: Any = 0, *args: Any, **kwargs: Any) -> Any:
        if isinstance(value, FakeTensor) and value.dtype in (torch.int32, torch.int64):
            value = value.item()
        return value if counts_samples(value) else builtins.int(value, *args, **kwargs)

    users = [(own.__globals__, mentions(own.__code__)) for own in walk.functions]
    tables = {id(table): table for table in (*files, *(table for table, _ in users))}
    # One that also names `int` as a type keeps the real one.
    callers = {id(table): table for table, found in users if "int" in found.called}
    for table, found in users:
        if "int" in found.globals - found.called:
            callers.pop(id(table), None)
    with ExitStack() as stack:
        for name, stand_in, chosen in (("len", length, tables), ("int", whole, callers)):
            for table in (table for table in chosen.values() if name not in table):
                table[name] = stand_in
                stack.callback(table.pop, name)
        yield
