"""The uses of `as_strided` that do not depend on how memory is laid out: chunks that overlap."""

from typing import Any

from torch import Tensor


def overlapping_chunks(x: Tensor, sizes: Any, strides: Any, offset: Any = None) -> Any:
    """As Longformer makes them, from one dimension, or from two that count chunks and their entries."""
    pairs = zip(sizes, strides, x.shape, x.stride(), strict=False)
    dim = next((dim for dim, own in enumerate(pairs) if own[0] != own[2] or own[1] != own[3]), None)
    if offset is not None or dim is None or dim + 1 >= len(sizes):
        return NotImplemented
    if len(sizes) == x.dim() and x.stride(dim) == x.shape[dim + 1] * x.stride(dim + 1):
        unit, rest = x.stride(dim + 1), dim + 2
    elif len(sizes) == x.dim() + 1:
        unit, rest = x.stride(dim), dim + 1
    else:
        return NotImplemented
    wanted = (*sizes[dim + 2 :], *strides[dim + 1 :])
    if (
        wanted != (*x.shape[rest:], unit, *x.stride()[rest:])
        or 0 in (unit, strides[dim])
        or strides[dim] % unit
    ):
        return NotImplemented
    chunks = x.flatten(dim, rest - 1).unfold(dim, sizes[dim + 1], int(strides[dim] // unit))
    return chunks.movedim(-1, dim + 1).narrow(dim, 0, sizes[dim])
