"""Tensors that are read a range at a time, and ways to rearrange them without reading anything."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

_CHUNK_ELEMENTS = 1 << 18


@dataclass(frozen=True, eq=False)
class Lazy:
    """`read(start, stop)` gives those elements, in row-major order, as a flat, read-only host tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[int, int], Tensor]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def ranges(self, start: int = 0, stop: int | None = None) -> Iterator[tuple[int, int]]:
        stop = self.numel if stop is None else stop
        return ((at, min(at + _CHUNK_ELEMENTS, stop)) for at in range(start, stop, _CHUNK_ELEMENTS))

    def chunks(self, start: int = 0, stop: int | None = None) -> Iterator[Tensor]:
        return (self.read(*bounds) for bounds in self.ranges(start, stop))

    def copy_to(self, place: Tensor, start: int = 0) -> None:
        """Fill the flat tensor `place` with the elements from `start` on."""
        at = 0
        for chunk in self.chunks(start, start + len(place)):
            place[at : at + len(chunk)].copy_(chunk)
            at += len(chunk)

    def full(self) -> Tensor:
        result = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self.copy_to(result.view(-1))
        return result

    def meta(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")


Maker = Callable[[], Mapping[str, Tensor]]

_latest: dict[Maker, Mapping[str, Tensor]] = {}


def made_whole(shapes: Mapping[str, Tensor], make: Maker) -> dict[str, Lazy]:
    """Tensors like `shapes` that can only be made whole. Only the latest results of all are kept."""

    def read(name: str, start: int, stop: int) -> Tensor:
        if make not in _latest:
            forget_wholes()
            made = make()
            forget_wholes()  # what `make` itself read
            _latest[make] = made
        # A copy, since a view would keep the whole alive while the next one is made.
        return in_memory(_latest[make][name]).read(start, stop).to(shapes[name].dtype, copy=True)

    return {name: Lazy(tuple(like.shape), like.dtype, partial(read, name)) for name, like in shapes.items()}


def forget_wholes() -> None:
    _latest.clear()


def in_memory(tensor: Tensor) -> Lazy:
    rows = torch.atleast_1d(tensor.detach())
    width = max(math.prod(rows.shape[1:]), 1)

    def read(start: int, stop: int) -> Tensor:
        first = start // width
        covering = rows[first : -(-stop // width)].reshape(-1)
        return covering[start - first * width : stop - first * width].cpu().contiguous()

    return Lazy(tuple(tensor.shape), tensor.dtype, read)


def identical(first: Lazy, second: Lazy) -> bool:
    """Whether `second` has the values of `first`, once it has its dtype."""
    pairs = zip(first.chunks(), second.chunks(), strict=True)
    return first is second or (
        first.shape == second.shape and all(torch.equal(own, other.to(own.dtype)) for own, other in pairs)
    )


def reshaped(source: Lazy, shape: Sequence[int]) -> Lazy:
    return Lazy(tuple(shape), source.dtype, source.read)


def converted(source: Lazy, dtype: torch.dtype) -> Lazy:
    return Lazy(source.shape, dtype, lambda start, stop: source.read(start, stop).to(dtype))


def stacked(parts: Sequence[Lazy], dim: int = 0) -> Lazy:
    dim %= len(parts[0].shape) + 1
    return concatenated([reshaped(part, (*part.shape[:dim], 1, *part.shape[dim:])) for part in parts], dim)


def concatenated(parts: Sequence[Lazy], dim: int = 0) -> Lazy:
    """Raises ValueError unless the other dimensions agree."""
    like = parts[0].shape
    dim %= len(like)
    if any((part.shape[:dim], part.shape[dim + 1 :]) != (like[:dim], like[dim + 1 :]) for part in parts):
        raise ValueError(f"its parts have shapes {sorted({part.shape for part in parts})}")
    dtype = parts[0].dtype
    for part in parts:
        dtype = part.dtype if part.dtype == dtype else torch.promote_types(dtype, part.dtype)
    widths = [math.prod(part.shape[dim:]) for part in parts]

    def read_block(rows: range, columns: range) -> Tensor:
        blocks, offset = [], 0
        for part, width in zip(parts, widths, strict=True):
            low, high = max(columns.start - offset, 0), min(columns.stop - offset, width)
            if low < high:
                flat = part.read(rows.start * width + low, (rows.stop - 1) * width + high)
                blocks.append(flat.view(len(rows), -1).to(dtype))
            offset += width
        return blocks[0] if len(blocks) == 1 else torch.cat(blocks, 1)

    shape = (*like[:dim], sum(part.shape[dim] for part in parts), *like[dim + 1 :])
    return by_blocks(shape, dtype, dim, read_block)


def narrowed(source: Lazy, dim: int, start: int, length: int) -> Lazy:
    dim %= len(source.shape)
    width, offset = math.prod(source.shape[dim:]), start * math.prod(source.shape[dim + 1 :])

    def read_block(rows: range, columns: range) -> Tensor:
        flat = source.read(
            rows.start * width + offset + columns.start, (rows.stop - 1) * width + offset + columns.stop
        )
        return flat.as_strided((len(rows), len(columns)), (width, 1))

    return by_blocks((*source.shape[:dim], length, *source.shape[dim + 1 :]), source.dtype, dim, read_block)


def matrices_of(tensor: Lazy, stack_dimensions: int) -> list[Lazy]:
    """Each expert's part of a stack, or the tensor itself."""
    count, shape = math.prod(tensor.shape[:stack_dimensions]), tensor.shape[stack_dimensions:]
    flat = reshaped(tensor, (count, math.prod(shape)))
    return [reshaped(narrowed(flat, 0, at, 1), shape) for at in range(count)]


def transposed(source: Lazy) -> Lazy:
    """Swaps the last two dimensions. One matrix at a time is whole."""

    def flipped(matrix: Lazy) -> Lazy:
        return made_whole({"": matrix.meta().T}, lambda: {"": matrix.full().T})[""]

    *stack, rows, columns = source.shape
    return reshaped(stacked(list(map(flipped, matrices_of(source, len(stack))))), (*stack, columns, rows))


def by_blocks(
    shape: tuple[int, ...], dtype: torch.dtype, dim: int, read_block: Callable[[range, range], Tensor]
) -> Lazy:
    """In a matrix whose columns start at `dim`, a range is part of a row, whole rows, and part of one."""
    width = math.prod(shape[dim:])

    def read(start: int, stop: int) -> Tensor:
        blocks = []
        while start < stop:
            row, column = divmod(start, width)
            count = 1 if column else max((stop - start) // width, 1)
            block = read_block(range(row, row + count), range(column, min(width, column + stop - start)))
            blocks.append(block.reshape(-1).contiguous())
            start += block.numel()
        if len(blocks) == 1:
            return blocks[0]
        return torch.cat(blocks) if blocks else torch.empty(0, dtype=dtype, device="cpu")

    return Lazy(shape, dtype, read)
