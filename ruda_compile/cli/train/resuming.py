"""The run's state in a checkpoint, and the choice between starting and resuming."""

import argparse
import math
import os
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace
from datetime import date
from pathlib import Path
from typing import Any

from ruda_compile.cli.options import AXIS_OPTIONS, flag_of
from ruda_compile.cli.train.run_folder import EARLIER_NAME, NEWEST_NAME, RunFolder
from ruda_compile.errors import CheckpointError, UsageError

_FORMAT, _VERSION = "ruda-compile train", 2
# With another value of one of these, the checkpoint or its position in the data would mean something else.
_FIXED = (
    *("task", "seed", "batch_size", "seq_len", "pack", "quantize", "precision", "decay_all"),
    *("lora", "lora_alpha", "lora_dropout", "lora_targets", "eval_split", "beta", "optimizer"),
)
# These belong to the machine that trains, or to training alone.
_OF_TRAINING = (
    *("ranks", *AXIS_OPTIONS, "pipeline_schedule", "mesh", "target", "micro_batch_size", "memory_budget"),
    *("eval_split", "eval_every", "export_best", "report_to", "peak_tflops"),
)
_UNSAVED = ("run", "out", "resume", "overwrite", "json", "config")
_ANEW = "To start anew, give --out another folder, or add --overwrite."


@dataclass(frozen=True)
class Kept:
    """A checkpoint in the run's folder. Scores of one `measure` can be compared, and lower is better."""

    name: str
    step: int
    score: float | None = None
    measure: str = ""


@dataclass(frozen=True)
class Found:
    """What the training data adds to the result, so that it can be exported without that data."""

    classes: list[str]
    stops: list[int]
    template: str | None


@dataclass(frozen=True)
class SavedRun:
    """`position` rows have been drawn. `rows` and `base` are digests of the data and the first weights.

    `kept` lists the checkpoints that the run has written and not yet removed, this one last. A run that is
    `migrated` began in version 1, which held the frozen weights too, and read records less strictly.
    `id` names the run to trackers. `reference` is the fingerprint of DPO's.
    """

    step: int
    position: int
    rows: str
    options: dict[str, Any]
    base: str = ""
    kept: list[Kept] = field(default_factory=list)
    migrated: bool = False
    version: int = _VERSION
    id: str = ""
    found: Found | None = None
    reference: list[float] = field(default_factory=list)

    def as_extra(self) -> dict[str, Any]:
        return {"format": _FORMAT, **asdict(self)}


def saved_options(options: argparse.Namespace) -> dict[str, Any]:
    """The run may be resumed from another folder, so paths are absolute."""

    def absolute(name: Any) -> Any:
        if isinstance(name, list):
            return list(map(absolute, name))
        is_local = name is not None and (
            os.path.exists(name.partition(":")[0]) or not {*name}.isdisjoint("*?[")
        )
        return os.path.abspath(name) if name is not None and (is_local or os.path.exists(name)) else name

    kept = {name: value for name, value in vars(options).items() if name not in _UNSAVED}
    paths = ("data", "eval_data", "adapter", "chat_template")
    is_folder = options.model is not None and os.path.isdir(options.model)
    return kept | {name: absolute(kept[name]) for name in paths + ("model",) * is_folder}


def newest_checkpoint(out: RunFolder) -> Path | None:
    if out.checkpoint.exists() and (not out.checkpoint.is_dir() or any(out.checkpoint.iterdir())):
        return out.checkpoint
    return out.unplaced if (out.unplaced / "manifest.json").is_file() else None


def run_to_resume(options: argparse.Namespace, out: RunFolder) -> SavedRun | None:
    """Raises where trained weights would be lost. Options that were left out become the saved run's."""
    folder = newest_checkpoint(out)
    if options.overwrite:
        return None
    if folder is None:
        _check_start(options, out)
        return None
    saved = read_run(folder)
    if not options.resume:
        steps = saved.options["steps"]
        state = f"stopped after step {saved.step} of {steps}" if saved.step < steps else "has finished"
        raise UsageError(f"{out.path} holds a run that {state}. Add --resume to continue it. {_ANEW}")
    _inherit(options, saved)
    return saved


def checkpoint_named(path: Path) -> tuple[Path, SavedRun]:
    """`path` is a checkpoint, or a run's folder for its newest."""
    is_own = path.is_dir() and any(path.glob("shard-*.safetensors"))
    folder = path if is_own or (path / "manifest.json").is_file() else newest_checkpoint(RunFolder(path))
    if folder is None:
        is_model = any(path.glob("*config.json"))
        way_out = (
            "It is a model already, which --model takes." if is_model else "Name a folder that train wrote."
        )
        raise UsageError(f"There is no checkpoint in {path}. {way_out}")
    return folder, read_run(folder, "Name another checkpoint.")


def inherit_model(options: argparse.Namespace, saved: SavedRun, free: Collection[str] = ()) -> None:
    """For a command that does not train. Those that are `free` may differ from the run's."""
    given = _checked_given(options, saved, {"batch_size", *free}, "Leave the option out.")
    vars(options).update(
        {name: own for name, own in saved.options.items() if name not in _OF_TRAINING} | given
    )


def read_run(folder: Path, way_out: str = _ANEW) -> SavedRun:
    from ruda_compile.checkpoint.manifest import MANIFEST, has_checkpoint, read_manifest

    way_back = RunFolder(folder.parent).way_to_earlier()
    if not has_checkpoint(folder):
        is_ours = any(folder.glob("shard-*.safetensors"))
        state = (
            f"has shards but no {MANIFEST}; put it back"
            if is_ours
            else "holds files that train did not write"
        )
        raise UsageError(f"{folder} {state}. Nothing was changed.{way_back} {way_out}")
    try:
        extra = read_manifest(folder).extra
    except CheckpointError as error:
        raise UsageError(f"{error}{way_back} {way_out}") from error
    if not isinstance(extra, dict) or extra.pop("format", None) != _FORMAT or extra["version"] > _VERSION:
        raise UsageError(f"{folder} was not written by this or an earlier `ruda-compile train`. {way_out}")
    extra["options"].setdefault("optimizer", "adamw")
    if extra["version"] == 1:
        return _migrated(extra, date.fromtimestamp((folder / MANIFEST).stat().st_mtime))
    *before, own = (Kept(**each) for each in extra["kept"])
    kept = [each for each in before if EARLIER_NAME.fullmatch(each.name)]
    found = extra.get("found") and Found(**extra["found"])
    return replace(SavedRun(**extra), found=found, kept=[*kept, replace(own, name=NEWEST_NAME)])


def _migrated(extra: dict[str, Any], day: date) -> SavedRun:
    """Spells out what version 1 did without an option."""
    step, options = extra["step"], extra["options"]
    implied = {
        "decay_all": True,
        "export_dtype": "fp32",
        "lora_targets": ["all-linear"] if options["lora"] else None,
        "lora_alpha": options["lora"] and 2 * options["lora"],
        "micro_batch_size": options["micro_batch_size"] or options["batch_size"],
        "date": day.isoformat(),
    }
    position, kept = step * options["batch_size"], [Kept(NEWEST_NAME, step)]
    return SavedRun(step, position, extra["rows"], options | implied, kept=kept, migrated=True, version=1)


def _check_start(options: argparse.Namespace, out: RunFolder) -> None:
    if way_back := out.way_to_earlier():
        raise UsageError(f"{out.path} holds earlier checkpoints, but not the newest.{way_back} {_ANEW}")
    if out.holds_result():
        cause = "There is no checkpoint to resume from: " * options.resume
        raise UsageError(f"{cause}{out.path} holds a finished result, which would be lost. {_ANEW}")
    given = {name for name, value in vars(options).items() if value is not None} - {*_UNSAVED}
    if options.resume and options.out is not None and not given:
        raise UsageError(
            f"There is no checkpoint in {out.checkpoint}. Give --out the folder of the run, or give the "
            "options of a new one."
        )


def _checked_given(
    options: argparse.Namespace, saved: SavedRun, free: Collection[str], way_out: str
) -> dict[str, Any]:
    given = {name: value for name, value in vars(options).items() if value is not None}
    for name in _FIXED:
        if name in given and name not in free and given[name] != (before := saved.options.get(name)):
            option, shown = flag_of(name), " ".join(before) if isinstance(before, list) else before
            began = f"without {option}" if before is None or before is False else f"with {option} {shown}"
            raise UsageError(f"The run began {began}, which cannot change. {way_out}")
    return given


def _inherit(options: argparse.Namespace, saved: SavedRun) -> None:
    given = _checked_given(options, saved, (), "Leave the option out, or start a new run in another --out.")
    inherited = dict(saved.options)
    ranks = given.get("ranks") or int(os.environ.get("WORLD_SIZE", inherited["ranks"]))
    fixed = math.prod((inherited | given).get(name) or 1 for name in AXIS_OPTIONS)
    inherited["mesh"] = inherited.get("mesh") if ranks != inherited["ranks"] else None
    if ranks != inherited["ranks"] or ranks % fixed or "mesh" in given:
        inherited |= dict.fromkeys(AXIS_OPTIONS)
    if ranks != inherited["ranks"] or ranks % math.prod(given.get(name, 1) for name in AXIS_OPTIONS):
        inherited["ranks"] = None
    if "steps" in given:
        inherited["epochs"] = None
    vars(options).update(inherited | given)
    if options.epochs is None and options.steps < saved.step:
        raise UsageError(f"The run has taken {saved.step} steps already. Give --steps at least that many.")
