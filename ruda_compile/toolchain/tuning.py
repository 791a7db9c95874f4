"""Picks a kernel's launch configuration by timing candidates on the device."""

import os
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar

import torch
from torch import Tensor

from ruda_compile.errors import BuildError
from ruda_compile.support.timeouts import slow_work
from ruda_compile.toolchain.cache import cached_file, stored_file
from ruda_compile.toolchain.in_flight import await_collectives

Config = TypeVar("Config")

_REPEATS = 9
_MARGIN = 0.02  # a smaller gain over the default is noise
_SHORTEST_SECONDS = 12e-6  # below this, a launch times the launch and not the kernel


class Tuner(Generic[Config]):
    """Chooses once for each device, whatever the lengths of later calls.

    `identity` holds the kernel's source and its static sizes, and no length. The first candidate is the
    default, which is used without a GPU and with RUDA_TUNE=0. Candidates have a stable `repr`.
    """

    def __init__(self, identity: Sequence[object], candidates: Sequence[Config]) -> None:
        self.identity, self.candidates = identity, candidates
        self._chosen: dict[torch.device, Config] = {}

    def settled(self, device: torch.device) -> Config | None:
        """The choice, if it has been made or there is none to make."""
        return self.candidates[0] if len(self.candidates) == 1 else self._chosen.get(device)

    def choose(
        self, device: torch.device, launch: Callable[[Config], None], overwritten: Sequence[Tensor] = ()
    ) -> Config:
        """The configuration to launch with. Only the first call may run `launch`, and wait for the device.

        `overwritten` are the tensors that `launch` both reads and writes; they get their values back.
        """
        if device not in self._chosen:
            if not self._can_tune(device):
                return self.candidates[0]
            self._chosen[device] = self.candidates[self._recall_or_measure(device, launch, overwritten)]
        return self._chosen[device]

    def _can_tune(self, device: torch.device) -> bool:
        return (
            device.type == "cuda"
            and len(self.candidates) > 1
            and os.environ.get("RUDA_TUNE") != "0"
            and not torch.cuda.is_current_stream_capturing()
        )

    def _recall_or_measure(
        self, device: torch.device, launch: Callable[[Config], None], overwritten: Sequence[Tensor]
    ) -> int:
        key = [torch.cuda.get_device_name(device), repr(self.candidates), *map(str, self.identity)]
        if stored := stored_file(key, ".choice"):
            return int(stored.read_text())
        # A collective beside the candidates would take multiprocessors and bandwidth from them.
        await_collectives()
        with slow_work(), torch.no_grad():
            saved = [tensor.clone() for tensor in overwritten]
            try:
                best = _fastest(self.candidates, launch, device)
            finally:
                for tensor, before in zip(overwritten, saved, strict=True):
                    tensor.copy_(before)
        if best is None:
            return 0  # and nothing is stored, so that a later job with real sizes tunes

        def produce(path: Path) -> None:
            path.write_text(str(best))

        # Ranks time side by side, outside the cache's lock. All take the choice of the first to finish.
        return int(cached_file(key, ".choice", produce).read_text())


def _fastest(
    candidates: Sequence[Config], launch: Callable[[Config], None], device: torch.device
) -> int | None:
    """None if the call is too small to tell the candidates apart."""
    seconds: dict[int, float] = {}
    for position, candidate in enumerate(candidates):
        try:
            launch(candidate)
        except BuildError:  # it needs more registers or shared memory than this GPU has
            if not seconds and position == len(candidates) - 1:
                raise
            continue
        seconds[position] = device_seconds(partial(launch, candidate), device)
        if position == 0 and seconds[0] < _SHORTEST_SECONDS:
            return None
    best = min(seconds, key=seconds.__getitem__)
    return 0 if 0 in seconds and seconds[best] > seconds[0] * (1 - _MARGIN) else best


def device_seconds(call: Callable[[], object], device: torch.device, repeats: int = _REPEATS) -> float:
    """The median time that the device spends on `call`, starting from a cold L2 cache."""
    with torch.cuda.device(device):
        evictor = torch.zeros(torch.cuda.get_device_properties(device).L2_cache_size // 2, device=device)
        spans = []
        for _ in range(repeats):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            # Reading leaves no dirty lines for `call` to write back, and lets the host run ahead of it.
            for _ in range(4):
                evictor.sum()
            start.record()
            call()
            end.record()
            spans.append((start, end))
        end.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in spans) / 1000
