"""Makes sure, at each step, that every rank's model has the same settings and reads the same tensors."""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ruda_compile.errors import MeshError
from ruda_compile.runtime.control import Control, on_every_rank
from ruda_compile.runtime.samples import are_close, sample
from ruda_compile.torch_private import has_gradient_hooks, version_of

if TYPE_CHECKING:
    from ruda_compile.runtime.window import Planned

# A write through `.data` counts no version, so a tensor on the host up to this size is read anew.
_SMALL = 1 << 16
_REMEMBERED = 1024
_ROUNDING = 1e-4
_WAY_OUT = "Make the same change on every rank, or pass what is a rank's own in its batch."


def training_states(parameters: Mapping[str, Any]) -> list[int]:
    """For each parameter: 0 if it is frozen, 1 if trained, and 2 if it also has a hook."""
    return [each.requires_grad and 1 + has_gradient_hooks(each) for each in parameters.values()]


def digest_of(value: Any) -> int:
    return zlib.crc32(json.dumps(value, default=float).encode())


def require_equal_states(control: Control, parameters: Mapping[str, Any], digests: Sequence[int]) -> None:
    """Collective. `digests` are those of the ranks' `training_states`."""
    if len(set(digests)) == 1:
        return
    by_rank = control.exchange(training_states(parameters))
    for name, states in zip(parameters, zip(*by_rank, strict=True), strict=True):
        if rank := next((rank for rank, state in enumerate(states) if state != states[0]), 0):
            first, other = (("frozen", "trained", "trained with a hook")[states[at]] for at in (0, rank))
            raise on_every_rank(
                MeshError(
                    f"{name} is {first} on rank 0, but {other} on rank {rank}. Make the same change on every "
                    "rank."
                )
            )


class Settings:
    """`matters(planned, settings)` tells whether that micro-batch's graph differs under other settings."""

    def __init__(self, control: Control, matters: Callable[[Planned, Mapping[str, Any]], bool]) -> None:
        self._control, self._matters = control, matters
        self._samples = WeakTensorKeyDictionary()
        self._harmless: set[tuple[Any, ...]] = set()
        self._tensors: dict[str, list[float]] = {}

    def digests(self, planned: Sequence[Planned], buffers: Mapping[str, Tensor]) -> list[int]:
        """Of the settings, and of the values that change without a new trace. `buffers` are those read."""
        if not planned or self._control.world == 1:
            return []
        tensors = {name: own.outside.inputs[name] for own in planned for name in own.outside.guards.held}
        self._tensors = {name: self._sample(tensor) for name, tensor in (tensors | dict(buffers)).items()}
        settings = sorted({own.outside.guards.digest for own in planned})
        return [digest_of(settings), digest_of([_numbers(planned), self._tensors])]

    def require_equal(self, planned: Sequence[Planned], digests: Sequence[Sequence[int]]) -> None:
        """Collective. Ranks with different batches run different code, so only what both read is compared."""
        settings, values = ({own[part] for own in digests if own} for part in (0, 1))
        if len(values) > 1:
            self._compare_values(planned)
        if (
            len(settings) > 1
            and (key := tuple((own and own[0]) or 0 for own in digests)) not in self._harmless
        ):
            self._compare_settings(planned)
            self._harmless = {*self._harmless, key} if len(self._harmless) < _REMEMBERED else {key}

    def _compare_values(self, planned: Sequence[Planned]) -> None:
        numbers = {label: float(value) for label, value in _numbers(planned).items()}
        by_rank = self._control.exchange([numbers, self._tensors if planned else {}])
        firsts: dict[str, tuple[int, Any]] = {}
        for rank, (numbers, tensors) in enumerate(by_rank):
            for label, value in (*numbers.items(), *tensors.items()):
                holder, first = firsts.setdefault(label, (rank, value))
                if label in numbers and repr(first) != repr(value):
                    fault = f"{label} is {first} on rank {holder}, but {value} on rank {rank}. {_WAY_OUT}"
                elif label in tensors and not are_close(first, value, _ROUNDING):
                    fault = (
                        f"The step reads {label}, which has other values on rank {rank} than on rank "
                        f"{holder}. Give it the same on every rank, for example by calling torch.manual_seed "
                        "before it is made."
                    )
                else:
                    continue
                raise on_every_rank(MeshError(fault))

    def _compare_settings(self, planned: Sequence[Planned]) -> None:
        distinct = {id(own.plan): own for own in planned}.values()
        present = [(own, own.outside.guards.settings()) for own in distinct]
        by_rank = self._control.exchange({label: value for _, own in present for label, value in own.items()})

        def check() -> tuple[None, None]:
            for own, ours in present:
                firsts = {
                    label: (rank, theirs[label])
                    for rank, theirs in reversed(list(enumerate(by_rank)))
                    for label in theirs
                }
                others = {label: firsts[label][1] for label in ours if firsts[label][1] != ours[label]}
                if others and self._matters(own, others):
                    label = next(
                        (label for label in others if self._matters(own, {label: others[label]})), min(others)
                    )
                    raise MeshError(
                        f"{label} is {ours[label]!r} here, but {others[label]!r} on rank {firsts[label][0]}, "
                        f"and the step depends on it. {_WAY_OUT}"
                    )
            return None, None

        self._control.agree("compare settings", check)

    def _sample(self, tensor: Tensor) -> list[float]:
        version, values = self._samples.get(tensor, (None, None))
        if version != version_of(tensor) or (tensor.is_cpu and tensor.numel() <= _SMALL):
            self._samples[tensor] = _, values = version_of(tensor), sample(tensor)
        return values


def _numbers(planned: Sequence[Planned]) -> dict[str, Any]:
    return dict(sorted(pair for own in planned for pair in own.outside.numbers.items()))
