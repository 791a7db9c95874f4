"""Fine-tunes a hub model on a text by a plain PyTorch loop, on ranks and then in eager, and compares them.

python -m benchmarks.fine_tune book.txt
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import ruda_compile as rc
from ruda_compile.distributed.launch import launch

_TOLERANCE = 1e-3


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--length", type=int, default=256, help="tokens in each rank's row")
    options = parser.parse_args()
    ids = torch.tensor(AutoTokenizer.from_pretrained(options.model)(options.text.read_text()).input_ids)
    rows = ids[: len(ids) // options.length * options.length].view(-1, options.length)
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    *batches, held_out = rows[order[: (options.steps + 1) * options.ranks]].split(options.ranks)
    print(f"{len(ids):,} tokens, of which {len(batches)} steps take {options.ranks * options.length} each")

    with tempfile.TemporaryDirectory() as folder:
        ours = launch(_on_ranks, options.ranks, options.model, [each.tolist() for each in batches], folder)[0]
        saved = _held_out_loss(_loaded(folder), held_out)
    model = _loaded(options.model)
    before = _held_out_loss(model, held_out)

    def eager_step(rows: Tensor) -> Tensor:
        loss: Tensor = model(input_ids=rows, labels=rows).loss
        loss.backward()
        return loss.detach()

    theirs = _train(model, eager_step, batches)
    after = _held_out_loss(model, held_out)
    print("step  loss      eager     norm      eager")
    for step, (own, other) in enumerate(zip(ours, theirs, strict=True), 1):
        print(f"{step:4}  {own[0]:.6f}  {other[0]:.6f}  {own[1]:.6f}  {other[1]:.6f}")
    gap = max(abs(own[0] - other[0]) for own, other in zip(ours, theirs, strict=True))
    seconds = [statistics.median(step[2] for step in run) for run in (ours, theirs)]
    print(f"Largest difference in loss: {gap:.1e}. Median step: {seconds[0]:.2f} s, eager {seconds[1]:.2f} s")
    print(f"Held-out loss: {before:.6f} at first, {saved:.6f} as saved, {after:.6f} in eager")
    return max(gap, abs(saved - after)) > _TOLERANCE


def _on_ranks(name: str, batches: list[Any], folder: str) -> list[tuple[float, ...]]:
    own = [torch.tensor(rows)[dist.get_rank()][None] for rows in batches]
    program = rc.compile(_loaded(name), {"input_ids": own[0], "labels": own[0]})
    steps = _train(program, lambda rows: program.step({"input_ids": rows, "labels": rows}).global_mean(), own)
    program.save_pretrained(folder)
    return steps


def _train(
    model: nn.Module, step: Callable[[Tensor], Tensor], batches: list[Tensor]
) -> list[tuple[float, ...]]:
    """Each step's loss, gradient norm and seconds."""
    matrices = [each for each in model.parameters() if each.ndim >= 2]
    others = [each for each in model.parameters() if each.ndim < 2]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0.0}]
    optimizer, found = torch.optim.AdamW(groups, lr=1e-4), []
    model.train()
    for rows in batches:
        started = time.perf_counter()
        loss = step(rows)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        found.append((float(loss), float(norm), time.perf_counter() - started))
    return found


def _loaded(name: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def _held_out_loss(model: Any, rows: Tensor) -> float:
    with torch.no_grad():
        return float(model.eval()(input_ids=rows, labels=rows).loss)


if __name__ == "__main__":
    sys.exit(main())
