"""Plans inference calls, with their KV cache, and rebuilds the model's own output types."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ruda_compile.batches.packed import Packed
from ruda_compile.batches.validation import as_mapping, detached, is_empty
from ruda_compile.capture.tasks import CallTask
from ruda_compile.compiler.packing import Packing
from ruda_compile.compiler.plan import Planned
from ruda_compile.errors import BatchError, UnsupportedError
from ruda_compile.hf import models
from ruda_compile.hf.generation import Call, path_of, remote_model
from ruda_compile.ir.batch import DOCUMENT_STARTS, LOSS_WEIGHTS
from ruda_compile.ir.sizes import Expr, evaluate, symbol, symbols_in
from ruda_compile.ir.specs import spec_of
from ruda_compile.ir.trees import holes, put_together, take_apart

_NO_GRADIENTS: frozenset[str] = frozenset()
_SOURCE_OUTPUTS = ("encoder", "memory")


@dataclass
class PlannedCall:
    """`pieces` are what has to run. A batch with no rows has none, and `model` then tells its result's form.

    For a packed batch that runs apart, `groups` holds each piece's documents.
    """

    model: Planned
    pieces: list[Planned]
    packed: Packed | None = None
    groups: Sequence[Tensor] = field(default=())

    def result(self, outputs: Sequence[list[Tensor]], device: torch.device) -> Any:
        step = self.model.plan.captured
        names = [hole.name for hole in holes(step.results)]
        specs = [spec_of(node) for node in step.forward.outputs[: len(names)]]
        if not self.pieces:
            sizes = {**self.model.sizes, "batch": 0}
            shapes = ([evaluate(size, sizes.__getitem__) for size in spec.shape] for spec in specs)
            values = [
                torch.zeros(shape, dtype=spec.dtype, device=device)
                for shape, spec in zip(shapes, specs, strict=True)
            ]
        elif self.packed is None:
            values = outputs[0]
        else:
            columns = zip(names, specs, zip(*outputs[: len(self.pieces)], strict=True), strict=True)
            values = [self._repacked(self.packed, name, spec.shape, parts) for name, spec, parts in columns]
        return put_together(step.results, dict(zip(names, values, strict=True)))

    def _repacked(self, packed: Packed, name: str, shape: Any, parts: Sequence[Tensor]) -> Any:
        from_source = packed.target is None or any(word in name for word in _SOURCE_OUTPUTS)
        side = packed.source if from_source else packed.target
        assert side is not None
        padded = [side.places(group)[1].shape for group in self.groups]
        if not shape or "batch" not in symbols_in(shape[0]):
            return parts[0] if len(parts) == 1 else None
        if shape[0] != symbol("batch"):
            # One row a token, as router logits are.
            rows = [part.view(*own, *part.shape[1:]) for part, own in zip(parts, padded, strict=True)]
            return packed.repacked(side, self.groups, rows).flatten(0, 1)
        varying = [dim for dim, size in enumerate(shape) if dim and isinstance(size, Expr)]
        if varying not in ([], [1]):
            raise UnsupportedError(f"{name} has no packed form. Leave it out, or give each document a row.")
        by_token = varying or (
            len(shape) > 2 and all(part.shape[:2] == own for part, own in zip(parts, padded, strict=True))
        )
        return packed.repacked(side if by_token else None, self.groups, parts)


class Calls:
    def __init__(self, model: nn.Module, packing: Packing, planned: Callable[..., Planned]) -> None:
        self._model, self._packing, self._planned = model, packing, planned

    def plan(self, module: str, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> PlannedCall:
        planned = self._plan_piece(module, method, {**dict(enumerate(args)), **kwargs})
        return PlannedCall(planned, [planned])

    def plan_batch(self, role: Any, batch: Any, options: Mapping[str, Any]) -> PlannedCall | None:
        """`role` is "infer", "encode", "decode", or a function of the model and the batch's entries."""
        given = {**as_mapping({} if batch is None else batch), **options}
        given.pop(LOSS_WEIGHTS, None)
        if not any(isinstance(value, Tensor) and value.dim() for value in given.values()):
            return None
        module, method = ("", role) if callable(role) else self._entry(role, given)
        packed = self._packing.documents_of(given)
        if packed is None or not len(packed.source.lengths):
            given = given if packed is None else packed.entries
            planned = self._plan_piece(module, method, _with_a_sample(given) if is_empty(given) else given)
            return PlannedCall(planned, [] if is_empty(given) else [planned])
        make = partial(self._plan_piece, module, method)
        if not is_empty(given) and (together := self._packing.together(packed, role, make)):
            return PlannedCall(together, [together])
        groups, batches = zip(*self._packing.apart(packed, inference=True), strict=True)
        pieces = list(map(make, batches))
        return PlannedCall(pieces[0], pieces, packed, groups)

    def generate(self, call: Call, device: torch.device, input_ids: Any, options: Mapping[str, Any]) -> Any:
        if not hasattr(models.unwrapped(self._model), "generate"):
            raise UnsupportedError(
                f"{type(self._model).__name__} has no generate method. Give it one, or use program.infer."
            )
        if input_ids is None:
            return None
        if not isinstance(input_ids, Tensor) or input_ids.dim() != 2:
            raise BatchError("generate takes input_ids as a tensor of [rows, length] token ids.")
        if not len(input_ids):
            return input_ids.clone()
        placed = {
            key: value.to(device) if isinstance(value, Tensor) else value
            for key, value in options.items()
            if value is not None
        }
        if models.is_pretrained_or_wraps_one(self._model) and "generation_config" not in placed:
            placed.setdefault("do_sample", False)
        remote, tokens = remote_model(self._model, call, device), input_ids.to(device)
        # peft's wrapper of an encoder-decoder model takes only keywords.
        by_keyword = hasattr(type(remote), "get_base_model") and models.encoder_of(remote) is not None
        result = (
            remote.generate(input_ids=tokens, **placed) if by_keyword else remote.generate(tokens, **placed)
        )
        return result.to(input_ids.device) if isinstance(result, Tensor) else result

    def _entry(self, role: str, given: dict[str, Any]) -> tuple[str, str]:
        inner, encoder = models.unwrapped(self._model), models.encoder_of(self._model)
        if encoder is not None and given.get("encoder_outputs") is not None:
            given["encoder_outputs"] = models.as_encoder_output(given["encoder_outputs"])
        if role == "infer":
            return "", "forward"
        if hasattr(type(inner), role):
            return path_of(self._model, inner), role
        if encoder is None:
            raise UnsupportedError(
                f"{type(inner).__name__} has no encoder and no {role} method. Use program.infer."
            )
        if role == "encode":
            for key in [key for key in given if key == "labels" or key.startswith("decoder_")]:
                del given[key]
            return path_of(self._model, encoder), "forward"
        if given.get("encoder_outputs") is None:
            raise BatchError("decode needs `encoder_outputs` in the batch: what program.encode returned.")
        given.pop("input_ids", None)
        return "", "forward"

    def _plan_piece(self, module: str, method: str, given: Mapping[Any, Any]) -> Planned:
        hidden = {key: given[key] for key in (DOCUMENT_STARTS,) if key in given}
        arguments = {key: value for key, value in given.items() if key not in hidden}
        outline, tensors = take_apart(arguments, models.CACHE_COUNTERS)
        # The first tensor's rows are the batch's.
        first = sorted(tensors.items(), key=lambda item: not item[0].endswith("input_ids"))
        return self._planned(
            detached({**dict(first), **hidden}), _NO_GRADIENTS, CallTask(module, method, outline)
        )


def _with_a_sample(value: Any) -> Any:
    """Stands in for an empty batch while it is traced."""
    outline, tensors = take_apart(value)
    filled = {
        name: tensor.new_zeros([size or (2 if dim else 1) for dim, size in enumerate(tensor.shape)])
        for name, tensor in tensors.items()
    }
    return put_together(outline, filled)
