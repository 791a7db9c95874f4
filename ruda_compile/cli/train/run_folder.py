"""The folder of a run: who may write to it, and its checkpoints, options and metrics."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import filelock

from ruda_compile.cli.folders import LOCK_NAME, OutputFolder
from ruda_compile.cli.progress import say
from ruda_compile.errors import UsageError

NEWEST_NAME = "checkpoint"
EARLIER_NAME = re.compile(r"checkpoint-\d+(\.\d+)?")
OPTIONS_NAME, _METRICS_NAME = _LOGS = ("options.json", "metrics.jsonl")
REFERENCE_NAME = ".reference.json"


def in_the_way(file: Path | str) -> UsageError:
    return UsageError(f"{file} was not written by ruda-compile, and would be replaced. Move it away.")


class RunFolder(OutputFolder):
    """The newest checkpoint is `checkpoint`. A new one is written to `unplaced`, and then takes that name."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "--out")

    @property
    def checkpoint(self) -> Path:
        return self.path / NEWEST_NAME

    @property
    def unplaced(self) -> Path:
        return self.path / ".checkpoint"

    def way_to_earlier(self) -> str:
        """A sentence for a message, with a space before it. Empty if there are no earlier checkpoints."""
        names = sorted(
            path.name for path in self.path.glob("checkpoint-*") if EARLIER_NAME.fullmatch(path.name)
        )
        return f" To resume from {' or '.join(names)}, rename it to checkpoint." * bool(names)

    def holds_result(self) -> bool:
        """An export that could not be moved into place counts too."""
        return bool(self.results()) or any(self.staging.glob("*.safetensors"))

    def check(self) -> None:
        super().check()
        if foreign := self.foreign(_LOGS):
            raise in_the_way(foreign)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keeps other jobs out. A folder in which no weights were saved is left as it was found."""
        missing = list(takewhile(lambda path: not path.exists(), (self.path, *self.path.parents)))
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise self.unwritable(error) from error
        try:
            with self._locked():
                was_empty = not self._contents()
                try:
                    yield
                finally:
                    if was_empty:
                        self._remove_lone_logs()
        finally:
            with suppress(OSError):
                for path in missing:
                    path.rmdir()

    def free_name(self, step: int) -> str:
        """For the checkpoint of this step, once it is no longer the newest. The user may have made copies."""
        names = (f"checkpoint-{step}" + f".{number}" * bool(number) for number in count())
        return next(name for name in names if not (self.path / name).exists())

    def place_checkpoint(self, name_for_previous: str | None) -> None:
        """After a kill between the two renames, `unplaced` is found in the place of `checkpoint`."""
        if name_for_previous is not None:
            self.checkpoint.rename(self.path / name_for_previous)
        self.unplaced.rename(self.checkpoint)

    def remove_checkpoints(self, names: Sequence[str]) -> None:
        """Only the checkpoints' own files go."""
        from ruda_compile.checkpoint.manifest import MANIFEST, sweep

        for folder in (self.path / name for name in names):
            (folder / MANIFEST).unlink(missing_ok=True)
            sweep(folder)
            with suppress(OSError):
                folder.rmdir()

    def start_logs(self, options: dict[str, Any], done: int) -> None:
        """The metrics of steps after `done` go, since those steps will be taken again."""
        self.claim(_LOGS)
        metrics, kept = self.path / _METRICS_NAME, []
        for line in metrics.read_text(errors="replace").splitlines() if done and metrics.exists() else ():
            with suppress(ValueError, LookupError, TypeError):  # a kill may have cut it short
                kept += [line + "\n"] * (json.loads(line)["step"] <= done)
        self.replace_file(_METRICS_NAME, "".join(kept))
        self.write_options(options)

    def write_options(self, options: dict[str, Any]) -> None:
        self.replace_log(OPTIONS_NAME, json.dumps(options, indent=2) + "\n")

    def replace_log(self, name: str, text: str) -> None:
        self.claim([name])
        self.replace_file(name, text)

    def add_metrics(self, line: str) -> None:
        with suppress(OSError), (self.path / _METRICS_NAME).open("a") as file:  # no reason to lose a run
            file.write(line + "\n")

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """The system frees the lock however its holder ends."""
        file = self.path / LOCK_NAME
        lock, existed = filelock.FileLock(file, timeout=0), file.exists()
        try:
            lock.acquire()
        except filelock.Timeout:
            raise UsageError(f"Another job is writing to {self.path}. Give --out another folder.") from None
        except (OSError, NotImplementedError) as error:
            say(f"{self.path} cannot be locked ({error}), so see to it that no other job writes there.")
        try:
            yield
        finally:
            if not existed:
                file.unlink(missing_ok=True)
            lock.release()

    def _remove_lone_logs(self) -> None:
        with suppress(OSError):
            for folder in (self.unplaced, self.staging):
                if folder.is_dir() and not any(folder.iterdir()):
                    folder.rmdir()
            if self._contents() <= {*_LOGS, REFERENCE_NAME, self.list_file.name}:
                for name in self._contents():
                    (self.path / name).unlink()
