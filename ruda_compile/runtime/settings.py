"""Checks at each step that all ranks' models have the same settings and read the same tensors."""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ruda_compile.compiler.plan import Planned
from ruda_compile.distributed.control import Control, on_every_rank
from ruda_compile.errors import MeshError
from ruda_compile.ir.batch import outline_of
from ruda_compile.runtime.fingerprints import are_close, sample
from ruda_compile.support.torch_private import has_gradient_hooks, version_of

# A write through `.data` counts no version, so a tensor on the host up to this size is read anew.
_SMALL = 1 << 16
_REMEMBERED = 1024
_ROUNDING = 1e-4


def training_states(parameters: Mapping[str, Any]) -> list[int]:
    """For each parameter: 0 if it is frozen, 1 if trained, and 2 if it also has a hook."""
    return [each.requires_grad and 1 + has_gradient_hooks(each) for each in parameters.values()]


def digest_of(value: Any) -> int:
    return zlib.crc32(json.dumps(value, default=float).encode())


def require_equal_states(control: Control, parameters: Mapping[str, Any], digests: Sequence[int]) -> None:
    """Collective. `digests` are those of the ranks' `training_states`."""
    if len(set(digests)) == 1:
        return
    by_rank = control.all_gather(training_states(parameters))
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
    """`loss_digest` is the compiler's. The `buffers` are read now, so that no step has to wait for a GPU."""

    def __init__(
        self, control: Control, loss_digest: Callable[[Mapping[str, Any]], str], buffers: Iterable[Tensor]
    ) -> None:
        self._control, self._loss_digest = control, loss_digest
        self._samples = WeakTensorKeyDictionary()
        self._harmless: set[tuple[Any, ...]] = set()
        self._tensors: dict[str, list[float]] = {}
        for buffer in buffers if control.world > 1 else ():
            self._sample(buffer)

    def digests(self, planned: Sequence[Planned], buffers: Mapping[str, Tensor]) -> list[int]:
        """Of the fixed settings, the varying numbers, and the tensors. `buffers` are those that are read."""
        self._tensors = {}
        if not planned or self._control.world == 1:
            return []
        tensors = {name: own.outside.inputs[name] for own in planned for name in own.outside.guards.held}
        self._tensors = {name: self._sample(tensor) for name, tensor in (tensors | dict(buffers)).items()}
        numbers = sorted({pair for own in planned for pair in own.outside.numbers.items()})
        return [
            *map(digest_of, (sorted({own.outside.guards.digest for own in planned}), numbers, self._tensors))
        ]

    def require_equal(self, planned: Sequence[Planned], digests: Sequence[Sequence[int]], loss: bool) -> None:
        """Collective. Ranks with different batches run different code, so only what both read is compared."""
        settings, numbers, tensors = (len({own[part] for own in digests if own}) > 1 for part in range(3))
        if tensors:
            self._compare_tensors()
        key = tuple(tuple(own[: 1 + numbers]) for own in digests)
        if loss and (settings or numbers) and key not in self._harmless:
            self._compare_settings(planned)
            self._harmless = {*self._harmless, key} if len(self._harmless) < _REMEMBERED else {key}

    def _compare_tensors(self) -> None:
        for name, (holder, first), (rank, other) in _pairs(self._control.all_gather(self._tensors)):
            if not are_close(first, other, _ROUNDING):
                raise on_every_rank(
                    MeshError(
                        f"The step reads {name}, which has other values on rank {rank} than on rank "
                        f"{holder}. Give it the same on every rank, for example by calling torch.manual_seed "
                        "before it is made."
                    )
                )

    def _compare_settings(self, planned: Sequence[Planned]) -> None:
        """Where they differ, as a rank's own number does, all ranks trace the same batches."""

        def announce() -> tuple[None, Any]:
            distinct = {id(own.plan): own for own in planned}.values()
            settings = {
                label: text for own in distinct for label, text in own.outside.guards.settings().items()
            }
            return None, [settings, [outline_of(own.batch) for own in distinct]]

        settings, outlines = zip(*self._control.agree("compare settings", announce)[1], strict=True)
        differences = [
            f"{label} is {first[:80]} on rank {holder}, but {other[:80]} on rank {rank}"
            for label, (holder, first), (rank, other) in _pairs(settings)
            if first != other
        ]
        # Sizes seldom choose the code, and a trace for each rank's would not scale.
        kinds = {tuple(outline): outline for own in outlines for outline in own} if differences else {}
        _, graphs = self._control.agree(
            "compare graphs", lambda: (None, [*map(self._loss_digest, kinds.values())])
        )
        if any(own != graphs[0] for own in graphs):
            raise on_every_rank(
                MeshError(
                    f"The ranks' models compute different losses: {'; '.join(differences[:3])}. Make the "
                    "same change on every rank, or pass what is a rank's own in its batch."
                )
            )

    def _sample(self, tensor: Tensor) -> list[float]:
        version, values = self._samples.get(tensor, (None, None))
        if version != version_of(tensor) or (tensor.is_cpu and tensor.numel() <= _SMALL):
            self._samples[tensor] = _, values = version_of(tensor), sample(tensor)
        return values


def _pairs(by_rank: Sequence[Mapping[str, Any]]) -> Iterator[tuple[str, tuple[int, Any], tuple[int, Any]]]:
    """Each entry's label, the first rank that has that label with its value, and the entry's own."""
    firsts: dict[str, tuple[int, Any]] = {}
    for rank, entries in enumerate(by_rank):
        for label, value in entries.items():
            yield label, firsts.setdefault(label, (rank, value)), (rank, value)
