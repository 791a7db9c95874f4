"""Counts what a running step really sends and holds, to set beside the report's predictions."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ruda_compile.analysis.collectives import Transfer
from ruda_compile.analysis.scenario import Routed
from ruda_compile.compiler.report import Collective, tally
from ruda_compile.program.program import Program
from ruda_compile.runtime.all_to_all import AllToAllContext
from ruda_compile.runtime.messages import Messages
from ruda_compile.support import allocator
from ruda_compile.support.patches import replaced
from ruda_compile.support.torch_private import TorchDispatchMode, pytree

_KINDS = ("all_gather", "reduce_scatter", "all_to_all", "all_reduce", "start_all_reduce")


@dataclass
class Counted:
    transfers: list[Transfer] = field(default_factory=list)
    routing: list[Routed] = field(default_factory=list)

    @property
    def collectives(self) -> list[Collective]:
        return tally(self.transfers)


@contextmanager
def counted_communication(program: Program) -> Iterator[Counted]:
    """Lists the tensors that this rank hands to each collective, and how its first micro-batch routed."""
    counted, depth, first = Counted(), 0, list[object]()
    all_to_all_counts, send = AllToAllContext.all_to_all_counts, Messages.send

    def transfer(kind: str, group: str, start: Callable[..., Any], tensors: Any, *splits: Any) -> Any:
        nonlocal depth
        if not depth and (torch.is_tensor(tensors) or tensors):  # one collective may be built from another
            size = sum(tensor.nbytes for tensor in pytree.tree_leaves(tensors))
            counted.transfers.append(Transfer(kind.removeprefix("start_"), group, size))
        depth += 1
        try:
            return start(tensors, *splits)
        finally:
            depth -= 1

    def route(*args: Any) -> Any:
        result = all_to_all_counts(*args)
        first[:] = first or args[:1]
        if args[0] is first[0]:
            counted.routing.append(Routed(*result[1:]))
        return result

    def sending(messages: Messages, source: int, destination: int, values: list[Tensor]) -> None:
        counted.transfers.append(Transfer("send", "pipeline", sum(value.nbytes for value in values)))
        send(messages, source, destination, values)

    with ExitStack() as patches:
        patches.enter_context(replaced(Messages, "send", sending))
        patches.enter_context(replaced(AllToAllContext, "all_to_all_counts", route))
        for name, group in program._shards.ranks.groups.items():
            for kind in _KINDS if group.size > 1 else ():
                patches.enter_context(
                    replaced(group, kind, partial(transfer, kind, name, getattr(group, kind)))
                )
        yield counted


class TensorMemory(TorchDispatchMode):
    """The most bytes that were ever held by `existing` and the tensors made inside the `with`."""

    def __init__(self, existing: Iterable[Tensor] = ()) -> None:
        super().__init__()
        self.held = self.peak = 0
        self._seen: set[int] = set()
        # The pool's buffers come from no torch operator, and would not be seen.
        self._unpooled = replaced(allocator, "_SMALLEST_POOLED_BYTES", float("inf"))
        for tensor in existing:
            self._add(tensor)

    def __enter__(self) -> "TensorMemory":
        self._unpooled.__enter__()
        super().__enter__()
        return self

    def __exit__(self, *failure: Any) -> None:
        super().__exit__(*failure)
        self._unpooled.__exit__(*failure)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        for value in pytree.tree_leaves(result):
            if isinstance(value, Tensor):
                self._add(value)
        return result

    def _add(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if (size := storage.nbytes()) and (address := storage.data_ptr()) not in self._seen:
            self._seen.add(address)
            self.held += size
            self.peak = max(self.peak, self.held)
            weakref.finalize(storage, self._drop, address, size)

    def _drop(self, address: int, size: int) -> None:
        self._seen.discard(address)
        self.held -= size
