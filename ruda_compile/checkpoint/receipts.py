"""How a rank tells rank 0, through the checkpoint's folder, what has become of its shard.

A receipt is made empty, gains a space now and then while the shard is written, and ends with the shard's
entry as JSON. A rank that fails deletes it, which works on a full disk too.
"""

import json
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ruda_compile.checkpoint.manifest import RECEIPT
from ruda_compile.checkpoint.saving import UNSHARED
from ruda_compile.errors import CheckpointError
from ruda_compile.storage.tensor_files import disk_errors

HEARTBEAT_SECONDS = 2.0
_SILENCE_SECONDS = 60.0
_POLL_SECONDS, _POLL_SECONDS_PER_RANK = 0.02, 0.002


class Receipt:
    def __init__(self, folder: Path, shard: str) -> None:
        self._file = folder / (shard + RECEIPT)

    def create(self) -> None:
        with disk_errors("write", self._file):
            self._file.touch(exist_ok=False)

    def heartbeat(self) -> None:
        with suppress(CheckpointError):
            self._append(" ")

    def complete(self, entry: dict[str, Any]) -> None:
        self._append(json.dumps(entry))

    def withdraw(self) -> None:
        with suppress(OSError):
            self._file.unlink()

    def read(self) -> bytes | None:
        """None if it is withdrawn."""
        try:
            return self._file.read_bytes()
        except FileNotFoundError:
            return None
        except OSError:  # a network file system may recover
            return b""

    def _append(self, text: str) -> None:
        # Closed each time, since only then must other machines see it. A swept one is not made again.
        with disk_errors("write", self._file), self._file.open("r+") as file:
            file.seek(0, os.SEEK_END)
            file.write(text)


def collect(
    receipts: Sequence[Receipt], is_awaited: Callable[[], bool], is_abandoned: Callable[[], bool]
) -> list[dict[str, Any]]:
    """Every rank's entry. It raises only when no rank writes any more, so that their files can be swept."""
    entries: dict[int, dict[str, Any]] = {}
    faults: dict[int, str] = {}
    heard: dict[int, tuple[bytes, float]] = {}
    while not is_abandoned():
        for rank in set(range(len(receipts))) - entries.keys() - faults.keys():
            if (text := receipts[rank].read()) is None:
                faults[rank] = f"The receipt of rank {rank} is gone, so look at its output. {UNSHARED}"
            elif text.endswith(b"}"):
                entries[rank] = json.loads(text)
            elif rank not in heard or heard[rank][0] != text:
                heard[rank] = text, time.monotonic()
            elif is_awaited() and time.monotonic() > heard[rank][1] + _SILENCE_SECONDS:
                faults[rank] = f"Nothing was heard of rank {rank} for {_SILENCE_SECONDS:g} s. Was it killed?"
        if len(entries) == len(receipts):
            return [entries[rank] for rank in range(len(receipts))]
        if len(entries) + len(faults) == len(receipts):
            raise CheckpointError(faults[min(faults)])
        time.sleep(_POLL_SECONDS + _POLL_SECONDS_PER_RANK * len(receipts))
    raise CheckpointError("Another rank could not write its file.")
