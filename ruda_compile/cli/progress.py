"""What a training run shows: a bar on a terminal, plain lines in a log, JSON Lines on request."""

import json
import os
import sys
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self, TextIO

from tqdm import tqdm

_FEWEST_LINES = 10
_MOST_SECONDS_BETWEEN_LINES = 10
_STEPS_FOR_TIME_LEFT = 50

_said: set[str] = set()


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    """Once for all ranks."""
    if is_first_rank():
        _print(message, sys.stderr)


def say_once(message: str) -> None:
    """For what is found each time that a file is read."""
    if message not in _said:
        _said.add(message)
        say(message)


def size_text(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.0f} MiB"


def evaluation_text(facts: dict[str, Any]) -> str:
    step, count = f"step {facts['step']}: " if "step" in facts else "", facts["eval_tokens"]
    accuracy = facts.get("eval_reward_accuracy")
    counted = (
        f"{count:,} targets" if accuracy is None else f"{count:,} pairs, {accuracy:.1%} of them ranked right"
    )
    return f"{step}evaluation loss {facts['eval_loss']:.4f} on {counted}"


def _print(text: str, stream: TextIO) -> bool:
    """False if the reader or the terminal is gone, which must not keep a run from saving."""
    try:
        with tqdm.external_write_mode(stream):
            print(text, file=stream, flush=True)
    except OSError:
        # Python would flush again on exit, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return False
    return True


class Progress:
    """`keep` gets each JSON object. `unheard` becomes true when nothing reads `json_stream` any more."""

    def __init__(self, json_stream: TextIO | None, keep: Callable[[dict[str, Any]], None]) -> None:
        self._json_stream, self._keep = json_stream, keep
        self._bar: Any = None
        self._steps, self._last_line = 0, 0.0
        self._losses: list[float] = []
        self._eval_losses: list[float] = []
        self._tokens: list[int] = []
        self._seconds: list[float] = []
        self._times: deque[float] = deque(maxlen=_STEPS_FOR_TIME_LEFT + 1)
        self.unheard = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def start(self, done: int, steps: int) -> None:
        self._steps = steps
        if is_first_rank() and sys.stderr.isatty():
            self._bar = tqdm(total=steps, initial=done, unit="step", dynamic_ncols=True)

    def record(self, facts: dict[str, Any], seconds: float = 0.0) -> None:
        """A step that took `seconds`, or the evaluation before the first, as its JSON object."""
        if not is_first_rank():
            return
        if "loss" in facts:
            facts = facts | self._timing(facts, seconds)
            self._show(facts)
        if "eval_loss" in facts:
            self._eval_losses.append(facts["eval_loss"])
            say(evaluation_text(facts))
        self._keep(facts)
        if self._json_stream is not None and not _print(json.dumps(facts), self._json_stream):
            self.unheard = True

    def summarise(self, folder: Path) -> None:
        parts = []
        if self._losses:
            # The first step also pays for touching every buffer.
            skipped = min(1, len(self._tokens) - 1)
            rate = sum(self._tokens[skipped:]) / sum(self._seconds[skipped:])
            parts.append(f"Loss {_course(self._losses)} at {rate:,.0f} tokens/s.")
        if self._eval_losses:
            parts.append(f"Evaluation loss {_course(self._eval_losses)}.")
        if is_first_rank():
            _print(" ".join([*parts, f"Saved to {folder}"]), sys.stderr if self._json_stream else sys.stdout)

    def _timing(self, facts: dict[str, Any], seconds: float) -> dict[str, float]:
        self._tokens.append(facts["all_tokens"])
        self._seconds.append(seconds)
        times = self._times
        times.append(time.monotonic())
        # From end to end, so that evaluations and checkpoints count too.
        pace = (times[-1] - times[0]) / (len(times) - 1) if len(times) > 1 else seconds
        return {
            "tokens_per_second": round(facts["all_tokens"] / seconds, 1),
            "seconds_left": round(pace * (self._steps - facts["step"]), 1),
        }

    def _show(self, facts: dict[str, Any]) -> None:
        step, now = facts["step"], time.monotonic()
        self._losses.append(facts["loss"])
        norm = f"norm {facts['grad_norm']:.3g}" if "grad_norm" in facts else "skipped"
        status = (
            f"loss {facts['loss']:.4f}, lr {facts['lr']:.2e}, {norm}, "
            f"{facts['tokens_per_second']:,.0f} tokens/s, memory {size_text(facts['peak_memory'])}"
        )
        is_due = step == self._steps or step % max(1, self._steps // _FEWEST_LINES) == 0
        if self._bar is not None:
            self._bar.set_postfix_str(status, refresh=False)
            self._bar.update()
        elif is_due or len(self._losses) == 1 or now - self._last_line > _MOST_SECONDS_BETWEEN_LINES:
            say(f"step {step}/{self._steps}: {status}, {tqdm.format_interval(facts['seconds_left'])} left")
            self._last_line = now


def _course(losses: list[float]) -> str:
    return " -> ".join(f"{loss:.4f}" for loss in (losses[0], *losses[1:][-1:]))
