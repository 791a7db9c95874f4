"""What a training run shows: a bar on a terminal, plain lines in a log, JSON Lines on request."""

import json
import os
import sys
from pathlib import Path
from typing import Any, Self, TextIO

from tqdm import tqdm

_LOG_LINES = 10


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    """Once for all ranks."""
    if is_first_rank():
        tqdm.write(message, file=sys.stderr)
        sys.stderr.flush()


class Progress:
    """`unheard` becomes true when nothing reads `json_stream` any more."""

    def __init__(self, steps: int, json_stream: TextIO | None) -> None:
        self._steps, self._json_stream = steps, json_stream
        self._bar: Any = None
        self._losses: list[float] = []
        self._tokens: list[int] = []
        self._seconds: list[float] = []
        self._unit, self._eval_loss = "tokens", ""
        self.unheard = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def start(self, done: int, unit: str) -> None:
        self._unit = unit
        if is_first_rank() and sys.stderr.isatty():
            self._bar = tqdm(total=self._steps, initial=done, unit="step", dynamic_ncols=True)

    def record(self, facts: dict[str, Any], seconds: float) -> None:
        """One finished step, as its JSON object."""
        if not is_first_rank():
            return
        step, rate = facts["step"], facts["tokens"] / seconds
        self._losses.append(facts["loss"])
        self._tokens.append(facts["tokens"])
        self._seconds.append(seconds)
        status = f"loss {facts['loss']:.4f}, {rate:,.0f} {self._unit}/s"
        if self._bar is not None:
            self._bar.set_postfix_str(status, refresh=False)
            self._bar.update()
        elif len(self._losses) == 1 or step == self._steps or step % max(1, self._steps // _LOG_LINES) == 0:
            say(f"step {step}/{self._steps}: {status}")
        if "eval_loss" in facts:
            self._eval_loss = f" Evaluation loss {facts['eval_loss']:.4f}."
            counted = f"{facts['eval_tokens']:,} {self._unit}"
            say(f"step {step}: evaluation loss {facts['eval_loss']:.4f} on {counted}")
        self._print_json(facts | {"tokens_per_second": round(rate, 1)})

    def summarise(self, folder: Path) -> None:
        if not is_first_rank():
            return
        summary = f"Saved to {folder}"
        if self._losses:
            # The first step also pays for touching every buffer.
            skipped = min(1, len(self._tokens) - 1)
            rate = sum(self._tokens[skipped:]) / sum(self._seconds[skipped:])
            first, last = self._losses[0], self._losses[-1]
            summary = (
                f"Loss {first:.4f} -> {last:.4f} at {rate:,.0f} {self._unit}/s.{self._eval_loss} {summary}"
            )
        print(summary, file=sys.stdout if self._json_stream is None else sys.stderr)

    def _print_json(self, record: dict[str, Any]) -> None:
        if self._json_stream is None:
            return
        try:
            with tqdm.external_write_mode(self._json_stream):
                print(json.dumps(record), file=self._json_stream, flush=True)
        except BrokenPipeError:
            # Python would flush again on exit, and complain.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._json_stream.fileno())
            self.unheard = True
