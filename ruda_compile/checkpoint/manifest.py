"""The checkpoint's manifest, a JSON file that lists its shards. Replacing it commits a save."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruda_compile.errors import CheckpointError
from ruda_compile.storage.tensor_files import disk_errors

FORMAT, VERSION = "ruda-compile checkpoint", 2
MANIFEST = "manifest.json"
_DRAFT = "manifest.json.draft"
_SHARD = re.compile(r"shard-[0-9a-f]{12}-\d{5,}-of-\d{5,}\.safetensors")
RECEIPT = ".receipt"  # after a shard's name, while it is saved in the background
_OF_A_SAVE = re.compile(f"{_SHARD.pattern}({re.escape(RECEIPT)})?")


@dataclass
class Manifest:
    """docs/reference/checkpoints.md describes the fields."""

    step: int | None
    extra: Any
    shards: list[dict[str, Any]]
    parameters: dict[str, dict[str, Any]]
    buffers: dict[str, dict[str, Any]]
    optimizer: dict[str, Any] | None
    frozen: dict[str, dict[str, Any]] = field(default_factory=dict)


def shard_name(save_id: str, rank: int, ranks: int) -> str:
    return f"shard-{save_id}-{rank:05}-of-{ranks:05}.safetensors"


def has_checkpoint(path: str | os.PathLike[str]) -> bool:
    """Whether a save to this folder was ever completed. It may still be damaged."""
    return Path(path, MANIFEST).is_file()


@contextmanager
def parsing(file: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"{file} is damaged ({error!r}). Load another checkpoint.") from error


def read_manifest(path: str | os.PathLike[str]) -> Manifest:
    file = Path(path, MANIFEST)
    if not file.is_file():
        hint = " To start from a transformers folder, use compile's weights=."
        raise CheckpointError(
            f"There is no checkpoint in {path}: {MANIFEST} is missing."
            + (hint if Path(path, "config.json").is_file() else " Give the folder that program.save wrote.")
        )
    with disk_errors("read", file), parsing(file):
        fields = _fields(file)
        checksum = fields.pop("checksum")
        if checksum != _checksum(fields):
            raise CheckpointError(f"{file} is damaged: its checksum is wrong. Load another checkpoint.")
        del fields["format"], fields["version"]
        manifest = Manifest(**fields)
        for shard in manifest.shards:
            if not _SHARD.fullmatch(shard["file"]):
                raise CheckpointError(f"{file} lists {shard['file']!r}, which is not a shard in its folder.")
    return manifest


def claim(folder: Path) -> None:
    """Make sure that a save may go to `folder`."""
    with disk_errors("write to", folder):
        folder.mkdir(parents=True, exist_ok=True)
        names = os.listdir(folder)
    ours = any(map(_OF_A_SAVE.fullmatch, names))
    if MANIFEST in names:
        with disk_errors("read", folder / MANIFEST), suppress(ValueError, AttributeError, RecursionError):
            ours = bool(_fields(folder / MANIFEST))
    if names and not ours:
        raise CheckpointError(
            f"{folder} holds files that program.save did not write, such as {min(names)}. "
            "Save to a new or empty folder."
        )
    sweep(folder)


def commit(folder: Path, manifest: Manifest) -> None:
    fields = json.loads(json.dumps({"format": FORMAT, "version": VERSION, **vars(manifest)}))
    if not manifest.frozen:
        del fields["frozen"]
    with disk_errors("write", folder / MANIFEST):
        with (folder / _DRAFT).open("w") as file:
            json.dump({**fields, "checksum": _checksum(fields)}, file)
            file.flush()
            os.fsync(file.fileno())
        _sync_names(folder)
        (folder / _DRAFT).replace(folder / MANIFEST)
        _sync_names(folder)


def sweep(folder: Path) -> None:
    """Delete what earlier and unfinished saves left. Nothing goes while the manifest cannot be read."""
    with suppress(CheckpointError, OSError):
        shards = read_manifest(folder).shards if has_checkpoint(folder) else []
        for name in set(os.listdir(folder)) - {shard["file"] for shard in shards}:
            if name == _DRAFT or _OF_A_SAVE.fullmatch(name):
                (folder / name).unlink(missing_ok=True)


def _fields(file: Path) -> dict[str, Any]:
    fields: dict[str, Any] = json.loads(file.read_bytes())
    if fields.get("format") != FORMAT:
        raise CheckpointError(f"{file} was not written by program.save. Give another folder.")
    # Version 1 has no splits, and is otherwise the same.
    if fields.get("version") not in (1, VERSION):
        raise CheckpointError(
            f"{file} has format version {fields.get('version')!r}, and this release knows versions "
            f"1 to {VERSION}. Upgrade ruda-compile."
        )
    return fields


def _checksum(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _sync_names(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems cannot
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
