"""What a training run shows: a bar on a terminal, plain lines in a log, JSON Lines on request."""

import json
import sys
import time
from pathlib import Path
from typing import Any, Self, TextIO

from tqdm import tqdm

from ruda_compile.errors import RudaError

_LOG_LINES = 10


class Progress:
    def __init__(self, steps: int, *, shown: bool, json_stream: TextIO | None) -> None:
        self._steps, self._shown, self._json_stream = steps, shown, json_stream
        self._bar: Any = None
        self._losses: list[float] = []
        self._tokens: list[int] = []
        self._times: list[float] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def say(self, message: str) -> None:
        if self._shown:
            print(message, file=sys.stderr, flush=True)

    def start(self) -> None:
        if self._shown and sys.stderr.isatty():
            self._bar = tqdm(total=self._steps, unit="step", dynamic_ncols=True)
        self._times.append(time.perf_counter())

    def record(self, loss: float, tokens: int) -> None:
        """One finished step. `tokens` counts its targets over all ranks."""
        self._losses.append(loss)
        self._tokens.append(tokens)
        self._times.append(time.perf_counter())
        if not self._shown:
            return
        step = len(self._losses)
        rate = tokens / (self._times[-1] - self._times[-2])
        status = f"loss {loss:.4f}, {rate:,.0f} tokens/s"
        if self._bar is not None:
            self._bar.set_postfix_str(status, refresh=False)
            self._bar.update()
        elif step in (1, self._steps) or step % max(1, self._steps // _LOG_LINES) == 0:
            self.say(f"step {step}/{self._steps}: {status}")
        self._print_json({"step": step, "loss": loss, "tokens": tokens, "tokens_per_second": round(rate, 1)})

    def summarise(self, folder: Path) -> None:
        if not self._shown:
            return
        # The first step also pays for touching every buffer.
        skipped = min(1, len(self._tokens) - 1)
        rate = sum(self._tokens[skipped:]) / (self._times[-1] - self._times[skipped])
        first, last = self._losses[0], self._losses[-1]
        print(
            f"Loss {first:.4f} -> {last:.4f} at {rate:,.0f} tokens/s. Saved to {folder}",
            file=sys.stdout if self._json_stream is None else sys.stderr,
        )

    def _print_json(self, record: dict[str, float]) -> None:
        if self._json_stream is None:
            return
        try:
            with tqdm.external_write_mode(self._json_stream):
                print(json.dumps(record), file=self._json_stream, flush=True)
        except BrokenPipeError as error:
            raise RudaError(
                "Standard output was closed, so training stopped and nothing was saved."
            ) from error
