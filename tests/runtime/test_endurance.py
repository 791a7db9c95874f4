"""A long run of ever different batches settles: nothing more is compiled, and nothing piles up."""

import ctypes
import gc
import random

import psutil
import pytest
import torch.distributed as dist

import ruda_compile as rc
from tests.models import causal_model, token_batch

STEPS, SETTLED = 2000, 400


def footprint(program):
    gc.collect()
    objects = len(gc.get_objects())
    ctypes.CDLL(None).malloc_trim(0)  # that list takes megabytes, which malloc would keep resident
    process = psutil.Process()
    return {
        "sources": len(program.source()),
        "libraries": sum(mapping.path.endswith(".so") for mapping in process.memory_maps()),
        "threads": process.num_threads(),
        "files": process.num_fds(),
        "objects": objects,
        "bytes": process.memory_info().rss,
    }


def long_run():
    model = causal_model("mixtral", num_hidden_layers=1, vocab_size=512)
    program = rc.compile(model, token_batch(2, 8), mesh=rc.Mesh(expert=2))
    optimizer, choices = rc.AdamW(program), random.Random(dist.get_rank())
    program.step([token_batch(6, 64, padding="right")] * 2)  # the largest window sets the level
    for step in range(1, STEPS + 1):
        window = [
            token_batch(choices.randint(0, 6), choices.randint(1, 64), step, choices.choice([None, "right"]))
            for _ in range(choices.choice([1, 1, 2]))
        ]
        assert program.step(window).global_mean().isfinite()
        optimizer.step()
        optimizer.zero_grad()
        if step % SETTLED == 0:
            yield footprint(program)


_stages = long_run()


def next_stage():
    """The run is cut into stages, so that the pool does not take it for a hang on a busy machine."""
    return next(_stages)


@pytest.mark.slow
def test_memory_and_kernels_stay_flat_over_2000_steps_of_varying_shapes(ranks):
    stages = [ranks.run(2, next_stage) for _ in range(STEPS // SETTLED)]
    print(*stages, sep="\n")
    for early, late in zip(stages[0], stages[-1], strict=True):
        # A leak of one object a step, or of 2 KiB, would break these bounds.
        assert late.pop("objects") - early.pop("objects") < (STEPS - SETTLED) / 2
        assert late.pop("bytes") - early.pop("bytes") < 3 * 2**20
        assert late == early
