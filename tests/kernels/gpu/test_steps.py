"""Whole steps on the GPU targets. Without a GPU they run in Triton's interpreter and the CUDA emulator."""

import copy
import math
import os
import warnings
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ruda_compile as rc
from ruda_compile.distributed.transport import Collectives
from tests.eager import assert_as_close_as_eager_bf16, assert_matches_eager
from tests.kernels.gpu.cuda_emulator import emulated_cuda
from tests.models import Regressor, causal_model, feature_batch, token_batch
from tests.program import test_value_checks as checks

GPUS = torch.cuda.device_count()
needs_gpu = pytest.mark.skipif(not GPUS, reason="needs a GPU")
slow_without_gpu = [] if GPUS else [pytest.mark.slow]
targets = pytest.mark.parametrize("target", ["triton", "cuda"])


@contextmanager
def gpu_or_stand_in():
    with (
        mock.patch.dict(os.environ, TRITON_INTERPRET="0" if GPUS else "1"),
        nullcontext() if GPUS else emulated_cuda(),
    ):
        yield


def two_steps(kind, target, data, expert):
    """The second step has other lengths, and an empty rank."""
    model, world, rank = causal_model(kind), data * expert, dist.get_rank()
    with gpu_or_stand_in():
        program = rc.compile(model, token_batch(2, 8), mesh=rc.Mesh(data, expert), target=target)
        optimizers = [rc.AdamW(program, eps=1e-4), torch.optim.AdamW(model.parameters(), eps=1e-4)]
        for step in range(2):
            rows = [0 if step and at == 1 else 2 + at % 2 for at in range(world)]
            batches = [
                token_batch(rows[at], 5 + 3 * step + at, at, [None, "right"][step]) for at in range(world)
            ]
            assert_matches_eager(program, program.step(batches[rank]), model, batches)
            norm = program.clip_grad_norm_(0.5).cpu()
            torch.testing.assert_close(norm, torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        torch.testing.assert_close(program.full_state_dict(), dict(model.state_dict()), rtol=0, atol=1e-5)
    assert not program.report().aten_operators
    return type(program._shards.ranks.groups["all"]).__name__


@targets
def test_two_rank_moe_steps_match_eager(ranks, target):
    transport = "Collectives" if GPUS > 1 else "Lockstep"
    assert ranks.run(2, two_steps, "qwen3_moe", target, 1, 2) == [transport] * 2


@pytest.mark.parametrize(
    "target", [pytest.param(name, marks=slow_without_gpu) for name in ("triton", "cuda")]
)
@pytest.mark.parametrize(("kind", "data"), [("llama", 2), ("gpt2", 1), ("deepseek_v3", 1)])
def test_other_models_match_eager(ranks, kind, data, target):
    ranks.run(data, two_steps, kind, target, data, 1)


@pytest.mark.skipif(GPUS < 2, reason="needs several GPUs")
@targets
def test_every_gpu_over_nccl(ranks, target):
    for mesh in {(GPUS, 1), (2, 2) if GPUS >= 4 else (1, 2)}:
        assert set(ranks.run(math.prod(mesh), two_steps, "qwen3_moe", target, *mesh)) == {"Collectives"}


@pytest.mark.parametrize("target", [pytest.param("triton", marks=slow_without_gpu), "cuda"])
@pytest.mark.parametrize("kind", ["llama", pytest.param("qwen3_moe", marks=slow_without_gpu)])
def test_bf16_is_as_close_to_fp32_as_eager_bf16(kind, target):
    model = causal_model(kind, **({"num_experts_per_tok": 6} if kind == "qwen3_moe" else {}))
    with gpu_or_stand_in():
        program = rc.compile(model, token_batch(2, 8), target=target, precision="bf16")
        assert_as_close_as_eager_bf16(program, model, token_batch(3, 9, padding="right"))


@targets
def test_an_index_out_of_range_raises(target):
    model, good = checks.Picking(checks.gathering), checks.batch(0, 3, 2)
    with gpu_or_stand_in():
        program = rc.compile(model, good, target=target)
        with pytest.raises(rc.RudaError, match="outside 0 to 3"):
            program.step(checks.batch(0, 4))
        assert_matches_eager(program, program.step(good), model, [good])


@targets
def test_dropout_repeats_the_cpu_targets_draws(target):
    model = Regressor()
    model.body.insert(2, torch.nn.Dropout(0.5))
    results = []
    for name in ("cpu", target):
        with gpu_or_stand_in():
            program = rc.compile(copy.deepcopy(model), feature_batch(9), target=name)
            torch.manual_seed(1)
            program.step(feature_batch(9))
            results.append(program.full_gradients())
    torch.testing.assert_close(*results)


@needs_gpu
@targets
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_a_step_never_waits_for_the_gpu_and_a_new_length_builds_nothing(kind, target, tmp_path, monkeypatch):
    program = rc.compile(causal_model(kind, head_dim=16), token_batch(2, 8), target=target, precision="bf16")
    optimizer = rc.AdamW(program)

    def train(rows, length):
        for padding in (None, "right"):
            program.step([token_batch(rows, length, padding=padding)] * 2)
            program.clip_grad_norm_(1.0)
            optimizer.step()
            optimizer.zero_grad()

    train(2, 8)
    for variable in ("RUDA_CACHE_DIR", "TRITON_CACHE_DIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        for sizes in [(1, 16), (3, 33), (16, 2)]:
            train(*sizes)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def over_nccl_alone():
    """One GPU cannot be shared, so NCCL is given a group of one in place of the shortcut for it."""
    model, batch = causal_model("qwen3_moe"), token_batch(3, 9)
    program = rc.compile(model, batch, target="triton")
    transport = Collectives(dist.new_group(backend="nccl"), program._shards.kernels)
    program._shards.ranks.groups.update(all=transport, data=transport, expert=transport)
    assert_matches_eager(program, program.step([batch, batch]), model, [batch, batch])
    for count in (5, 0):
        rows = torch.randn(count, 3, device="cuda")
        assert torch.equal(transport.all_to_all(rows, [count], [count])(), rows)


@needs_gpu
def test_the_nccl_calls_run(ranks):
    ranks.run(1, over_nccl_alone)
