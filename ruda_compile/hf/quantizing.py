"""Chooses the layers of a model to pack: by rule, or as a 4-bit checkpoint has them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ruda_compile.errors import CheckpointError, UnsupportedError
from ruda_compile.hf.adapters import parameters
from ruda_compile.hf.adapters.on_packed import note_adapters, refuse_late_adapters
from ruda_compile.hf.as_loaded import as_loaded
from ruda_compile.hf.bare import Bare, is_instance, is_pretrained, twin_of
from ruda_compile.hf.experts import PROJECTIONS, holds_experts
from ruda_compile.hf.peft_settings import refuse_tied_factors
from ruda_compile.hf.sources import Sources, quantisation_of, stored_tensors
from ruda_compile.quantization.bnb import FourBit
from ruda_compile.quantization.formats import AWQ, NF4
from ruda_compile.quantization.layers import Packed, PackedWeight, pack
from ruda_compile.quantization.stored import awq_parts
from ruda_compile.storage.lazy import Lazy, forget_wholes, in_memory
from ruda_compile.storage.model_folders import ModelFolder
from ruda_compile.support.torch_private import own_parameters

Model = TypeVar("Model", bound=nn.Module)

_HEADS = ("lm_head", "head")
_SCALE_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_AWQ_SETTINGS = {"bits": 4, "zero_point": True, "version": "gemm", "format": "gemm"}


def quantize(
    model: Model, format: str = "nf4", *, block_size: int = 64, layers: Sequence[str] | None = None
) -> Model:
    """Pack and freeze the weights of `model`'s linear and expert layers, in place. Add adapters first.

    By default heads, routers and tied weights stay dense; `layers` instead names the modules to pack, by the
    ends of their paths. On the meta device nothing is computed until `compile` reads the weights.
    """
    if format != "nf4":
        raise UnsupportedError(
            f'A model cannot be quantised to {format!r}. Choose "nf4"; an AWQ checkpoint loads by weights=.'
        )
    if not isinstance(block_size, int) or block_size < 2 or block_size % 2:
        raise UnsupportedError(f"block_size is {block_size!r}. Give a positive even number, such as 64.")
    candidates = _Layers(model)
    chosen = candidates.usual() if layers is None else candidates.named(layers)
    if not chosen:
        raise UnsupportedError("The model has no dense linear or expert layer to quantise.")
    # Nothing changes until every weight is known to be sound.
    plans = []
    for path in chosen:
        layer, weights = candidates.layers[path], {}
        parts: dict[str, Tensor] = {}
        for name, dense in _matrices(layer).items():
            if dense.dtype.itemsize == 1:
                raise UnsupportedError(
                    f"{path}.{name} is already quantised, to {dense.dtype}. Load the model unquantised."
                )
            weights[name] = weight = _described(layer, dense, NF4(block_size))
            made = weight.weightless_parts()
            if not dense.is_meta:
                encoded = weight.encode(in_memory(dense), f"{path}.{name}".lstrip("."))
                made = {key: part.full().to(dense.device) for key, part in encoded.items()}
                forget_wholes()
            parts |= {f"{name}_{key}": part for key, part in made.items()}
        plans.append((layer, path, weights, parts))
    note_adapters(model, chosen)
    for plan in plans:
        pack(*plan)
    _adapt_packed_parameters(model)
    return model


def packed_as_stored(model: nn.Module, weights: Any) -> nn.Module:
    """`model`, or a copy in the form that `weights` has: with its ties, and its 4-bit layers packed."""
    if not isinstance(model, nn.Module):
        return model
    refuse_tied_factors(model)
    refuse_late_adapters(model)
    if (folder := Sources(model, weights).base) is None:
        return model
    bare = Bare(model)
    stored = stored_tensors(bare, folder)
    model = as_loaded(model, bare, stored)
    if any(key.endswith("qzeros") for key in stored):
        return _as_awq_model(model, folder, stored)
    four_bit = {key: each for key, each in stored.items() if isinstance(each, FourBit)}
    return _as_nf4_model(model, four_bit) if four_bit else model


def _as_nf4_model(model: nn.Module, stored: Mapping[str, FourBit]) -> nn.Module:
    """Packs the layers whose stored codes and scales NF4 holds as they are. The others are decoded."""
    model = twin_of(model)
    candidates = _Layers(model)
    for path in candidates.packable():
        layer, described = candidates.layers[path], {}
        for name, dense in (matrices := _matrices(layer)).items():
            found = stored.get(f"{path}.{name}")
            if found and found.fits_nf4(found.block_size, _is_transposed(layer)):
                described[name] = _described(layer, dense, NF4(found.block_size))
        if described.keys() == matrices.keys():
            _pack_weightless(layer, path, described)
    _adapt_packed_parameters(model)
    return model


def _pack_weightless(layer: nn.Module, path: str, weights: Mapping[str, PackedWeight]) -> None:
    parts = {
        f"{name}_{key}": part for name, own in weights.items() for key, part in own.weightless_parts().items()
    }
    pack(layer, path, weights, parts)


def _as_awq_model(model: nn.Module, folder: ModelFolder, stored: Mapping[str, Lazy]) -> nn.Module:
    settings = quantisation_of(folder)
    for key, wanted in _AWQ_SETTINGS.items():
        if settings.get(key) is not None and str(settings[key]).lower() != str(wanted).lower():
            raise CheckpointError(
                f"{folder.name} is AWQ with {key} {settings[key]!r}, but only {wanted!r} can be read."
            )
    if any(isinstance(module, Packed) for module in model.modules()):
        raise CheckpointError(f"{folder.name} is already quantised, as AWQ. Leave the model's layers dense.")
    model = twin_of(model)
    candidates = _Layers(model)
    by_layer: dict[str, dict[str, Lazy]] = {}
    for key, tensor in stored.items():
        if key.endswith(("qweight", "qzeros", "scales")) and key not in candidates.tensors:
            path = candidates.holding(key, folder.name)
            by_layer.setdefault(path, {})[key.removeprefix(f"{path}.")] = tensor
    for path, own in by_layer.items():
        layer = candidates.layers[path]
        described = {name: _as_awq(layer, name, dense, path, own) for name, dense in _matrices(layer).items()}
        _pack_weightless(layer, path, described)
    _adapt_packed_parameters(model)
    return model


def _as_awq(layer: nn.Module, name: str, dense: Tensor, path: str, own: Mapping[str, Lazy]) -> PackedWeight:
    try:
        parts = awq_parts(own, name, tuple(dense.shape[:-2]), path)
    except KeyError as error:
        raise CheckpointError(f"The weights lack {path}.{error.args[0]}. Copy them again.") from error
    scales, (outputs, inputs) = parts["scales"], _described(layer, dense, NF4(2)).matrix_shape
    groups = scales.shape[-2] if len(scales.shape) > 1 else 0
    fits = groups and not (inputs % groups or outputs % 8) and scales.dtype in _SCALE_DTYPES
    weight = _described(layer, dense, AWQ(inputs // groups if fits else inputs, scales.dtype))
    wanted = {key: (tuple(part.shape), part.dtype) for key, part in weight.weightless_parts().items()}
    if not fits or wanted != {key: (part.shape, part.dtype) for key, part in parts.items()}:
        found = ", ".join(f"{key} {part.dtype} {list(part.shape)}" for key, part in parts.items())
        raise CheckpointError(
            f"{path} has {inputs} inputs and {outputs} outputs, but its stored {found} are not those of "
            "4-bit AWQ in the GEMM layout. Build the model from the config of such a checkpoint."
        )
    return weight


class _Layers:
    """The layers that could be packed, by their paths in the model without adapters."""

    def __init__(self, model: nn.Module) -> None:
        bare = Bare(model)
        self.bare, self.tensors = bare.model, bare.tensors
        uses = Counter(map(id, bare.tensors.values()))
        self.layers: dict[str, nn.Module] = {}
        self._tied: set[str] = set()
        self._replaced = [
            path
            for path, wrapper in bare.adapted.items()
            if is_instance(wrapper, "peft.utils.other", "AuxiliaryTrainingWrapper")
        ]
        for path, module in bare.model.named_modules():
            if path not in bare.packed and (matrices := _matrices(module)):
                name = bare.wrapped_names[f"{path}.{next(iter(matrices))}".lstrip(".")]
                self.layers[path] = model.get_submodule(name.rpartition(".")[0])
                if any(uses[id(matrix)] > 1 for matrix in matrices.values()):
                    self._tied.add(path)

    def packable(self) -> list[str]:
        """Neither tied, nor copied by an adapter in order to be trained."""
        return [
            path
            for path in self.layers
            if path not in self._tied
            and not any(f"{path}.".startswith(f"{outer}.") for outer in self._replaced)
        ]

    def usual(self) -> list[str]:
        body = set((self.bare.base_model if is_pretrained(self.bare) else self.bare).modules())
        return [
            path
            for path in self.packable()
            if (_is_linear(layer := self.layers[path]) or _is_transposed(layer) or holds_experts(layer))
            and self.bare.get_submodule(path) in body
            and not (path.rpartition(".")[2] in _HEADS or self._is_router(path))
        ]

    def named(self, endings: Sequence[str]) -> list[str]:
        chosen = []
        for ending in [endings] if isinstance(endings, str) else endings:
            if not (paths := [path for path in self.layers if f".{path}".endswith(f".{ending}")]):
                raise UnsupportedError(f"No dense linear or expert layer is named {ending}. Check `layers`.")
            chosen += paths
        for path in self._tied.intersection(chosen):
            raise UnsupportedError(f"The weight of {path} is tied to another layer's. Leave it dense.")
        return list(dict.fromkeys(chosen))

    def holding(self, key: str, source: str) -> str:
        """The layer that a checkpoint's packed tensor belongs to, itself or as part of one of its experts."""
        parts = key.split(".")
        for path, is_stack in ((".".join(parts[:-1]), False), (".".join(parts[:-3]), True)):
            if (
                path in self.layers
                and path not in self._tied
                and holds_experts(self.layers[path]) == is_stack
            ):
                return path
        raise CheckpointError(
            f"{source} has {key}, but the model has no untied linear layer there. AWQ checkpoints that also "
            "scale activations are not read."
        )

    def _is_router(self, path: str) -> bool:
        siblings = self.bare.get_submodule(path.rpartition(".")[0]).children()
        counts = {len(next(own.parameters())) for own in siblings if holds_experts(own)}
        return getattr(self.layers[path], "out_features", None) in counts


def _matrices(layer: nn.Module) -> dict[str, Tensor]:
    own = own_parameters(layer)
    if holds_experts(layer):
        return {name: own[name] for name in PROJECTIONS if name in own}
    is_matrix = (
        own.get("weight") is not None and own["weight"].dim() == 2 and own["weight"].is_floating_point()
    )
    return {"weight": own["weight"]} if is_matrix and not isinstance(layer, nn.Embedding) else {}


def _is_linear(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) or type(layer).__name__.endswith("Linear")


def _is_transposed(layer: nn.Module) -> bool:
    return is_instance(layer, "transformers.pytorch_utils", "Conv1D") or getattr(
        layer, "is_transposed", False
    )


def _described(layer: nn.Module, dense: Tensor, format: NF4 | AWQ) -> PackedWeight:
    return PackedWeight(format, tuple(dense.shape), dense.dtype, _is_transposed(layer))


def _adapt_packed_parameters(model: nn.Module) -> None:
    """peft's own forward needs the weight to be a parameter."""
    for wrapper in filter(parameters.is_parameter_wrapper, model.modules()):
        if isinstance(parameters.unwrapped(wrapper)[0], Packed):
            vars(wrapper)["forward"] = partial(parameters.adapted_forward, wrapper)
