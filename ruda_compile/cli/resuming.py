"""What a run keeps in its checkpoint about itself, and what may differ when it is resumed."""

import argparse
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ruda_compile.cli.folders import OutputFolder
from ruda_compile.cli.options import UsageError
from ruda_compile.errors import CheckpointError

_FORMAT, _VERSION = "ruda-compile train", 1
# With another value of one of these, the checkpoint or its position in the data would mean something else.
_FIXED = ("task", "seed", "batch_size", "seq_len", "pack", "lora", "quantize", "precision")
_UNSAVED = ("run", "out", "resume", "json")


@dataclass(frozen=True)
class SavedRun:
    """The position in the data follows from `step`, the options and the rows, whose digest is `rows`."""

    step: int
    rows: str
    options: dict[str, Any]

    @staticmethod
    def of(step: int, rows: str, options: argparse.Namespace) -> "SavedRun":
        kept = {name: value for name, value in vars(options).items() if name not in _UNSAVED}
        # The run may be resumed from another folder.
        kept |= {
            name: kept[name] and list(map(os.path.abspath, kept[name])) for name in ("data", "eval_data")
        }
        if options.model is not None and os.path.exists(options.model):
            kept["model"] = os.path.abspath(options.model)
        return SavedRun(step, rows, kept)

    def as_extra(self) -> dict[str, Any]:
        return {"format": _FORMAT, "version": _VERSION, **asdict(self)}


def checkpoint_folder(out: OutputFolder) -> Path:
    return out.path / "checkpoint"


def run_to_resume(options: argparse.Namespace, out: OutputFolder) -> SavedRun | None:
    """Under `--resume`, the options that were left out become the saved run's."""
    folder = checkpoint_folder(out)
    saved = _read(folder) if folder.exists() else None
    if not options.resume:
        if saved is not None and saved.step < saved.options["steps"]:
            raise UsageError(
                f"{out.path} holds a run that stopped after step {saved.step} of {saved.options['steps']}. "
                f"Add --resume to continue it, give --out another folder, or delete {folder}."
            )
        return None
    if saved is None:
        raise UsageError(
            f"There is no checkpoint in {folder}. Give --out the folder of the run, or leave --resume out."
        )
    _inherit(options, saved)
    return saved


def drop_checkpoint(out: OutputFolder) -> None:
    """Only the checkpoint's own files go."""
    from ruda_compile.storage.manifest import MANIFEST, sweep

    folder = checkpoint_folder(out)
    if folder.exists():
        (folder / MANIFEST).unlink(missing_ok=True)
        sweep(folder)
        if not any(folder.iterdir()):
            folder.rmdir()


def _read(folder: Path) -> SavedRun | None:
    from ruda_compile.storage.manifest import claim, has_checkpoint, read_manifest

    try:
        if not has_checkpoint(folder):
            claim(folder)  # refuses foreign files now, and not at the first save
            return None
        extra = read_manifest(folder).extra
    except CheckpointError as error:
        raise UsageError(f"{error} To start anew, give --out another folder.") from error
    if not isinstance(extra, dict) or (extra.get("format"), extra.get("version")) != (_FORMAT, _VERSION):
        raise UsageError(
            f"{folder} was not written by this version of `ruda-compile train`. Give --out another folder."
        )
    return SavedRun(extra["step"], extra["rows"], extra["options"])


def _inherit(options: argparse.Namespace, saved: SavedRun) -> None:
    given = {name: value for name, value in vars(options).items() if value is not None}
    for name in _FIXED:
        if name in given and given[name] != (before := saved.options.get(name)):
            option = f"--{name.replace('_', '-')}"
            began = f"without {option}" if before is None or before is False else f"with {option} {before}"
            raise UsageError(
                f"The run began {began}, which cannot change. Leave the option out, or start a new run in "
                "another --out."
            )
    inherited = dict(saved.options)
    ranks = given.get("ranks") or int(os.environ.get("WORLD_SIZE", inherited["ranks"]))
    if ranks != inherited["ranks"] or ranks % given.get("expert_parallel", 1):
        inherited |= {"ranks": None, "expert_parallel": None}
    vars(options).update(inherited | given)
    if options.steps < saved.step:
        raise UsageError(f"The run has taken {saved.step} steps already. Give --steps at least that many.")
