"""Leaves out a split of a tensor that is only joined again, which would fix the number of its pieces."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ruda_compile.ir.graph import symbols_of
from ruda_compile.support.patches import patched
from ruda_compile.support.torch_private import FakeTensor
from ruda_compile.tracing.source import is_library_line, model_line
from ruda_compile.tracing.values import ValueReader


class _Lengths(Sequence[int]):
    """What `tolist` gives, until something other than a split needs the numbers."""

    def __init__(self, tensor: Tensor, read: Callable[[Any], list[int]]) -> None:
        self.tensor, self._read = tensor.clone(), read

    @cached_property
    def numbers(self) -> list[int]:
        return self._read(self.tensor)

    def __getitem__(self, index: Any) -> Any:
        return self.numbers[index]

    def __len__(self) -> int:
        return len(self.numbers)

    def __eq__(self, other: object) -> bool:
        return self.numbers == other

    __hash__ = None  # type: ignore[assignment]


class _Pieces(tuple[Tensor, ...]):
    """torch takes only a tuple or a list of tensors, and to it this one holds the `whole`."""

    whole: Tensor
    dim: int
    make: Callable[[], Sequence[Tensor]]

    @staticmethod
    def of(whole: Tensor, dim: int, make: Callable[[], Sequence[Tensor]]) -> "_Pieces":
        pieces = _Pieces([whole])
        pieces.whole, pieces.dim, pieces.make = whole, dim % whole.dim(), make
        return pieces

    @cached_property
    def parts(self) -> tuple[Tensor, ...]:
        return tuple(self.make())

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.parts)

    def __getitem__(self, index: Any) -> Any:
        return self.parts[index]

    def __len__(self) -> int:
        return len(self.parts)

    def __add__(self, other: Any) -> Any:
        return self.parts + tuple(other)

    def __radd__(self, other: Any) -> Any:
        return (*other, *self.parts)


class _Joining(TorchFunctionMode):
    def __init__(self, reader: ValueReader) -> None:
        super().__init__()
        self._reader = reader

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.split, Tensor.split) and isinstance(args[1], _Lengths):
            whole, lengths, dim = args[0], args[1], kwargs.get("dim", (*args, 0)[2])
            reader, total = self._reader, self._reader.local(lengths.tensor.sum())
            size = reader.sizes.size(whole.shape[dim])
            if total is not None and reader.fixed_scalar(reader.add(operator.eq, (total, size))):
                return _Pieces.of(whole, dim, lambda: whole.split(lengths.numbers, dim))
        pieces = args[0] if func in (torch.cat, torch.concat) and args else None
        if (
            isinstance(pieces, _Pieces)
            and kwargs.get("dim", (*args, 0)[1]) % pieces.whole.dim() == pieces.dim
        ):
            return pieces.whole.clone()
        return func(*map(_plain, args), **{key: _plain(own) for key, own in kwargs.items()})


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, _Pieces | _Lengths) else value


class _ListType(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, list)

    def __call__(cls, values: Any = ()) -> Any:
        if isinstance(values, FakeTensor) and values.dim() > 1 and isinstance(values.shape[0], torch.SymInt):
            return _Pieces.of(values.flatten(0, 1), 0, values.unbind)
        return values if isinstance(values, _Pieces) else list(values)


class _List(metaclass=_ListType):
    """Stands for `list` in a library's file."""


@contextmanager
def lazy_pieces(reader: ValueReader, files: Iterable[dict[str, Any]]) -> Iterator[None]:
    """For the library's code in `files`. What fails on these stand-ins is traced again without them."""
    read = FakeTensor.tolist

    def tolist(tensor: Any) -> Any:
        is_lengths = tensor.dim() == 1 and tensor.dtype in (torch.int32, torch.int64)
        lazy = is_lengths and symbols_of(reader.sizes.spec(tensor)) and is_library_line(model_line())
        return _Lengths(tensor, read) if lazy else read(tensor)

    with (
        ExitStack() as stack,
        patched("torch._subclasses.fake_tensor:FakeTensor", tolist=tolist),
        _Joining(reader),
    ):
        for file in (file for file in files if "list" not in file):
            file["list"] = _List
            stack.callback(file.pop, "list")
        yield
