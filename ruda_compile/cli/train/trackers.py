"""`--report-to`: sends each step's figures to TensorBoard and to Weights & Biases, from rank 0."""

import importlib.util
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol, Self

from ruda_compile.cli.options import explained
from ruda_compile.cli.progress import say
from ruda_compile.errors import UsageError

_UNCHARTED = ("step", "seconds_left")


class _Tracker(Protocol):
    def log(self, step: int, scalars: dict[str, float]) -> None: ...

    def close(self, failed: bool) -> None: ...


class _TensorBoard:
    def __init__(self, folder: Path, run: str, done: int, options: Mapping[str, Any]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Readers drop what was logged from `purge_step` on, since those steps are taken again.
        self._writer = SummaryWriter(
            folder / "tensorboard" / run, purge_step=done + bool(done), flush_secs=10
        )
        table = "".join(f"| {name} | {value} |\n" for name, value in options.items() if value is not None)
        self._writer.add_text("options", f"| Option | Value |\n| --- | --- |\n{table}", done + bool(done))

    def log(self, step: int, scalars: dict[str, float]) -> None:
        for name, value in scalars.items():
            self._writer.add_scalar(name, value, step)

    def close(self, failed: bool) -> None:
        self._writer.close()


class _Wandb:
    """It cannot take a step back, so one that is taken again keeps its first figures."""

    def __init__(self, folder: Path, run: str, done: int, options: Mapping[str, Any]) -> None:
        import wandb

        self._run = wandb.init(
            id=run,
            resume="allow",
            dir=os.environ.get("WANDB_DIR", folder),
            project=os.environ.get("WANDB_PROJECT", "ruda-compile"),
            name=os.environ.get("WANDB_NAME", folder.resolve().name),
            settings=wandb.Settings(console="off"),
        )
        self._run.config.update(dict(options), allow_val_change=True)
        self._next: int = self._run.step
        # Offline, there is no server to say how far the run has come.
        self._mark = folder / "wandb" / f"next-step-{run}" if self._run.offline else None
        if self._mark is not None:
            self._mark.parent.mkdir(exist_ok=True)
            with suppress(FileNotFoundError, ValueError):
                self._next = int(self._mark.read_text())

    def log(self, step: int, scalars: dict[str, float]) -> None:
        if step >= self._next:
            self._run.log(scalars, step=step, commit=True)
            if self._mark is not None:
                self._mark.write_text(str(step + 1))

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


# Each name is also that of its package, and of the extra that installs it.
TRACKERS: dict[str, Callable[..., _Tracker]] = {"tensorboard": _TensorBoard, "wandb": _Wandb}


def require_installed(names: Sequence[str]) -> None:
    if lacking := [name for name in names if importlib.util.find_spec(name) is None]:
        raise UsageError(
            f"--report-to needs {' and '.join(lacking)}. Run "
            f"pip install 'ruda-compile[{','.join(lacking)}]', or give --report-to none."
        )


class Trackers:
    """One that cannot start stops the run. One that fails later is dropped, as the weights matter more."""

    def __init__(self) -> None:
        self._open: dict[str, _Tracker] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        for name, tracker in self._open.items():
            try:
                tracker.close(failed=kind is not None)
            except Exception as error:
                say(f"{name} may lack the last steps: {error}")

    def start(
        self, names: Sequence[str], folder: Path, run: str, done: int, options: Mapping[str, Any]
    ) -> None:
        for name in names:
            with explained(f"Cannot report to {name}", "Set it up, or give --report-to none."):
                self._open[name] = TRACKERS[name](folder, run, done, options)

    def log(self, facts: Mapping[str, Any]) -> None:
        for name, tracker in list(self._open.items()):
            try:
                tracker.log(facts["step"], dict(_scalars(facts)))
            except Exception as error:
                say(f"The run goes on without {name}, which failed: {error}")
                del self._open[name]


def _scalars(facts: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    for key, value in facts.items():
        if key == "terms":
            yield from ((f"terms/{name}", mean) for name, mean in value.items())
        elif key == "expert_load":
            yield from (
                (f"expert_load_{end}/{layer}", own[end]) for layer, own in value.items() for end in own
            )
        elif key not in _UNCHARTED:
            yield key.replace("_", "/", 1) if key.startswith("eval_") else f"train/{key}", float(value)
