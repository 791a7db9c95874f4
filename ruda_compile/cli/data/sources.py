"""Turns a name in `--data` into what it stands for: a file, a pipe, a folder of shards, or a data set."""

import glob
import os
import re
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ruda_compile.cli.data.fields import Fields
from ruda_compile.cli.data.files import (
    DATA_SUFFIXES,
    EVALUATION_SPLITS,
    TRAINING_SPLITS,
    DataFile,
    format_suffix,
    reading,
)
from ruda_compile.cli.data.records import Record, records_of
from ruda_compile.cli.options import explained
from ruda_compile.cli.progress import say
from ruda_compile.errors import UsageError

_ROWS_AT_ONCE = 32
_HUB_NAME = re.compile(r"(\w[\w.-]*)/\w[\w.-]*")
_SAVED_BY_DATASETS = ("state.json", "dataset_dict.json")
_NO_DATA = re.compile(r"(readme|licen[cs]e)(\..*)?|_.*", re.IGNORECASE)


@dataclass(frozen=True)
class DataSet:
    """One split, which `datasets` maps from its files."""

    name: str
    fields: Fields
    rows: Any
    folder: Path = Path()

    def records(self) -> Iterator[Record]:
        with explained(f"Cannot read {self.name}", "Save or download it again."):
            for number, row in enumerate(self._rows(), 1):
                yield from records_of(f"{self.name}, row {number}", row)

    def _rows(self) -> Iterator[Any]:
        if "Image(" not in repr(self.rows.features):
            yield from self.rows.with_format(None)
            return
        # To decode an image, `datasets` would fetch its address.
        for table in self.rows.with_format("arrow").iter(_ROWS_AT_ONCE):
            yield from table.to_pylist()


Source = DataFile | DataSet


def open_data(
    name: str | os.PathLike[str],
    encoding: str | None,
    fields: Fields,
    cleanup: ExitStack,
    training: bool = True,
) -> list[Source]:
    """A folder or a hub name may end in `:SPLIT`, and a hub name in `:CONFIG:SPLIT`."""
    name = os.fspath(name)
    base, *choices = [name] if os.path.exists(name) else name.split(":")
    splits = (choices[-1],) if choices and choices[-1] else TRAINING_SPLITS if training else EVALUATION_SPLITS
    file = DataFile(Path(base).resolve(), base, encoding, fields, splits)
    if is_on_hub(name):
        return [_from_hub(base, choices[0] if len(choices) > 1 else None, splits, fields)]
    if not os.path.exists(base) and (matches := sorted(glob.glob(base, recursive=True))):
        return [each for match in matches for each in open_data(match, encoding, fields, cleanup, training)]
    with reading(base):
        if format_suffix(base) == ".zip":
            return _from_folder(replace(file, path=_unzipped(base, cleanup)), bool(choices))
        if os.path.isdir(base):
            return _from_folder(file, bool(choices))
        return [file if os.path.isfile(base) else replace(file, path=_copied(base, cleanup))]


def is_on_hub(name: str) -> bool:
    """A mistyped file's name is not sent there."""
    base = name.partition(":")[0]
    found = _HUB_NAME.fullmatch(base)
    return found is not None and not os.path.exists(found[1]) and format_suffix(base) not in DATA_SUFFIXES


def _copied(pipe: str, cleanup: ExitStack) -> Path:
    """A pipe can be read only once."""
    with open(pipe, "rb") as file:
        copy = cleanup.enter_context(tempfile.NamedTemporaryFile(prefix="ruda-compile-"))  # noqa: SIM115
        shutil.copyfileobj(file, copy)
    copy.flush()
    return Path(copy.name)


def _unzipped(name: str, cleanup: ExitStack) -> Path:
    folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ruda-compile-"))
    with explained(f"Cannot unpack {name}", "Unpack it yourself."), zipfile.ZipFile(name) as archive:
        if (size := sum(member.file_size for member in archive.infolist())) > shutil.disk_usage(folder).free:
            raise OSError(f"its {size:,} bytes do not fit into {folder}")
        archive.extractall(folder)
    return Path(folder)


def _from_folder(folder: DataFile, split_is_named: bool) -> list[Source]:
    """`datasets` tells the splits from the files' names, or from what it saved."""
    datasets = _datasets()
    with explained(f"Cannot read the folder {folder.name}", "Name its files instead."):
        if any((folder.path / name).is_file() for name in _SAVED_BY_DATASETS):
            saved = datasets.load_from_disk(str(folder.path))
            rows = _split_of(saved, folder.name, folder.splits) if isinstance(saved, dict) else saved
            return [DataSet(folder.name, folder.fields, rows, folder.path)]
        patterns = datasets.data_files.get_data_patterns(str(folder.path))
        by_split = datasets.data_files.DataFilesDict.from_patterns(patterns, str(folder.path))
    undivided = list(by_split) == ["train"] and not split_is_named
    chosen = by_split["train"] if undivided else _split_of(by_split, folder.name, folder.splits)
    paths = sorted(path for path in map(Path, set(chosen)) if not _NO_DATA.fullmatch(path.name))
    if not paths:
        raise UsageError(f"{folder.name} holds no data files. Give a folder with some in it.")
    names = [os.path.join(folder.name, os.path.relpath(path, folder.path)) for path in paths]
    say(f"Reading {len(names):,} of the files in {folder.name}: {', '.join(names):.200}")
    return [replace(folder, path=path, name=name) for path, name in zip(paths, names, strict=True)]


def _from_hub(name: str, config: str | None, splits: tuple[str, ...], fields: Fields) -> DataSet:
    remedy = "Give a file, a folder, or a hub name as OWNER/NAME[[:CONFIG]:SPLIT]."
    with explained(f"There is no file {name}, and the hub did not give such a data set", remedy):
        return DataSet(name, fields, _split_of(_datasets().load_dataset(name, config), name, splits))


def _split_of(by_split: Any, name: str, wanted: tuple[str, ...]) -> Any:
    for split in wanted:
        if split in by_split:
            return by_split[split]
    names = list(map(str, by_split))
    raise UsageError(
        f"{name} has no split {wanted[0]!r}, but {', '.join(names)}. Choose one, as in {name}:{names[-1]}."
    )


def _datasets() -> Any:
    import datasets

    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
    return datasets
