"""The shape, dtype and sharding that each node of a graph carries."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from ruda_compile.ir.sharding import Placement, in_words
from ruda_compile.ir.sizes import Size, product


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[Size, ...]
    dtype: torch.dtype
    # The mesh axes over which the value is not replicated, from the `propagate` pass on.
    sharding: tuple[tuple[str, Placement], ...] = field(default=(), compare=False)

    @property
    def numel(self) -> Size:
        return product(self.shape)

    @property
    def nbytes(self) -> Size:
        return self.numel * self.dtype.itemsize

    def on(self, axis: str) -> Placement:
        return next((placement for name, placement in self.sharding if name == axis), None)

    def placed(self, axis: str, placement: Placement) -> "TensorSpec":
        placements = sorted((dict(self.sharding) | {axis: placement}).items())
        return replace(self, sharding=tuple(pair for pair in placements if pair[1] is not None))

    def __repr__(self) -> str:
        axes = ", ".join(f"{axis}: {in_words(placement)}" for axis, placement in self.sharding)
        shape = ", ".join(map(str, self.shape))
        return f"{str(self.dtype).removeprefix('torch.')}[{shape}]{axes and f'{{{axes}}}'}"


def spec_of(node: Any) -> TensorSpec:
    spec: TensorSpec = node.meta["spec"]
    return spec


def placement_of(value: Any, axis: str) -> Placement:
    return spec_of(value).on(axis) if is_tensor(value) else None


def place(node: fx.Node, axis: str, placements: Sequence[Placement]) -> None:
    """Set how each of the node's results lies on `axis`."""
    spec = node.meta["spec"]
    specs = tuple(
        own.placed(axis, placement) if isinstance(own, TensorSpec) and own.on(axis) != placement else own
        for own, placement in zip(spec if isinstance(spec, tuple) else (spec,), placements, strict=True)
    )
    node.meta["spec"] = specs if isinstance(spec, tuple) else specs[0]
    for item in node.users if isinstance(spec, tuple) else ():
        item.meta["spec"] = specs[arguments(item)[1]]


def is_tensor(value: object) -> bool:
    return isinstance(value, fx.Node) and isinstance(value.meta.get("spec"), TensorSpec)


def arguments(node: fx.Node) -> tuple[Any, ...]:
    """`node.args`, without FX's wide union type."""
    return node.args


def tensor_specs(spec: Any) -> list[TensorSpec]:
    parts = spec if isinstance(spec, tuple) else (spec,)
    return [part for part in parts if isinstance(part, TensorSpec)]
