"""Agrees on what a model needs to know of the whole step: facts, the samples' places, and what to join."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ruda_compile.batches.joining import AMBIGUOUS, is_table
from ruda_compile.compiler.plan import Planned
from ruda_compile.distributed.control import on_every_rank
from ruda_compile.errors import BatchError, UnsupportedError
from ruda_compile.ir.facts import combined
from ruda_compile.ir.sizes import symbols_in
from ruda_compile.ir.step import Join
from ruda_compile.ir.step_sizes import first_of, total_of
from ruda_compile.mesh import Mesh
from ruda_compile.runtime.fingerprints import sample
from ruda_compile.runtime.group_plans import GroupPlans
from ruda_compile.runtime.settings import digest_of

_MOST_ROUNDS = 256


class _Needs(NamedTuple):
    """Of one micro-batch, as JSON."""

    facts: dict[str, Any]
    join: Any
    samples: dict[str, int]
    common_sizes: dict[str, int]
    # Digests of the gathered tensors that do not have one row for each sample, and of the others under "".
    tables: dict[str, int]


class WholeStep:
    """Most models need nothing, and so no message of their own. The others repeat the step's announcement
    until it stays the same.

    With `per_round`, a gather covers the micro-batches that the ranks run at the same time.
    """

    def __init__(self, group: GroupPlans[Any], mesh: Mesh, rank: int, per_round: bool) -> None:
        self._group, self._mesh, self._rank, self._per_round = group, mesh, rank, per_round
        self._sizes: list[dict[str, int]] = []
        self._said: list[list[_Needs | None]] = []
        self._rounds = 0

    def announcement(self) -> tuple[list[_Needs | None], bool]:
        """What this rank's micro-batches need, and whether the group's are ready to be prepared."""
        needs = [self._needs(own) for own in self.planned()]
        own = [each for each, owner in zip(needs, self._group.owners(), strict=True) if owner == self._rank]
        if self._group.unplanned:
            why = f"a micro-batch does not run alone ({self._group.unplanned})"
            return [_Needs({}, [True, why], {}, {}, {})] * 2, False
        members = self._mesh.model_group(self._rank)
        before = [each for member in members for each in self._said[member]] if self._said else None
        return own, not any(needs) or needs == before

    def planned(self) -> list[Planned]:
        """With their places in the step, as far as those are known."""
        planned = self._group.planned()
        if len(self._sizes) != len(planned):
            return planned
        return [
            own._replace(sizes=own.sizes | sizes) for own, sizes in zip(planned, self._sizes, strict=True)
        ]

    def settle(self, announcements: Sequence[Any]) -> bool:
        """Collective. False if the ranks have to announce again."""
        said = [[each and _Needs(*each) for each in own] for own, _ in announcements]
        if all(ready for _, ready in announcements) and (said == self._said or not any(map(any, said))):
            return True
        self._said, self._rounds = said, self._rounds + 1
        if self._rounds > _MOST_ROUNDS:
            raise on_every_rank(
                UnsupportedError("The ranks cannot agree on the branches that the model takes.")
            )
        _refuse_shared_tables([each.tables for own in said for each in own if each])
        facts = combined(each.facts for own in said for each in own if each)
        if facts != self._group.facts:
            self._group.facts = facts
            self._group.forget()
        if (join := self._join()) is not None:
            self._group.join(join)
            self._said, self._sizes = [], []
        else:
            self._sizes = self._places()
        return False

    def _needs(self, own: Planned) -> _Needs | None:
        step = own.plan.step
        if not (own.facts or step.join or step.gathered or step.common_sizes):
            return None
        join = step.join
        if self._sizes and not _holds_for_the_step(own):
            join = Join(True, "the model treats the step's number of samples otherwise than a rank's")
        return _Needs(
            {key: list(fact) for key, fact in own.facts.items()},
            join and list(join),
            {name: own.sizes[name] for name in step.gathered},
            {name: own.sizes[name] for name in step.common_sizes},
            _tables(own),
        )

    def _join(self) -> Join | None:
        """What has yet to be joined."""
        every = [each or _Needs({}, None, {}, {}, {}) for own in self._said for each in own]
        joins = sorted((Join(*each.join) for each in every if each.join), reverse=True)
        if len(every) < 2:
            return None
        if joins and joins[0].all_ranks:
            return joins[0]
        if any(each.samples.keys() != every[0].samples.keys() for each in every):
            return Join(True, "the model gathers other tensors from some micro-batches than from others")
        sizes = {pair for each in every for pair in each.common_sizes.items()}
        if len(sizes) > len(dict(sizes)):
            return Join(True, "the samples meet position by position")
        groups = Counter(self._mesh.model_group(rank)[0] for rank, own in enumerate(self._said) for _ in own)
        if not joins or max(groups.values()) == 1:
            return None
        # A pipeline's ranks are not neighbours, so its joined samples would be out of order.
        in_order = self._mesh.pipeline == 1 or len(groups) == 1 or not every[0].samples
        return joins[0]._replace(all_ranks=not in_order)

    def _places(self) -> list[dict[str, int]]:
        """For the group's micro-batches. The step's samples are rank 0's, then rank 1's, and so on."""
        totals: dict[int, Counter[str]] = {}
        turns, found = Counter[int](), []
        for rank, own in enumerate(self._said):
            group = self._mesh.model_group(rank)[0]
            for each in own:
                total = totals.setdefault(turns[group] if self._per_round else 0, Counter())
                samples = each.samples if each else {}
                if group == self._mesh.model_group(self._rank)[0]:
                    found.append(({first_of(name): total[name] for name in samples}, samples, total))
                total.update(samples)
                turns[group] += 1
        return [firsts | {total_of(name): total[name] for name in names} for firsts, names, total in found]


def _tables(own: Planned) -> dict[str, int]:
    gathered = {own.sizes[name] for name in own.plan.step.gathered}
    keys = [key for key, value in own.batch.items() if is_table(value, own.batch) and len(value) in gathered]
    if not keys:
        return {}
    digests = {key: digest_of(sample(value)) for key, value in own.batch.items() if isinstance(value, Tensor)}
    return {key: digests[key] for key in keys} | {"": digest_of(digests)}


def _refuse_shared_tables(tables: list[dict[str, int]]) -> None:
    if len({own.get("") for own in tables}) > 1:
        for key in tables[0]:
            if len({own.get(key) for own in tables}) == 1:
                raise on_every_rank(
                    BatchError(f"The samples meet the rows of {key}, but {AMBIGUOUS.format(key)}.")
                )


def _holds_for_the_step(own: Planned) -> bool:
    """`x[:4]` has as many samples as `x` on a rank with three. A shortcut for one sample changes no shape."""
    step = own.plan.step
    traced = own.sizes | {name: max(own.sizes[name], 2) for name in step.gathered}
    whole = own.sizes | {name: max(own.sizes[total_of(name)], 2) for name in step.gathered}
    places = {of(name) for name in step.gathered for of in (first_of, total_of)}
    return all(
        guard.holds(own.sizes)
        if places & symbols_in(guard.size)
        else guard.holds(whole) or not guard.holds(traced)
        for guard in step.guards
    )
