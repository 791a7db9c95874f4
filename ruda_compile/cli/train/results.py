"""A run's result: the checks before the first step that it can be written, and writing it."""

import secrets
import shutil
import time
from typing import Any

import torch

from ruda_compile import Program
from ruda_compile.checkpoint.saving import checkpoint_bytes
from ruda_compile.cli.progress import say, size_text
from ruda_compile.cli.train.checkpoints import Checkpoints, on_first_rank
from ruda_compile.cli.train.counters import without_counters
from ruda_compile.cli.train.job import TrainingJob
from ruda_compile.cli.train.run_folder import RunFolder, in_the_way
from ruda_compile.distributed.control import connect
from ruda_compile.errors import UsageError
from ruda_compile.hf.conventions import add_stop_tokens

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# A network file system may take a moment to show one machine what another has written.
_SECONDS_TO_APPEAR = 5


def require_shared(out: RunFolder) -> None:
    """Collective. Each rank writes its own part of a checkpoint."""

    def leave_mark() -> str:
        out.claim()
        (out.path / (name := f".seen-{secrets.token_hex(8)}")).touch()
        return name

    def look() -> tuple[None, bool]:
        deadline = time.monotonic() + _SECONDS_TO_APPEAR
        while not (found := any(out.path.glob(f"{name}*"))) and time.monotonic() < deadline:
            time.sleep(0.1)
        return None, found

    name = on_first_rank(out, leave_mark)
    seen = connect().agree("checking --out", look)[1]
    on_first_rank(out, (out.path / name).unlink)
    if not all(seen):
        raise UsageError(
            f"Rank {seen.index(False)} does not see the --out folder of rank 0, so the run could not be "
            "saved. Give every rank the same folder, on a file system that all machines share."
        )


class Result:
    """Every method is collective."""

    def __init__(self, job: TrainingJob, program: Program, stops: set[int]) -> None:
        self._job, self._out, self._program = job, job.out, program
        is_adapter = bool(getattr(program, "peft_config", None)) and not job.merges
        self._dtype = _DTYPES.get(job.options.export_dtype, None if is_adapter else job.dtype)
        add_stop_tokens(getattr(program, "generation_config", None), stops)

    def check(self, checkpoints: Checkpoints, frozen: bool) -> None:
        """Raise now whatever would keep the checkpoints or the result from being written."""
        out, options, trial = self._out, self._job.options, self._out.path / ".trial"
        on_first_rank(out, lambda: shutil.rmtree(trial, ignore_errors=True))
        try:
            with without_counters(self._program):
                result = self._program.try_save_pretrained(trial, **self._settings())
            names = on_first_rank(out, lambda: [file.name for file in trial.iterdir()])
        finally:
            if connect().rank == 0:
                shutil.rmtree(trial, ignore_errors=True)
        if foreign := on_first_rank(out, lambda: str(out.foreign(names) or "")):
            raise in_the_way(foreign)
        each, present = checkpoint_bytes(self._program, frozen, options.ranks), len(checkpoints.kept)
        due = options.steps > checkpoints.step and options.save_every
        coming = (
            -(-options.steps // options.save_every) - checkpoints.step // options.save_every if due else 0
        )
        # Beside the last few there may be the best, and one that is being written.
        at_end, meanwhile = (min(coming, options.keep_checkpoints + more - present) for more in (1, 2))
        need = max(max(at_end, 0) * each + result, meanwhile * each)
        if need > (free := on_first_rank(out, lambda: shutil.disk_usage(out.path).free)):
            fewer = " or keep fewer with --keep-checkpoints or --save-every 0" * bool(coming)
            raise UsageError(
                f"The run needs {size_text(need)} of disk space in {out.path}, and {size_text(free)} is "
                f"free. The result takes {size_text(result)}, and a checkpoint {size_text(each)}. Make "
                f"room, give --out another folder{fewer}."
            )

    def write(self) -> None:
        if self._dtype == torch.float16 and largest_weight(self._program) > torch.finfo(torch.float16).max:
            say("Some weights are too large for fp16, so the result is saved in fp32.")
            self._dtype = torch.float32
        on_first_rank(self._out, self._out.begin)
        with without_counters(self._program):
            self._program.save_pretrained(self._out.staging, **self._settings())
        on_first_rank(self._out, self._out.finish)

    def _settings(self) -> dict[str, Any]:
        tokenizer = self._job.processor or self._job.tokenizer
        return {"tokenizer": tokenizer, "merge": self._job.merges, "dtype": self._dtype}


def largest_weight(program: Program) -> float:
    """Collective. The largest size of a trained weight on any rank, which is infinite if one is NaN."""

    def own() -> tuple[None, float]:
        pieces: list[Any] = [each.detach() for each in program.parameters() if each.requires_grad]
        ends = [end.double() for each in pieces if each.local.numel() for end in each.local.aminmax()]
        sizes = torch.stack(ends).abs() if ends else torch.zeros(1)
        return None, float(sizes.nan_to_num(torch.inf, torch.inf).max())

    return float(max(connect().agree("checking the weights", own)[1]))
