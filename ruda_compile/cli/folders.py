"""Output folders and pages. Each says what was written, so that no other file is ever replaced."""

import json
import shutil
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ruda_compile.cli.options import UsageError

_LIST_NAME = ".ruda-compile.json"
_PAGE_MARK = b'<meta name="generator" content="ruda-compile">'


@dataclass(frozen=True)
class OutputFolder:
    """Files are written to `staging` and then moved in, so a failed write leaves the old ones whole."""

    path: Path
    option: str

    @property
    def staging(self) -> Path:
        return self.path / ".partial"

    def check(self) -> None:
        """Raise unless the folder can be written. Creates nothing."""
        try:
            if self.path.exists() and not (self.path / _LIST_NAME).is_file() and any(self.path.iterdir()):
                raise UsageError(
                    f"{self.path} holds files that ruda-compile did not write. "
                    f"Give {self.option} a new or empty folder."
                )
            nearest = next(path for path in (self.path, *self.path.parents) if path.exists())
            tempfile.TemporaryFile(dir=nearest).close()
        except OSError as error:
            raise self.unwritable(error) from error
        self._listed()

    def claim(self) -> None:
        self.check()
        self.path.mkdir(parents=True, exist_ok=True)
        if not (self.path / _LIST_NAME).exists():
            self._write_list([], self.path)

    def begin(self) -> None:
        """Claim the folder and make an empty `staging`."""
        self.claim()
        shutil.rmtree(self.staging, ignore_errors=True)
        self.staging.mkdir()

    def finish(self) -> None:
        """Replace the files of the last run with those in `staging`."""
        old = self._listed()
        new = {str(file.relative_to(self.staging)) for file in self.staging.rglob("*") if file.is_file()}
        if foreign := sorted(name for name in new - old if (self.path / name).exists()):
            raise UsageError(
                f"{self.path / foreign[0]} was not written by ruda-compile, so it is not replaced. "
                f"The new files are in {self.staging}; move them where you want them."
            )
        self._write_list(old | new, self.staging)
        for name in new:
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.staging / name).replace(self.path / name)
        for file in list(self.path.rglob("*")):
            if str(file.relative_to(self.path)) in old - new:
                file.unlink()
        self._write_list(new, self.staging)
        shutil.rmtree(self.staging)

    def unwritable(self, error: OSError) -> UsageError:
        cause = error.strerror or error
        return UsageError(f"Cannot write to {self.path}: {cause}. Give {self.option} another folder.")

    def _listed(self) -> set[str]:
        file = self.path / _LIST_NAME
        try:
            return set(json.loads(file.read_bytes())["files"]) if file.exists() else set()
        except (ValueError, KeyError, TypeError) as error:
            raise UsageError(f"{file} is damaged. Give {self.option} a new or empty folder.") from error

    def _write_list(self, names: Iterable[str], by_way_of: Path) -> None:
        """A list cut short by a kill would shut later runs out, so the old one is replaced whole."""
        draft = by_way_of / _LIST_NAME
        draft.write_text(json.dumps({"version": 1, "files": sorted(names)}, indent=2) + "\n")
        draft.replace(self.path / _LIST_NAME)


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
