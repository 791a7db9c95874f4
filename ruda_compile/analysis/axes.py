"""Which dimensions of its first operand an ATen operator works across."""

import re
from collections.abc import Iterator
from typing import Any

from torch import fx

from ruda_compile.ir.specs import arguments, is_tensor, spec_of
from ruda_compile.support.torch_private import OpOverload, schema_of

_SPATIAL = re.compile(r"(pool|upsample|_pad)\D*([123])d")
_MATRICES = re.compile(r"tri[lu]|im2col|col2im|_?linalg_.*|cholesky.*|triangular_solve|grid_sampler_2d")
_ALL_BUT_THE_FIRST = ("convolution", "native_group_norm", "channel_shuffle")


def named_arguments(node: fx.Node) -> Iterator[tuple[Any, Any]]:
    """Each argument of an ATen operator's schema, with the value that it has in this call."""
    for position, formal in enumerate(schema_of(node.target).arguments):  # type: ignore[arg-type]
        default = node.kwargs.get(formal.name, formal.default_value)
        yield formal, node.args[position] if position < len(node.args) else default


def worked_dims(node: fx.Node) -> list[int] | None:
    """The dimensions along which entries of the first operand meet or move, or None if that is not known."""
    args = arguments(node)
    first = args and args[0]
    if isinstance(first, list | tuple) and first and all(map(is_tensor, first)):
        # `cat` lets an empty vector stand for an empty tensor of any rank.
        first = max(first, key=lambda part: len(spec_of(part).shape))
    if not isinstance(node.target, OpOverload) or not is_tensor(first):
        return None
    name, dims = node.target.overloadpacket.__name__, list(range(len(spec_of(first).shape)))
    for formal, given in named_arguments(node):
        if formal.name == "dim" and name == "renorm":
            return [dim for dim in dims if dim != dims[given]]
        if formal.name in ("dim", "dims"):
            return dims and [dims[dim] for dim in ([given] if isinstance(given, int) else given or dims)]
        if formal.name == "dim1":
            return [dims[value] for own, value in named_arguments(node) if own.name in ("dim1", "dim2")]
        if formal.name == "normalized_shape":
            return dims[len(dims) - len(given) :]
    if name == "constant_pad_nd":
        return sorted({dims[-1 - at // 2] for at, amount in enumerate(args[1]) if amount != 0})
    if name == "searchsorted":
        return dims[-1:]
    if spatial := _SPATIAL.search(name):
        return dims[-int(spatial[2]) :]
    return dims[-2:] if _MATRICES.fullmatch(name) else dims[1:] if name in _ALL_BUT_THE_FIRST else None
