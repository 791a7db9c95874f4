"""Finds out by trial whether an operator from outside ATen keeps the entries along a size apart."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, fx

from ruda_compile.ir.graph import symbols_of
from ruda_compile.ir.sizes import Expr, evaluate, symbols_in
from ruda_compile.ir.specs import TensorSpec, tensor_specs
from ruda_compile.support.torch_private import pytree

_WHOLE, _PARTS = 5, (2, 3)
_OTHER_SIZES = 4


def meeting_sizes(node: fx.Node) -> set[str]:
    """The symbols along which the operator, run on two parts, does not give what it gives on the whole."""
    given = fx.map_arg((node.args, node.kwargs), lambda own: own.meta["spec"])
    leaves, outline = pytree.tree_flatten(given, is_leaf=lambda own: isinstance(own, TensorSpec))
    results = tuple(tensor_specs(node.meta["spec"]))
    return {
        name for name in symbols_of(given) if not _splits(node.target, tuple(leaves), outline, results, name)
    }


@lru_cache(maxsize=256)
def _splits(
    op: Any, leaves: tuple[Any, ...], outline: Any, results: tuple[TensorSpec, ...], name: str
) -> bool:
    """False too if it cannot run here on such values."""

    def size(value: Any, count: int) -> Any:
        return evaluate(value, lambda own: count if own == name else _OTHER_SIZES)

    def part(value: Any, spec: Any, start: int, count: int) -> Any:
        for dim, own in enumerate(spec.shape if isinstance(spec, TensorSpec) else ()):
            if name in symbols_in(own):
                value = value.narrow(dim, size(own, start), size(own, count)).contiguous()
        return size(spec, count) if isinstance(spec, Expr) else value

    def run(values: list[Any], start: int, count: int) -> list[Tensor]:
        args, kwargs = pytree.tree_unflatten(
            [part(*own, start, count) for own in zip(values, leaves, strict=True)], outline
        )
        return [own for own in pytree.tree_leaves(op(*args, **kwargs)) if isinstance(own, Tensor)]

    def drawn(spec: TensorSpec, device: str) -> Tensor:
        values = torch.rand([size(own, _WHOLE) for own in spec.shape], device="cpu")
        return (values + 0.5 if spec.dtype.is_floating_point else values.round()).to(device, spec.dtype)

    for device in ("cpu", *["cuda"] * torch.cuda.is_available()):
        try:
            with torch.random.fork_rng(devices=[]), torch.no_grad():
                torch.default_generator.manual_seed(0)
                values = [drawn(own, device) if isinstance(own, TensorSpec) else own for own in leaves]
                whole, found = run(values, 0, _WHOLE), list(map(run, [values] * 2, (0, _PARTS[0]), _PARTS))
        except Exception:
            continue
        return all(
            _agree(own, part(full, spec, start, count))
            for parts, start, count in zip(found, (0, _PARTS[0]), _PARTS, strict=True)
            for own, full, spec in zip(parts, whole, results, strict=True)
        )
    return False


def _agree(actual: Tensor, expected: Tensor) -> bool:
    """A NaN would hide a difference."""
    tolerance = 64 * torch.finfo(actual.dtype).eps if actual.is_floating_point() else 0
    return actual.shape == expected.shape and torch.allclose(
        actual, expected, min(tolerance, 0.02), tolerance / 64
    )
