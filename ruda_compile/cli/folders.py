"""Output folders and pages. Each says what was written, so that no other file is ever replaced."""

import json
import shutil
import tempfile
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from ruda_compile.errors import UsageError

LOCK_NAME = ".ruda-compile.lock"
_DRAFT_NAME = ".ruda-compile.draft"
_PAGE_MARK = b'<meta name="generator" content="ruda-compile">'


class OutputFolder:
    """Files are written to `staging` and then moved in, so a failed write leaves the old ones whole.

    `list_file` names those files, and the logs, which are written in place and outlast them.
    """

    def __init__(self, path: Path, option: str) -> None:
        self.path, self.option = path, option
        self.staging, self.list_file = path / ".partial", path / ".ruda-compile.json"

    def check(self) -> None:
        """Raise unless the folder can be written. Creates nothing."""
        try:
            # In this order, since another rank may be claiming it.
            if self.path.exists() and self._contents() and not self.list_file.is_file():
                raise UsageError(
                    f"{self.path} holds files that ruda-compile did not write. "
                    f"Give {self.option} a new or empty folder."
                )
            nearest = next(path for path in (self.path, *self.path.parents) if path.exists())
            tempfile.TemporaryFile(dir=nearest).close()
        except OSError as error:
            raise self.unwritable(error) from error
        self._listed()

    def claim(self, logs: Iterable[str] = ()) -> None:
        self.check()
        self.path.mkdir(parents=True, exist_ok=True)
        self._write_list(self.results(), logs)

    def results(self) -> set[str]:
        """The files of the last `finish` that are still there."""
        return {name for name in self._listed()["files"] if (self.path / name).exists()}

    def foreign(self, names: Iterable[str]) -> Path | None:
        """The first of these files that is there, and was not written by us."""
        present = [name for name in sorted(names) if (self.path / name).exists()]
        ours = set().union(*self._listed().values())
        return next((self.path / name for name in present if name not in ours), None)

    def begin(self) -> None:
        """Claim the folder and make an empty `staging`."""
        self.claim()
        shutil.rmtree(self.staging, ignore_errors=True)
        self.staging.mkdir()

    def finish(self) -> None:
        """Replace the files of the last run with those in `staging`."""
        old = self.results()
        new = {str(file.relative_to(self.staging)) for file in self.staging.rglob("*") if file.is_file()}
        if foreign := self.foreign(new):
            raise UsageError(
                f"{foreign} was not written by ruda-compile, so it is not replaced. "
                f"The new files are in {self.staging}; move them where you want them."
            )
        self._write_list(old | new)
        for name in new:
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.staging / name).replace(self.path / name)
        for file in list(self.path.rglob("*")):
            if str(file.relative_to(self.path)) in old - new:
                file.unlink()
        self._write_list(new)
        shutil.rmtree(self.staging)

    def replace_file(self, name: str, text: str) -> None:
        """Whole or not at all."""
        (self.path / _DRAFT_NAME).write_text(text, encoding="utf-8")
        (self.path / _DRAFT_NAME).replace(self.path / name)

    def unwritable(self, error: OSError) -> UsageError:
        cause = error.strerror or error
        return UsageError(f"Cannot write to {self.path}: {cause}. Give {self.option} another folder.")

    def _contents(self) -> set[str]:
        return {file.name for file in self.path.iterdir()} - {LOCK_NAME, _DRAFT_NAME}

    def _listed(self) -> dict[str, set[str]]:
        file = self.list_file
        try:
            lists = json.loads(file.read_bytes()) if file.exists() else {"files": []}
            return {"files": set(map(str, lists["files"])), "logs": set(map(str, lists.get("logs", ())))}
        except (ValueError, KeyError, TypeError) as error:
            raise UsageError(f"{file} is damaged. Give {self.option} a new or empty folder.") from error

    def _write_list(self, files: Iterable[str], new_logs: Iterable[str] = ()) -> None:
        lists = {"files": sorted(files), "logs": sorted({*self._listed()["logs"], *new_logs})}
        self.replace_file(self.list_file.name, json.dumps({"version": 1, **lists}, indent=2) + "\n")


class CodeFolder(OutputFolder):
    """Generated code replaces only generated code."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "--emit")

    def check(self) -> None:
        super().check()
        files, logs = self._listed().values()
        weights = chain(
            self.path.glob("*checkpoint*"), self.path.glob(LOCK_NAME), self.staging.glob("*.safetensors")
        )
        if logs or (files and "program.py" not in files) or any(weights):
            raise UsageError(f"{self.path} is the folder of a training run. Give --emit another folder.")


def check_page_path(path: Path) -> None:
    """Raise unless `path` is free for `--html`, or holds a page from an earlier run."""
    try:
        if path.exists() and (not path.is_file() or not _is_replaceable(path)):
            raise UsageError(f"{path} exists, and ruda-compile did not write it. Give --html a new file.")
        tempfile.TemporaryFile(dir=next(folder for folder in path.parents if folder.exists())).close()
    except OSError as error:
        raise _unwritable_page(path, error) from error


def write_page(path: Path, text: str) -> None:
    """A failed write leaves the earlier page whole."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as staging:
            Path(staging, "page").write_text(text, encoding="utf-8", errors="backslashreplace")
            Path(staging, "page").replace(path)
    except OSError as error:
        raise _unwritable_page(path, error) from error


def _is_replaceable(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(512)
    return not head or _PAGE_MARK in head


def _unwritable_page(path: Path, error: OSError) -> UsageError:
    return UsageError(f"Cannot write {path}: {error.strerror or error}. Give --html another file.")
