"""The plans of all the micro-batches that a model-parallel group runs together, in its ranks' order."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

from ruda_compile.compiler.plan import Planned
from ruda_compile.distributed.control import on_every_rank
from ruda_compile.distributed.groups import Ranks
from ruda_compile.errors import MeshError, RudaError
from ruda_compile.runtime.hand_over import of_model_group
from ruda_compile.runtime.settings import digest_of

Given = TypeVar("Given")
Made = TypeVar("Made")


class GroupPlans(Generic[Given]):
    """Making one is collective. Nothing is planned before it is asked for."""

    def __init__(
        self, ranks: Ranks, action: str, given: Callable[[], Given], plan: Callable[[Given], list[Planned]]
    ) -> None:
        self._mesh, self._rank, self._plan, self._own = ranks.mesh, ranks.rank, plan, given
        self.size = ranks.mesh.model_ranks
        self._given = of_model_group(ranks, action, given) if self.size > 1 else None
        self._found: list[tuple[int, Planned]] | None = None

    def planned(self) -> list[Planned]:
        return [planned for _, planned in self._pairs()]

    def owners(self) -> list[int]:
        return [owner for owner, _ in self._pairs()]

    def each(self, work: Callable[[Planned], Made]) -> list[Made]:
        results = []
        for owner, planned in self._pairs():
            with self._blaming(owner):
                results.append(work(planned))
        return results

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
            found = []
            for owner, given in zip(
                self._mesh.model_group(self._rank), self._given or [self._own()], strict=True
            ):
                with self._blaming(owner):
                    found += [(owner, planned) for planned in self._plan(given)]
            self._found = found
        return self._found

    @contextmanager
    def _blaming(self, owner: int) -> Iterator[None]:
        try:
            yield
        except RudaError as error:
            if owner != self._rank:
                error.args = (f"in the batch of rank {owner}: {error}",)
            raise
