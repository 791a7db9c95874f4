"""The plans of all the micro-batches that a model-parallel group runs together, in its ranks' order."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from ruda_compile.batches.joining import joined
from ruda_compile.batches.validation import is_empty
from ruda_compile.compiler.plan import Planned
from ruda_compile.distributed.control import on_every_rank
from ruda_compile.distributed.groups import Ranks
from ruda_compile.errors import BatchError, CaptureError, MeshError, RudaError
from ruda_compile.ir.batch import BatchForm
from ruda_compile.ir.facts import Facts
from ruda_compile.ir.step import Join
from ruda_compile.runtime.hand_over import of_all_ranks, of_model_group
from ruda_compile.runtime.settings import digest_of

Given = TypeVar("Given")
Made = TypeVar("Made")
Planner = Callable[[Given, Facts], list[Planned]]


class GroupPlans(Generic[Given]):
    """Making one is collective. Nothing is planned before it is asked for.

    If the model `gathers` samples, a micro-batch may be too small for it while the step is not, as for the
    five hardest negatives. Such a one is `unplanned`, until all are joined.
    """

    def __init__(
        self,
        ranks: Ranks,
        action: str,
        given: Callable[[], Given],
        plan: Planner[Given],
        gathers: Callable[[], bool],
    ) -> None:
        self._ranks, self._action = ranks, action
        self._mesh, self._rank, self._plan, self._own = ranks.mesh, ranks.rank, plan, given
        self.size = ranks.mesh.model_ranks
        self.facts: Facts = {}
        self.unplanned, self._gathers = "", gathers
        self._members = self._mesh.model_group(self._rank)
        self._given = of_model_group(ranks, action, given) if self.size > 1 else None
        self._join: Join | None = None
        # Each rank's micro-batches, if they have to run as one.
        self._to_join: dict[int, Any] = {}
        self._found: list[tuple[int, Planned]] | None = None

    def planned(self) -> list[Planned]:
        return [planned for _, planned in self._pairs()]

    def owners(self) -> list[int]:
        return [owner for owner, _ in self._pairs()]

    def each(self, work: Callable[[Planned], Made], planned: Sequence[Planned]) -> list[Made]:
        results = []
        for owner, own in zip(self.owners(), planned, strict=True):
            with self._blaming(owner):
                results.append(work(own))
        return results

    def join(self, join: Join) -> None:
        """Collective. What was given has to be lists of micro-batches."""
        if self._join is not None and self._join.all_ranks >= join.all_ranks:
            raise on_every_rank(_cannot_join(join, "they hold packed documents. Give each a sequence"))
        assert self._given is not None
        self._join, self._found = join, None
        self._to_join = dict(zip(self._members, self._given, strict=True))
        if join.all_ranks and self.size < self._mesh.ranks:
            self._to_join = dict(
                enumerate(of_all_ranks(self._ranks, self._action, self._to_join[self._rank]))
            )

    def forget(self) -> None:
        self._found = None

    def digest(self, level: int) -> int:
        """Of all that the group's ranks must have in common, since each computes a part of every value."""
        plans = self.planned() if self.size > 1 else []
        return digest_of(
            [(own.plan.at_level(level).digest, sorted(own.outside.numbers.items())) for own in plans]
        )

    def differing(self, digests: Iterable[int]) -> int | None:
        """The first rank whose digest is not that of its group's first."""
        every = list(digests) if self.size > 1 else []
        return next((rank for rank, own in enumerate(every) if own != every[self._first(rank)]), None)

    def require_equal(self, digests: Iterable[int]) -> None:
        if rank := self.differing(digests):
            raise on_every_rank(
                MeshError(
                    f"rank {self._first(rank)} and rank {rank} are in one model-parallel group, but their "
                    "models compute different things from the same batch. Make the same change on both, or "
                    "pass what is a rank's own in its batch."
                )
            )

    def _first(self, rank: int) -> int:
        return self._mesh.model_group(rank)[0]

    def _pairs(self) -> list[tuple[int, Planned]]:
        if self._found is None:
            found, self._given, self.unplanned = [], self._given or [self._own()], ""
            given = self._joined(self._join) if self._join else zip(self._members, self._given, strict=True)
            for owner, own in given:
                try:
                    with self._blaming(owner):
                        found += [(owner, planned) for planned in self._plan(own, self.facts)]
                except (BatchError, CaptureError) as error:
                    if (self._join and self._join.all_ranks) or not self._gathers():
                        raise
                    self.unplanned = str(error).rstrip(".")
            self._found = found
        return self._found

    def _joined(self, join: Join) -> list[tuple[int, Any]]:
        """The results count on the first rank that has samples, if that is one of the group."""
        pairs = [(rank, own) for rank, given in self._to_join.items() for own in given if not is_empty(own)]
        if not pairs:
            return []
        owner = pairs[0][0] if pairs[0][0] in self._members else self._members[0]
        if any(BatchForm.of(own)[0].differentiable for rank, own in pairs if rank != owner):
            raise _cannot_join(join, "a batch's tensor needs a gradient. Make it inside the model")
        try:
            batch = joined([own for _, own in pairs])
        except BatchError as error:
            raise _cannot_join(join, str(error)) from None
        if join.all_ranks and self.size < self._mesh.ranks and self._rank == 0:
            warnings.warn(
                f"The samples cannot be split over the ranks, since {join.why}. The result is exact, but all "
                "ranks' batches run as one on rank 0.",
                stacklevel=1,
            )
        return [(owner, [batch])]

    @contextmanager
    def _blaming(self, owner: int) -> Iterator[None]:
        try:
            yield
        except RudaError as error:
            if owner != self._rank:
                error.args = (f"in the batch of rank {owner}: {error}",)
            raise


def _cannot_join(join: Join, cause: str) -> BatchError:
    return BatchError(f"The step's micro-batches have to run as one, since {join.why}. But {cause}.")
