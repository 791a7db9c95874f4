"""Measures what a step of a T5 with dropout adds to memory at several lengths, beside eager PyTorch."""

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers

import ruda_compile as rc
from benchmarks.results import describe_machine
from benchmarks.storage import status_bytes

_SIZES = {"vocab_size": 512, "d_model": 256, "d_kv": 64, "d_ff": 1024, "num_layers": 2, "num_heads": 4}


def _batch(length: int) -> dict[str, torch.Tensor]:
    tokens = torch.randint(_SIZES["vocab_size"], (1, length))
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens.clone()}


def _measure(compiled: bool, length: int) -> tuple[int, float]:
    """The bytes and the seconds of one step, after a short one."""
    torch.set_num_threads(1)
    config = transformers.T5Config(decoder_start_token_id=0, **_SIZES)
    model = transformers.T5ForConditionalGeneration(config).train()
    step = rc.compile(model, _batch(16)).step if compiled else lambda batch: model(**batch).loss.backward()
    step(_batch(16))
    Path("/proc/self/clear_refs").write_text("5")
    before, began = status_bytes("VmRSS"), time.process_time()
    step(_batch(length))
    return status_bytes("VmHWM") - before, time.process_time() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[1024, 2048, 4096])
    lengths = parser.parse_args().lengths
    print(*describe_machine().values(), sep=", ")
    # A process for each, so that none finds memory that another has freed.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for length in lengths:
            for name, compiled in (("ruda-compile", True), ("eager", False)):
                size, seconds = pool.submit(_measure, compiled, length).result()
                print(
                    f"{length:>7,} tokens  {name:<13}{size / 2**20:>7,.0f} MiB{seconds:>7.1f} s", flush=True
                )


if __name__ == "__main__":
    main()
