"""Fits a run into the memory that there is, and says what to do when it does not fit."""

import argparse
import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch
from torch import nn

from ruda_compile import Program
from ruda_compile.cli.data.rows import Batch, Rows
from ruda_compile.cli.progress import say, size_text
from ruda_compile.cli.train.options import usable_gpus
from ruda_compile.distributed.control import connect
from ruda_compile.errors import RudaError, UsageError
from ruda_compile.support.machine import free_memory, total_memory

# The rest is for what a plan does not count, such as the kernels' workspace and the allocator's gaps.
_USABLE_SHARE = 0.85
# A trained element has a weight, a gradient and two moments, all in fp32.
_BYTES_A_TRAINED_ELEMENT = 16
_EXHAUSTED = re.compile(r"out of memory|can(no|')t allocate memory|MemoryError|bad_alloc", re.IGNORECASE)


class OutOfMemoryError(RudaError):
    """A run does not fit into the memory of its devices."""


class Memory:
    """This rank's share of its device, as it is before the model takes any."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options, sharers = options, int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        gpus = usable_gpus(options)
        self._gpu = int(os.environ.get("LOCAL_RANK", "0")) % gpus if gpus else None
        free, total = (
            (free_memory(), total_memory()) if self._gpu is None else torch.cuda.mem_get_info(self._gpu)
        )
        self._resident = 0
        sharers = -(-sharers // (gpus or 1))
        self._room, self._total = int(free * _USABLE_SHARE) // sharers, total // sharers

    def check_state(self, model: nn.Module, trains: bool) -> None:
        """Collective. Filling the shards of a model that is too large would get the process killed."""
        trained = _BYTES_A_TRAINED_ELEMENT // (1 if self._gpu is None else 2)  # the host can take the moments
        sizes = (
            each.numel() * (trained if trains and each.requires_grad else each.element_size())
            for each in model.parameters()
        )
        need = sum(sizes) // self._options.ranks
        what = "The weights, gradients and optimizer state need" if trains else "The weights need"
        self._require(need, what, _smaller_state(self._options))

    def fitted_micro_batch(self, program: Program, rows: Rows, most: int) -> int:
        """Collective. The rows that a rank can run at once, however long they are."""

        def peak(size: int) -> int:
            return program.forecast(rows.batch(rows.longest(size))).peak_bytes

        def fit() -> tuple[int, int]:
            size = most
            while size > 1 and peak(size) > self._room:
                size = -(-size // 2)
            too_large = peak(size) > self._total
            return program.forecast(rows.batch(rows.longest(size)), smallest=too_large).peak_bytes, size

        need, sizes = connect().agree("fitting the batch into memory", fit)
        self._require(
            need, f"A step on the longest row, of {rows.length:,} tokens, needs", _ways_out(self._options)
        )
        if min(sizes) < most:
            say(
                f"Each rank runs {min(sizes)} of its {most} rows at a time, to fit into "
                f"{size_text(self._room)}."
            )
        return int(min(sizes))

    def has_room_on_host(self, size: int, program: Program, largest: Batch) -> bool:
        """Collective. Whether each rank can hold so many more bytes there, even during its `largest` step."""

        def check() -> tuple[None, bool]:
            step = program.forecast(largest).peak_bytes if self._gpu is None else 0
            sharers = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
            return None, (size + step) * sharers <= free_memory() * _USABLE_SHARE

        return all(connect().agree("fitting a checkpoint into memory", check)[1])

    def peak(self) -> int:
        """So far, in bytes."""
        if self._gpu is not None:
            return torch.cuda.max_memory_allocated(self._gpu)
        self._resident = max(self._resident, psutil.Process().memory_info().rss)
        return self._resident

    def _require(self, need: int, what: str, way_out: str) -> None:
        replies = connect().agree("fitting the run into memory", lambda: (None, (need, self._total)))[1]
        for own, total in replies:
            if own > total:
                raise OutOfMemoryError(
                    f"Out of memory: {what} {size_text(own)} a rank, and a rank has {size_text(total)}. "
                    f"{way_out}"
                )


@contextmanager
def out_of_memory_explained(options: argparse.Namespace) -> Iterator[None]:
    """Allocators report it in many ways, and another rank's report arrives as text."""
    try:
        yield
    except (OutOfMemoryError, UsageError):  # the latter may quote the data
        raise
    except Exception as error:
        is_full = isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM
        if is_full or _EXHAUSTED.search(str(error)):
            raise OutOfMemoryError(f"Out of memory. {_ways_out(options)}") from error
        if killed := re.match(r"rank \d+ was killed \(SIGKILL\)", str(error)):
            raise OutOfMemoryError(
                f"{killed[0]}, as happens when memory runs out. {_ways_out(options)}"
            ) from error
        raise


def _ways_out(options: argparse.Namespace) -> str:
    fewer = "" if options.micro_batch_size == 1 else "lower --micro-batch-size, "
    ways = f"{fewer}lower --seq-len, set --memory-budget or try --mesh auto"
    return f"For smaller steps, {ways}. {_smaller_state(options)}"


def _smaller_state(options: argparse.Namespace) -> str:
    lora = [] if options.lora or options.adapter else ["--lora 16"]
    ways = [*lora, *([] if options.quantize else ["--quantize nf4"]), "more GPUs or machines"]
    return f"For a smaller model on each rank, use {' or '.join(ways)}."
