"""Writes a checkpoint from a copy in host memory, while training goes on.

The threads meet through files, and never through a process group. So they cannot come between the training's
collectives, and they finish after a fault or `destroy_process_group` too.
"""

from __future__ import annotations

import atexit
import logging
import os
import sys
import threading
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ruda_compile.checkpoint.manifest import sweep
from ruda_compile.checkpoint.receipts import HEARTBEAT_SECONDS, Receipt, collect
from ruda_compile.checkpoint.saving import Save, commit_shards, require_folder, write_shard
from ruda_compile.distributed.control import Control, on_every_rank
from ruda_compile.errors import CheckpointError, RudaError
from ruda_compile.runtime.shards import Shards
from ruda_compile.support.allocator import lasting_zeros

# One for the process, since the program that loads may be another than the one that saved.
_pending: PendingSave | None = None
# Each program keeps the memory of its copy, since new pages take several times as long to fill.
_staging: WeakKeyDictionary[Shards, tuple[Any, list[Tensor]]] = WeakKeyDictionary()


class PendingSave:
    """A checkpoint that is being written."""

    def __init__(self, control: Control, save: Save) -> None:
        self._control, self._save, self._process = control, save, os.getpid()
        self._receipts = [Receipt(save.folder, file) for file in save.files]
        self._entry: dict[str, Any] | None = None
        self._write_failure: str | None = None
        self._commit_failure: str | None = None
        self._verdict: str | None = None  # the failure that all ranks have raised
        self._is_awaited = self._is_abandoned = False
        self._written, self._reported = threading.Event(), threading.Event()
        # No daemons, so that the interpreter waits for them. It may start no thread once it is exiting.
        self._writer = threading.Thread(target=self._write, name="ruda-compile save", daemon=False)
        self._reporter = threading.Thread(target=self._report, name="ruda-compile commit", daemon=False)

    def wait(self) -> None:
        """Collective. Returns when the checkpoint is whole, or raises any rank's error on all ranks."""
        if self is _pending:
            finish_pending_save(self._control)
        elif self._verdict is not None:
            raise on_every_rank(CheckpointError(self._verdict))

    def _write(self) -> None:
        try:
            self._entry = write_shard(self._save, self._control.rank)
        except Exception as error:
            self._write_failure = self._logged(error)
        finally:
            self._save.tensors.clear()
            self._written.set()

    def _report(self) -> None:
        own = self._receipts[self._control.rank]
        while not self._written.wait(HEARTBEAT_SECONDS):
            own.heartbeat()
        try:
            if self._entry is not None:
                own.complete(self._entry)
        except Exception as error:
            self._write_failure = self._logged(error)
        if self._write_failure is not None:
            # The shard is left for rank 0 to sweep, which alone knows that it has not committed it.
            own.withdraw()
        self._reported.set()
        if self._save.manifest is None:
            return
        try:
            written = collect(
                self._receipts,
                lambda: self._is_awaited or not threading.main_thread().is_alive(),
                lambda: self._is_abandoned,
            )
            commit_shards(self._save.folder, self._save.manifest, written)
        except Exception as error:
            sweep(self._save.folder)
            self._commit_failure = self._write_failure or self._logged(error)

    def _logged(self, error: Exception) -> str:
        """Nothing may wait for this save for a long time."""
        cause = str(error) if isinstance(error, RudaError) else f"{type(error).__name__}: {error}"
        where = f"rank {self._control.rank}: " if self._control.world > 1 else ""
        failure = f"{where}The save to {self._save.folder} failed in the background. {cause}"
        logging.getLogger(__name__).error(failure)
        return failure


def save_in_background(shards: Shards, save: Save) -> PendingSave:
    """Collective. No other save may be pending."""
    global _pending
    control, folder = shards.ranks.control, save.folder.absolute()
    receipt = Receipt(folder, save.files[control.rank])

    def copy() -> tuple[dict[str, Tensor], None]:
        require_folder(folder)
        receipt.create()
        copies = _on_host(shards, save.tensors)
        control.settle(shards.ranks.device)  # a collective that failed may have spoilt them
        return copies, None

    try:
        copies, _ = control.agree("save", copy)
    except BaseException:
        receipt.withdraw()
        raise
    pending = PendingSave(control, save._replace(folder=folder, tensors=copies))
    with control.guarding():
        pending._writer.start()
        pending._reporter.start()
        _pending = pending
    return pending


def has_pending_save() -> bool:
    return _pending is not None


def finish_pending_save(control: Control) -> None:
    """Collective. After a fault, `control` is a later program's, and some ranks may have nothing pending."""
    global _pending
    own = _pending

    def await_shard() -> tuple[None, str | None]:
        if own is None:
            return None, None
        own._reported.wait()
        return None, own._write_failure

    def await_commit() -> tuple[None, str | None]:
        if own is None:
            return None, None
        own._is_awaited, own._is_abandoned = True, any(unwritten)
        own._reporter.join()
        return None, own._commit_failure

    _, unwritten = control.agree("the wait for a save", await_shard)
    _, uncommitted = control.agree("the wait for a save", await_commit)
    _pending = None
    if failure := next(filter(None, unwritten + uncommitted), None):
        if own is not None:
            own._verdict = failure
        raise on_every_rank(CheckpointError(failure))


def _on_host(shards: Shards, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Not pinned, since torch would round such memory up to powers of two and never give it back."""
    sizes, dtypes = [each.numel() for each in tensors.values()], [each.dtype for each in tensors.values()]
    if _staging.get(shards, (None,))[0] != (sizes, dtypes):
        _staging.pop(shards, None)  # or both would be in memory at once
        _staging[shards] = (sizes, dtypes), lasting_zeros(sizes, dtypes, torch.device("cpu"))
    return {
        key: place.view(each.shape).copy_(each.detach())
        for (key, each), place in zip(tensors.items(), _staging[shards][1], strict=True)
    }


@atexit.register
def _fail_at_exit() -> None:
    """The threads have ended by now. An exception here would leave the exit status at 0."""
    own = _pending
    if own is not None and own._process == os.getpid() and (own._write_failure or own._commit_failure):
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        os._exit(1)
