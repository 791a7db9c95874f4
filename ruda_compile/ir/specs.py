"""The shape and dtype that each node of a graph carries."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ruda_compile.ir.sizes import Size, product


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[Size, ...]
    dtype: torch.dtype

    @property
    def numel(self) -> Size:
        return product(self.shape)

    @property
    def nbytes(self) -> Size:
        return self.numel * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}[{', '.join(map(str, self.shape))}]"


def spec_of(node: Any) -> TensorSpec:
    spec: TensorSpec = node.meta["spec"]
    return spec


def is_tensor(value: object) -> bool:
    return isinstance(value, fx.Node) and isinstance(value.meta.get("spec"), TensorSpec)


def arguments(node: fx.Node) -> tuple[Any, ...]:
    """`node.args`, without FX's wide union type."""
    return node.args


def tensor_specs(spec: Any) -> list[TensorSpec]:
    parts = spec if isinstance(spec, tuple) else (spec,)
    return [part for part in parts if isinstance(part, TensorSpec)]
