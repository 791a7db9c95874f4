"""Rotates a run's checkpoints, keeping the last few and the best."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from ruda_compile.checkpoint.background import PendingSave
from ruda_compile.checkpoint.manifest import has_checkpoint
from ruda_compile.cli.train.resuming import Kept, SavedRun, newest_checkpoint, read_run
from ruda_compile.cli.train.run_folder import NEWEST_NAME, RunFolder
from ruda_compile.distributed.control import connect
from ruda_compile.errors import UsageError

Result = TypeVar("Result")


class Checkpoints:
    """Every method but `best` is collective. Only folders that the run has listed are ever removed."""

    def __init__(self, out: RunFolder, saved: SavedRun | None, keep: int, measure: str) -> None:
        self._out, self._keep, self._measure = out, keep, measure
        self._begun: tuple[PendingSave | None, list[Kept], str | None] | None = None
        self.kept = [] if saved is None else saved.kept
        self._replaced: list[str] = on_first_rank(out, self._settle)
        whole = on_first_rank(out, lambda: [has_checkpoint(out.path / each.name) for each in self.kept])
        self.kept = [each for each, is_whole in zip(self.kept, whole, strict=True) if is_whole]

    @property
    def step(self) -> int:
        return self.kept[-1].step if self.kept else 0

    def best(self) -> Kept | None:
        scored = [
            each for each in reversed(self.kept) if each.measure == self._measure and each.score is not None
        ]
        return min(scored, key=lambda each: each.score or 0.0, default=None)

    def begin(
        self, step: int, score: float | None, write: Callable[[Path, list[Kept]], PendingSave | None]
    ) -> None:
        """`write` saves to a folder, with the list of checkpoints. The save counts only after `finish`."""
        out, kept = self._out, list(self.kept)
        previous = on_first_rank(out, lambda: out.free_name(self.step)) if kept else None
        if previous is not None:
            kept[-1] = replace(kept[-1], name=previous)
        kept.append(Kept(NEWEST_NAME, step, score, self._measure))
        self._begun = write(out.unplaced, kept), kept, previous

    def is_written(self) -> bool:
        """Whether a save has begun that `finish` need not wait for."""
        return self._begun is not None and on_first_rank(
            self._out, lambda: has_checkpoint(self._out.unplaced)
        )

    def finish(self) -> bool:
        """False if no save has begun. Older checkpoints go only once it is whole."""
        if self._begun is None:
            return False
        (pending, kept, previous), self._begun = self._begun, None
        if pending is not None:
            pending.wait()
        on_first_rank(self._out, lambda: self._place(previous))
        self.kept, self._replaced = kept, []
        self._keep_only([*kept[-self._keep :], self.best()])
        return True

    def remove_all(self) -> None:
        out = self._out
        on_first_rank(out, lambda: out.remove_checkpoints([out.unplaced.name, *self._replaced]))
        self._keep_only([])

    def _keep_only(self, wanted: list[Kept | None]) -> None:
        names = [each.name for each in self.kept if each not in wanted]
        on_first_rank(self._out, lambda: self._out.remove_checkpoints(names))
        self.kept = [each for each in self.kept if each in wanted]

    def _place(self, previous: str | None) -> None:
        out = self._out
        out.remove_checkpoints(self._replaced)
        if previous is None and out.checkpoint.exists():  # with files that are not ours
            previous = out.free_name(0)
        out.place_checkpoint(previous)

    def _settle(self) -> list[str]:
        """Completes an interrupted `finish`. Gives the checkpoints of a run that `--overwrite` replaces."""
        out = self._out
        if newest_checkpoint(out) == out.unplaced:
            out.place_checkpoint(None)
        if self.kept or newest_checkpoint(out) is None:
            return []
        with suppress(UsageError):
            return [each.name for each in read_run(out.checkpoint).kept]
        return [NEWEST_NAME]


def on_first_rank(out: RunFolder, action: Callable[[], Result]) -> Result:
    """Collective. Every rank gets the result, which JSON has to hold."""
    control = connect()

    def work() -> tuple[None, Result | None]:
        try:
            return None, action() if control.rank == 0 else None
        except OSError as error:
            raise out.unwritable(error) from error

    result: Result = control.agree("writing to --out", work)[1][0]
    return result
