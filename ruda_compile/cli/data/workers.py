"""Runs an encoder on all cores, and gives its blocks in the order of the data."""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from itertools import islice

import torch

from ruda_compile.cli.data.encoders import Block, Encoder, Item
from ruda_compile.cli.data.examples import Chat, Preference
from ruda_compile.cli.data.values import strings_in
from ruda_compile.errors import RudaError
from ruda_compile.support.machine import usable_cores

_GROUP_CHARACTERS = 1 << 18
_CHARACTERS_AN_ITEM = 128  # what an item costs, however short
_CHARACTERS_AN_IMAGE = 1 << 13
# Starting workers takes longer than this many groups do.
_GROUPS_ALONE = 2
_MOST_WORKERS = 16  # one process reads for all of them

_encoder: Encoder


def blocks_of(encoder: Encoder, items: Iterable[Item]) -> Iterator[Block]:
    # The tokenizer's own threads would not survive the forks of workers and ranks.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    groups, workers = _groups(items), min(usable_cores(), _MOST_WORKERS)
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    yield from map(encoder.encode, islice(groups, _GROUPS_ALONE if can_fork and workers > 1 else None))
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start, (encoder,))
    pending: deque[Future[Block]] = deque()
    try:
        for group in groups:
            pending.append(pool.submit(_encode, group))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        yield from (each.result() for each in pending)
    except BrokenExecutor as error:
        raise RudaError(
            "A process that tokenized the data was killed. If memory ran out, lower --seq-len."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def _groups(items: Iterable[Item]) -> Iterator[list[Item]]:
    group, size = [], 0
    for item in items:
        group.append(item)
        size += _characters(item)
        if size >= _GROUP_CHARACTERS:
            yield group
            group, size = [], 0
    if group:
        yield group


def _characters(item: Item) -> int:
    if isinstance(item, Preference):
        return _characters(item.chosen) + _characters(item.rejected)
    values = (
        item.messages if isinstance(item, Chat) else item if isinstance(item, tuple) else vars(item).values()
    )
    images = len(item.images) if isinstance(item, Chat) else 0
    return _CHARACTERS_AN_ITEM + images * _CHARACTERS_AN_IMAGE + sum(map(len, strings_in(list(values))))


def _start(encoder: Encoder) -> None:
    global _encoder
    _encoder = encoder
    torch.set_num_threads(1)  # a processor may use torch, whose threads do not survive a fork
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears it too
    threading.Thread(target=_die_with_parent, daemon=True).start()


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _encode(group: list[Item]) -> Block:
    return _encoder.encode(group)
