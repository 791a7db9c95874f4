"""A layer of any class whose weights are packed. Its own code reads them by their usual names."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from ruda_compile.errors import UnsupportedError
from ruda_compile.quantization.bnb import FourBit
from ruda_compile.quantization.formats import AWQ, NF4
from ruda_compile.quantization.stored import awq_parts
from ruda_compile.storage.lazy import Lazy, made_whole, matrices_of, reshaped, stacked, transposed
from ruda_compile.support.torch_private import own_parameters


@dataclass(frozen=True)
class PackedWeight:
    """`shape` and `dtype` are the dense weight's: a matrix, or one for each expert.

    A `transposed` matrix is [inputs, outputs].
    """

    format: NF4 | AWQ
    shape: tuple[int, ...]
    dtype: torch.dtype
    transposed: bool
    # What a compiled step's precision makes of `dtype`.
    computed: torch.dtype | None = None

    @property
    def matrix_shape(self) -> tuple[int, int]:
        rows, columns = self.shape[-2:]
        return (columns, rows) if self.transposed else (rows, columns)

    def weightless_parts(self) -> dict[str, Tensor]:
        return {
            key: torch.empty((*self.shape[:-2], *shape), dtype=dtype, device="meta")
            for key, (shape, dtype) in self.format.parts(*self.matrix_shape).items()
        }

    def decode(self, parts: Mapping[str, Tensor]) -> Tensor:
        matrix = self.format.decode(parts, self.matrix_shape, self.computed or self.dtype)
        return matrix.transpose(-1, -2) if self.transposed else matrix

    def encode(self, dense: Lazy, name: str) -> dict[str, Lazy]:
        assert isinstance(self.format, NF4)
        if isinstance(dense, FourBit) and dense.fits_nf4(self.format.block_size, self.transposed):
            like = self.weightless_parts()
            return {key: reshaped(getattr(dense, key), part.shape) for key, part in like.items()}
        matrices = matrices_of(dense, len(self.shape) - 2)
        encoded = [self.format.encode(transposed(own) if self.transposed else own, name) for own in matrices]
        return {key: self._joined([own[key] for own in encoded]) for key in encoded[0]}

    def decode_lazily(self, parts: Mapping[str, Lazy]) -> Lazy:
        """One matrix at a time is ever whole."""

        def decoded(own: tuple[Lazy, ...]) -> dict[str, Tensor]:
            return {
                "": replace(self, computed=None).decode(
                    {key: part.full() for key, part in zip(parts, own, strict=True)}
                )
            }

        like = {"": torch.empty(self.shape[-2:], dtype=self.dtype, device="meta")}
        by_matrix = zip(*(matrices_of(part, len(self.shape) - 2) for part in parts.values()), strict=True)
        return self._joined([made_whole(like, partial(decoded, own))[""] for own in by_matrix])

    def _joined(self, matrices: list[Lazy]) -> Lazy:
        return stacked(matrices) if len(self.shape) > 2 else matrices[0]


class Packed(nn.Module):
    """Comes before the layer's own class. Weight `w` is held as `w_codes`, `w_scales` and maybe `w_zeros`.

    None is named `qweight`, which peft would hand to a model that asks for its layer's dtype.
    """

    packed_weights: Mapping[str, PackedWeight] = {}
    packed_path = ""

    def __getattr__(self, name: str) -> Any:
        if name not in self.packed_weights:
            return super().__getattr__(name)
        parameters = own_parameters(self)
        return self.packed_weights[name].decode(self._parts_of(name, parameters))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, (type(self).__bases__[1],), vars(self)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """A cast, as in `model.to(dtype)`, changes what the weights decode to, not their parts."""
        parts = [own_parameters(self)[key] for key in self.exact_parameters]

        def uncast(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            is_cast_part = result.dtype != tensor.dtype and any(tensor is part for part in parts)
            return tensor.to(result.device) if is_cast_part else result

        self.packed_weights = {
            name: replace(own, dtype=fn(parts[0].new_empty(0, dtype=own.dtype)).dtype)
            for name, own in self.packed_weights.items()
        }
        return super()._apply(uncast, recurse)

    @property
    def exact_parameters(self) -> list[str]:
        """The packed parts, which no precision changes and nothing trains."""
        return [key for key in own_parameters(self) if self._is_part(key)]

    def decode_as(self, dtype_for: Callable[[torch.dtype], torch.dtype]) -> None:
        weights = self.packed_weights.items()
        self.packed_weights = {name: replace(own, computed=dtype_for(own.dtype)) for name, own in weights}

    def dense(self) -> nn.Module:
        """The layer as it was, with its packed weights on the meta device."""
        twin: nn.Module = object.__new__(type(self).__bases__[1])
        state = {key: value for key, value in vars(self).items() if not key.startswith("packed_")}
        vars(twin).update({key: own.copy() if isinstance(own, dict) else own for key, own in state.items()})
        for key in self.exact_parameters:
            del own_parameters(twin)[key]
        for name, weight in self.packed_weights.items():
            weightless = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
            twin.register_parameter(name, nn.Parameter(weightless, requires_grad=False))
        return twin

    def packed_from(self, stored: Mapping[str, Lazy]) -> dict[str, Lazy]:
        """Its parameters, from a checkpoint's tensors under its path. A KeyError names a missing one."""
        own = dict(stored)
        for name, weight in self.packed_weights.items():
            if f"{name}_codes" in stored:
                continue
            if isinstance(weight.format, AWQ):
                parts = awq_parts(stored, name, weight.shape[:-2], self.packed_path)
            else:
                parts = weight.encode(stored[name], f"{self.packed_path}.{name}".lstrip("."))
            own |= {f"{name}_{key}": part for key, part in parts.items()}
        return own

    def unpacked(self, own: Mapping[str, Lazy]) -> dict[str, Lazy]:
        """The parameters of `dense()`."""
        weights = self.packed_weights.items()
        decoded = {name: weight.decode_lazily(self._parts_of(name, own)) for name, weight in weights}
        return {key: value for key, value in own.items() if not self._is_part(key)} | decoded

    def _is_part(self, key: str) -> bool:
        name, _, part = key.rpartition("_")
        return name in self.packed_weights and part in ("codes", "zeros", "scales")

    def _parts_of(self, name: str, values: Mapping[str, Any]) -> dict[str, Any]:
        weight = self.packed_weights[name]
        return {key: values[f"{name}_{key}"] for key in weight.format.parts(*weight.matrix_shape)}


def refuse_trained_parts(model: nn.Module, trainable: Collection[str]) -> None:
    for path, layer in model.named_modules():
        for key in layer.exact_parameters if isinstance(layer, Packed) else ():
            if (name := f"{path}.{key}".lstrip(".")) in trainable:
                raise UnsupportedError(f"{name} cannot be trained: it is part of a packed weight. Freeze it.")


def pack(layer: Any, path: str, weights: Mapping[str, PackedWeight], parts: Mapping[str, Tensor]) -> None:
    """Put `parts`, named as `Packed` says, in the place of the layer's dense `weights`."""
    for name in weights:
        del own_parameters(layer)[name]
    layer.__class__ = _packed_class(layer.__class__)
    layer.packed_weights, layer.packed_path = dict(weights), path
    for key, part in parts.items():
        layer.register_parameter(key, nn.Parameter(part, requires_grad=False))


@cache
def _packed_class(dense: type) -> type:
    return type(f"Packed{dense.__name__}", (Packed, dense), {})


def _blank(dense: type) -> Any:
    return object.__new__(_packed_class(dense))
