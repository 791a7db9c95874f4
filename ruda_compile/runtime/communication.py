"""Runs a step's all-gathers and reduce-scatters, as few as the memory budget allows."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import NamedTuple

from torch import Tensor

from ruda_compile.analysis.costs import rows_move_less
from ruda_compile.ir.layout import Bucket
from ruda_compile.runtime.shards import Shards, local_gradient
from ruda_compile.support.allocator import empty


class Residency(NamedTuple):
    """The buckets that are gathered, and those that are reduced, once a step. All ranks agree on it."""

    gathered_once: frozenset[str] = frozenset()
    reduced_once: frozenset[str] = frozenset()


class Communication:
    def __init__(self, shards: Shards, residency: Residency) -> None:
        self.shards, self.residency = shards, residency
        self._gathered: dict[str, Callable[[], tuple[Tensor, ...]]] = {}
        self._held: dict[str, dict[str, Tensor | None]] = {}
        self._given_away: list[range] = []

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
            return lambda: None
        if self.shards.ranks.groups[bucket.group].size == 1:
            gradients = {
                name: self._unshared(value) if self.shards.parameters[name].grad is None else value
                for name, value in gradients.items()
            }
        return self.shards.reduce(bucket, gradients)

    def reduce_rows(self, name: str, rows: Tensor, ids: Tensor, skipped_id: int) -> Callable[[], None]:
        """Add each rank's `rows` to the table `name` at its `ids`, by whichever way moves less."""
        shards, kernels = self.shards, self.shards.kernels
        bucket, (height, width) = shards.layout.bucket_of[name], shards.layout.parameters[name].shape
        group, parameter = shards.ranks.groups["all"], shards.parameters[name]
        announced = shards.ranks.control.all_gather([len(ids), skipped_id])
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
            own = height // group.size
            earlier = local_gradient(parameter)
            table = None if earlier is None else earlier.view(own, width)
            first = own * group.index
            for (count, skipped), their_rows, their_ids in zip(announced, all_rows, all_ids, strict=True):
                table = kernels.embedding_gradient(
                    their_rows[:count], their_ids[:count] - first, own, skipped - first, table, out=table
                )
            if earlier is None and table is not None:
                shards.set_gradient(name, table.view(-1))

        return finish

    def finish(self) -> None:
        """Reduce what was held back, one bucket ahead of the wait."""
        self._gathered.clear()
        pending = None
        for bucket in self.shards.layout.buckets:
            if held := self._held.pop(bucket.name, None):
                started = self.shards.reduce(bucket, dict(sorted(held.items())))
                if pending:
                    pending()
                pending = started
        if pending:
            pending()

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
