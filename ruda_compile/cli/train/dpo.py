"""`--task dpo`: its objective, and its reference, which is the model before the first step.

The reference's log-probabilities are computed ahead, so a step holds and runs only one model.
"""

import json
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ruda_compile import DPO, LossTerms, Program
from ruda_compile.cli.data.preferences import PLACES, PreferenceRows
from ruda_compile.cli.data.rows import Batch, Rows
from ruda_compile.cli.progress import is_first_rank, say
from ruda_compile.cli.train.counters import COUNTER, add_counter
from ruda_compile.cli.train.run_folder import REFERENCE_NAME, RunFolder
from ruda_compile.distributed.control import connect, on_every_rank
from ruda_compile.errors import RudaError, UsageError
from ruda_compile.objectives.preferences import REFERENCE_LOG_PROBS, SIDES, pair_log_probs

_SECONDS_BETWEEN_LINES = 10
# What another mesh or device may change in a log-probability.
_ROUNDING = {"fp32": 1e-4, "bf16": 2e-2}


@dataclass(frozen=True)
class RecordingDPO(DPO):
    """Leaves each pair's log-probabilities in the model's counter, at the pair's place in the step."""

    def __call__(self, model: Any, batch: Mapping[str, Any]) -> LossTerms:
        policy = pair_log_probs(model, batch)
        model.get_buffer(COUNTER).index_add_(0, batch[PLACES], policy.detach())
        return self.loss(policy, batch[REFERENCE_LOG_PROBS])


def add_pair_counter(model: torch.nn.Module, pairs: int) -> None:
    add_counter(model, torch.zeros(pairs, len(SIDES)))


def log_ratios(program: Program, rows: Rows, chosen: np.ndarray) -> np.ndarray:
    """[pairs, 2]: the policy's log-probabilities less the reference's, in the latest run of these rows."""
    assert isinstance(rows, PreferenceRows)
    ratios: np.ndarray = _recorded(program, len(chosen)) - rows.reference[chosen]
    return ratios


def reward_facts(ratios: np.ndarray, beta: float) -> dict[str, float]:
    chosen, rejected = beta * ratios.astype(np.float64).T
    return {
        "reward_chosen": float(chosen.mean()),
        "reward_rejected": float(rejected.mean()),
        "reward_margin": float((chosen - rejected).mean()),
        "reward_accuracy": float((chosen > rejected).mean()),
    }


class Reference:
    """To be used while the program has its first weights. Every method is collective.

    `run` runs micro-batches without gradients, and `deal` gives this rank's for some rows.
    """

    def __init__(
        self,
        program: Program,
        run: Callable[[list[Batch]], object],
        deal: Callable[[Rows, np.ndarray], list[Batch]],
    ) -> None:
        self._program, self._run, self._deal = program, run, deal
        self._tables: dict[str, np.ndarray] = {}

    @cached_property
    def fingerprint(self) -> list[float]:
        """The log-probabilities of two fixed sequences."""
        sides = {"chosen": torch.arange(1, 9)[None], "rejected": torch.arange(7, 0, -1)[None]}
        batch = {f"{side}_{kind}": tokens for side, tokens in sides.items() for kind in ("ids", "labels")}
        batch |= {REFERENCE_LOG_PROBS: torch.zeros(1, len(SIDES)), PLACES: torch.arange(1)}
        self._run([batch] if connect().rank == 0 else [])
        return list(map(float, _recorded(self._program, 1)[0]))

    def require_same(self, fingerprint: list[float], precision: str) -> None:
        """A base has a digest, but an `--adapter`, random weights and a function's have none."""
        if not np.allclose(self.fingerprint, fingerprint, rtol=_ROUNDING[precision], atol=0):
            raise on_every_rank(
                UsageError(
                    "The model that the run began from, which is its reference, has changed. Give --model "
                    "and --adapter the same weights as then."
                )
            )

    def fill(
        self, rows: Rows, batches: list[np.ndarray], out: RunFolder | None = None, run: str = ""
    ) -> None:
        """Give those of these rows their reference that the file of this `run` in `out` lacks."""
        assert isinstance(rows, PreferenceRows)
        known = self._tables[digest] if (digest := rows.digest()) in self._tables else _read(out, run, rows)
        self._tables[digest], said = known, time.monotonic()
        lacking = [chosen for chosen in batches if np.isnan(known[chosen]).any()]
        if lacking:
            say(f"Computing the reference's log-probabilities of {sum(map(len, lacking)):,} pairs.")
        for done, chosen in enumerate(lacking, 1):
            self._run(self._deal(rows, chosen))
            known[chosen] = _recorded(self._program, len(chosen))
            if not np.isfinite(known[chosen]).all():
                raise on_every_rank(
                    RudaError("The first weights give a pair no finite log-probability. Check --model.")
                )
            if time.monotonic() - said > _SECONDS_BETWEEN_LINES:
                say(f"Reference: {done:,} of {len(lacking):,} batches.")
                said = time.monotonic()
        rows.reference = np.nan_to_num(known)
        if lacking and out is not None and is_first_rank():
            tables = {
                key: [None if each != each else each for each in own.ravel().tolist()]
                for key, own in self._tables.items()
            }
            with suppress(OSError):  # it only saves a resumed run some time
                out.replace_log(
                    REFERENCE_NAME, json.dumps({"run": run, "log_probs": _stored(out, run) | tables})
                )


def _recorded(program: Program, pairs: int) -> np.ndarray:
    return program.get_buffer(COUNTER)[:pairs].cpu().numpy().copy()


def _stored(out: RunFolder, run: str) -> dict[str, Any]:
    with suppress(OSError, ValueError, LookupError, TypeError):
        if (content := json.loads((out.path / REFERENCE_NAME).read_bytes()))["run"] == run:
            return dict(content["log_probs"])
    return {}


def _read(out: RunFolder | None, run: str, rows: Rows) -> np.ndarray:
    """Rank 0's, so that all ranks lack the same rows. NaN stands for those."""
    known, control = np.full((len(rows), len(SIDES)), np.nan, np.float32), connect()

    def read() -> tuple[None, None]:
        if out is not None and control.rank == 0:
            with suppress(ValueError, LookupError, TypeError):
                known[:] = np.array(_stored(out, run)[rows.digest()], np.float32).reshape(known.shape)
        return None, None

    control.agree("reading the reference", read)
    return control.broadcast(torch.from_numpy(known)).numpy()
