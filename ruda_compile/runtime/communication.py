"""Runs a step's all-gathers and reduce-scatters, as few as the memory budget allows."""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ruda_compile.analysis.costs import rows_move_less
from ruda_compile.ir.layout import Bucket
from ruda_compile.runtime.copies import CopiedGradients
from ruda_compile.runtime.shards import Shards, local_gradient
from ruda_compile.runtime.skipped_modules import SkippedModules
from ruda_compile.support.allocator import empty


class Residency(NamedTuple):
    """The buckets that are gathered, and those that are reduced, once a step. All ranks agree on it."""

    gathered_once: frozenset[str] = frozenset()
    reduced_once: frozenset[str] = frozenset()


Gathered = dict[str, Callable[[], tuple[Tensor, ...]]]


class Communication:
    """`closing` says that the step's last backward has begun. All stages together give the `gradients`.

    What it gathers once goes into `kept`, if that is given, and so outlasts it.
    """

    def __init__(
        self,
        shards: Shards,
        residency: Residency,
        gradients: Collection[str],
        skippable: Iterable[tuple[str, ...]],
        kept: Gathered | None,
    ) -> None:
        self._gradients = gradients
        self.shards, self.residency, self.closing = shards, residency, False
        self._gathered: Gathered = {} if kept is None else kept
        for name in self._gathered.keys() - residency.gathered_once:
            del self._gathered[name]
        self._held: dict[str, dict[str, Tensor | None]] = {}
        self._given_away: list[range] = []
        self.skipped = SkippedModules(shards, skippable)
        self._copied = CopiedGradients(shards)
        self._latest: tuple[Bucket, Callable[[], None]] | None = None

    def gather(self, bucket: Bucket) -> Callable[[], tuple[Tensor, ...]]:
        if bucket.name not in self.residency.gathered_once:
            return self.shards.gather(bucket)
        if bucket.name not in self._gathered:
            self._gathered[bucket.name] = cache(self.shards.gather(bucket))
        return self._gathered[bucket.name]

    def reduce(self, bucket: Bucket, gradients: Mapping[str, Tensor | None]) -> Callable[[], None]:
        """None stands for a gradient that only other ranks have."""
        if bucket.name in self.residency.reduced_once:
            self._hold(self._held.setdefault(bucket.name, {}), gradients)
            return self._started(bucket, lambda: None)
        if self.shards.ranks.groups[bucket.group].size == 1:
            gradients = {
                name: self._unshared(value) if self._total(name) is None else value
                for name, value in gradients.items()
            }
        return self._started(bucket, self._reduce(bucket, gradients))

    def reduce_rows(self, name: str, rows: Tensor, ids: Tensor, skipped_id: int) -> Callable[[], None]:
        """Add each rank's `rows` to its part of the table `name` at `ids`, by whichever way moves less."""
        shards, kernels, rank = self.shards, self.shards.kernels, self.shards.ranks.rank
        bucket, (height, width) = (
            shards.layout.bucket_of[name],
            shards.layout.parameters[name].owned_shape(rank),
        )
        group = shards.ranks.groups[bucket.group]
        announced = [[len(ids), skipped_id]]
        if group.size > 1:
            announced = shards.ranks.control.among(group.members, announced[0], "the rows of an embedding")
        longest = max(count for count, _ in announced)
        if not rows_move_less(height, longest, group.size):
            return self.reduce(
                bucket, {name: kernels.embedding_gradient(rows, ids, height, skipped_id, None)}
            )
        all_rows, all_ids = (
            empty((group.size, longest, *part.shape[1:]), part.dtype, part.device) for part in (rows, ids)
        )
        all_rows[group.index, : len(ids)], all_ids[group.index, : len(ids)] = rows, ids
        gathered = group.all_gather([all_rows.view(-1), all_ids.view(-1)])

        def finish() -> None:
            gathered()
            own, earlier = height // group.size, self._total(name)
            table = None if earlier is None else earlier.view(own, width)
            first = own * group.index
            for (count, skipped), their_rows, their_ids in zip(announced, all_rows, all_ids, strict=True):
                table = kernels.embedding_gradient(
                    their_rows[:count], their_ids[:count] - first, own, skipped - first, table, out=table
                )
            if earlier is None and table is not None:
                self._add(name, table.view(-1))

        return self._started(bucket, finish)

    def add_remote_gradients(self) -> None:
        """A parameter of another stage has a gradient here too, of which this rank holds nothing."""
        shards = self.shards
        for name in self._gradients:
            if (
                shards.layout.parameters[name].stage != shards.ranks.stage
                and shards.parameters[name].grad is None
            ):
                shards.add_gradient(name, torch.empty_like(shards.local(name)))

    def finish(self) -> None:
        """Reduce what was held back, one bucket ahead of the wait. Then add up the copies of each shard."""
        self._gathered = {}
        self._latest = pending = None
        for bucket in self.shards.layout.buckets:
            if held := self._held.pop(bucket.name, None):
                started = self._reduce(bucket, dict(sorted(held.items())))
                if pending:
                    pending()
                pending = started
        if pending:
            pending()
        self._copied.finish()
        self.skipped.drop_their_gradients()

    def _reduce(self, bucket: Bucket, gradients: Mapping[str, Tensor | None]) -> Callable[[], None]:
        reduced = self.shards.reduce(bucket, gradients)

        def finish() -> None:
            for name, shard in reduced().items():
                self._add(name, shard)

        return finish

    def _started(self, bucket: Bucket, finish: Callable[[], None]) -> Callable[[], None]:
        """The replicas take up a bucket when the next is reduced, which is the same point on all ranks."""
        if not self.closing or self.shards.ranks.mesh.replicas == 1:
            return finish
        unfinished = [finish]

        def once() -> None:
            if unfinished:
                unfinished.pop()()

        earlier, self._latest = self._latest, (bucket, once)
        if earlier is not None:
            earlier[1]()
            if earlier[0].name not in self.residency.reduced_once:
                self._copied.start(info.name for info in earlier[0].parameters)
        return once

    def _has_copies(self, name: str) -> bool:
        return self.shards.ranks.mesh.replicas * self.shards.layout.parameters[name].copies > 1

    def _total(self, name: str) -> Tensor | None:
        """What this rank's next shard of the gradient is added to."""
        if self._has_copies(name):
            return self._copied.increments.get(name)
        return local_gradient(self.shards.parameters[name])

    def _add(self, name: str, shard: Tensor) -> None:
        if not self._has_copies(name):
            self.shards.add_gradient(name, shard)
        elif (total := self._copied.increments.setdefault(name, shard)) is not shard:
            self.shards.kernels.sum_into(total, [total, shard])

    def _hold(self, held: dict[str, Tensor | None], gradients: Mapping[str, Tensor | None]) -> None:
        for name, gradient in gradients.items():
            total = held.get(name)
            if total is None:
                held[name] = self._unshared(gradient)
            elif gradient is not None:
                self.shards.kernels.sum_into(total, [total, gradient.contiguous()])

    def _unshared(self, gradient: Tensor | None) -> Tensor | None:
        """A gradient that is kept and added to must not share memory with another."""
        if gradient is None:
            return None
        gradient = gradient.contiguous()
        span = range(gradient.data_ptr(), gradient.data_ptr() + gradient.nbytes)
        if gradient.numel() <= 1 or any(
            span.start < old.stop and old.start < span.stop for old in self._given_away
        ):
            return gradient.clone()
        self._given_away.append(span)
        return gradient
