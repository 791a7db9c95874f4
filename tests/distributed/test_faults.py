"""A rank that raises, dies or stalls makes the others raise soon, and say what happened."""

import math
import os
import re
import signal
import time
import uuid
from multiprocessing.connection import wait

import psutil
import pytest
import torch
import torch.distributed as dist

import ruda_compile as rc
from ruda_compile.compiler.compiler import Compiler
from ruda_compile.distributed.faults.waits import DeviceQueue
from ruda_compile.distributed.launch import launch
from ruda_compile.errors import CommunicationError, MeshError
from ruda_compile.runtime.shards import Shards
from ruda_compile.toolchain.cache import cached_file
from tests.distributed.like_nccl import fail_like_nccl
from tests.eager import assert_matches_eager
from tests.models import Regressor, causal_model, feature_batch, token_batch
from tests.pool import process_context

PROMPT_SECONDS = 30
BACKENDS = ["gloo", "like NCCL"]


def before(patch, owner, method, action):
    original = getattr(owner, method)
    patch.setattr(owner, method, lambda *args, **options: (action(), original(*args, **options))[1])


def step_with_fault(fault, backend, timeout=math.inf, mesh=None):
    """The last rank meets the fault between its forward and its first reduction."""
    program = rc.compile(Regressor(), feature_batch(2), timeout=timeout, mesh=mesh)
    with pytest.MonkeyPatch.context() as patch:
        if backend == "like NCCL" and not torch.cuda.is_available():
            fail_like_nccl(program, patch)
        if dist.get_rank() == dist.get_world_size() - 1:
            before(patch, Shards, "reduce", fault)
        began = time.monotonic()
        with pytest.raises((CommunicationError, MemoryError)) as caught:
            program.step(feature_batch(2))
    assert time.monotonic() - began < PROMPT_SECONDS
    return program, str(caught.value)


def assert_a_new_program_works():
    program, batches = rc.compile(Regressor(), feature_batch(2)), [feature_batch(2)] * dist.get_world_size()
    assert_matches_eager(program, program.step(batches[0]), Regressor(), batches)


def run_out_of_memory():
    raise MemoryError("out of memory")


def raise_and_catch(backend):
    program, message = step_with_fault(run_out_of_memory, backend)
    with pytest.raises(CommunicationError, match=r"rank 2 raised MemoryError.*compile again"):
        program.step(feature_batch(2))
    assert_a_new_program_works()
    return message


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_rank_that_raises_and_catches_stops_the_others(ranks, backend):
    *others, own = ranks.run(3, raise_and_catch, backend)
    assert own == "out of memory"
    for message in others:
        assert message.startswith("rank 2 raised MemoryError: out of memory.")
        assert "of group 'all' (ranks 0, 1, 2)" in message


def raise_in_inference():
    model, batch = causal_model("llama", num_hidden_layers=1), token_batch(2, 6)
    program = rc.compile(model, batch)
    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank():
            before(patch, Shards, "gather", run_out_of_memory)
        with pytest.raises((CommunicationError, MemoryError)) as caught:
            program.generate(batch["input_ids"], max_new_tokens=2)
    dist.barrier()
    assert_a_new_program_works()
    return str(caught.value)


def test_a_rank_that_raises_in_inference_stops_the_others(ranks):
    assert ranks.run(2, raise_in_inference)[0].startswith("rank 1 raised MemoryError: out of memory.")


def stall(backend):
    # Rank 2 stays stuck until both others have given up.
    waits = [lambda: dist.barrier()]
    _, message = step_with_fault(lambda: waits and waits.pop()(), backend, timeout=1)
    if waits:
        dist.barrier()
    assert_a_new_program_works()
    return message


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_stalled_rank_is_named_after_the_timeout(ranks, backend):
    for message in ranks.run(3, stall, backend):
        assert message.startswith(
            "rank 2 stalled, and kept the others waiting for longer than the timeout of 1 s"
        )


def stall_in_the_loader():
    def window():
        if dist.get_rank():
            dist.barrier()
        yield feature_batch(2)

    program = rc.compile(Regressor(), feature_batch(2), timeout=1)
    with pytest.raises(CommunicationError, match=r"^rank 1 stalled"):
        program.step(window())
    if dist.get_rank() == 0:
        dist.barrier()
    assert_a_new_program_works()


def test_a_stuck_data_loader_is_a_stall(ranks):
    ranks.run(2, stall_in_the_loader)


def compile_slowly():
    program = rc.compile(Regressor(), feature_batch(2), timeout=1)
    batch, delays = feature_batch(2), []
    with pytest.MonkeyPatch.context() as patch:
        before(patch, Compiler, "_trace", lambda: delays.append(time.sleep(3)))
        if dist.get_rank():
            program.eval()
        loss = program.step(batch)
    if dist.get_rank():  # a kernel that is built at its first use, such as the optimizer's
        cached_file([uuid.uuid4().hex], ".txt", lambda path: (time.sleep(3), path.write_text("built")))
    assert_matches_eager(program, loss, Regressor(), [batch] * 2)
    assert_a_new_program_works()
    return len(delays)


def test_one_rank_may_compile_for_longer_than_the_timeout(ranks):
    assert ranks.run(2, compile_slowly) == [0, 1]


def compile_slowly_in_mid_step():
    program, batch = rc.compile(Regressor(), feature_batch(2), timeout=1), feature_batch(2)
    builds = [lambda: cached_file([uuid.uuid4().hex], ".txt", lambda path: (time.sleep(3), path.touch()))]
    with pytest.MonkeyPatch.context() as patch:
        fail_like_nccl(program, patch)
        if dist.get_rank():
            before(patch, Shards, "reduce", lambda: builds and builds.pop()())
        loss = program.step(batch)
    assert_matches_eager(program, loss, Regressor(), [batch] * 2)
    return len(builds)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it stands in for NCCL")
def test_a_queued_collective_waits_for_a_rank_that_builds_a_kernel(ranks):
    assert ranks.run(2, compile_slowly_in_mid_step) == [1, 0]


def test_a_sum_that_the_device_reaches_after_a_fault_is_nan():
    queue = DeviceQueue()
    assert queue.vouch_for(torch.tensor([3.0])) == 3
    queue.taint()
    assert queue.vouch_for(torch.tensor([3.0])).isnan()


def end_this_rank(how):
    return {
        "exit": lambda: os._exit(0),
        "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    }[how]


def unsupervised_rank(rank, store, how, backend, mesh, connection):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=3)
    connection.send(step_with_fault(end_this_rank(how), backend, 2 if how == "freeze" else math.inf, mesh)[1])


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ("kill", "rank 2 exited or was killed"),
        pytest.param("exit", "rank 2 exited or was killed", marks=pytest.mark.slow),
        pytest.param("freeze", "rank 2 stalled", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize(
    ("backend", "axis"),
    [
        *((backend, "data") for backend in BACKENDS),
        *(pytest.param("gloo", axis, marks=pytest.mark.slow) for axis in ("context", "pipeline")),
    ],
)
def test_the_others_raise_and_can_exit_when_a_rank_is_gone(tmp_path, how, cause, backend, axis):
    """No launcher watches these ranks, as when they are on different machines."""
    context, mesh = process_context(), rc.Mesh(**{axis: 3})
    pipes = [context.Pipe() for _ in range(3)]
    processes = [
        context.Process(target=unsupervised_rank, args=(rank, tmp_path / "store", how, backend, mesh, theirs))
        for rank, (_, theirs) in enumerate(pipes)
    ]
    try:
        for process in processes:
            process.start()
        for process, (ours, _) in zip(processes[:2], pipes, strict=False):
            assert ours in wait([ours, process.sentinel], 300)
            message = ours.recv()
            assert message.startswith(cause)
            assert axis != "data" or re.search("(reduce-scatter|all-gather) of group 'all'", message)
            process.join(PROMPT_SECONDS)
            assert process.exitcode == 0
    finally:
        for process in processes:
            process.kill()
            process.join()


def disagreements():
    rank, batch = dist.get_rank(), feature_batch(2)
    narrower, other_epsilon = Regressor(), Regressor()
    narrower.unused = torch.nn.Linear(3, 2 - rank)
    other_epsilon.body[1].eps *= 1 + rank
    for model, options, subject in [
        (narrower, {}, r"model parameters, at unused\.weight \(\[1, 3\].* against \[2, 3\]"),
        (other_epsilon, {}, r"model's module body\.1 .*eps=2e-05.* against .*eps=1e-05"),
        (causal_model("llama", attention_dropout=rank / 2), {}, "setting attention_dropout of the model"),
        (Regressor(), {"precision": ["fp32", "bf16"][rank]}, r"precision \(bf16 against fp32\)"),
        (Regressor(), {"memory_budget": [None, 2**30][rank]}, "memory budget"),
        (causal_model("llama"), {"objective": rc.CausalLM(label_smoothing=rank / 10)}, "objective"),
    ]:
        with pytest.raises(MeshError, match=f"rank 1 and rank 0 disagree on the {subject}"):
            rc.compile(model, batch, **options)
    with pytest.raises(rc.RudaError, match="rank 1: timeout is 0"):
        rc.compile(Regressor(), batch, timeout=1 - rank)
    assert_a_new_program_works()


def test_the_first_difference_between_ranks_is_named(ranks):
    ranks.run(2, disagreements)


def spoiled_batches(good):
    tokens, labels = good["input_ids"], good["labels"]
    weights = torch.ones(labels.shape)
    return [
        ({"labels": torch.full_like(labels, -1)}, "labels gives -1"),
        ({"labels": torch.full_like(labels, 99).int()}, "labels gives 99"),
        ({"input_ids": tokens + 2**40}, "input_ids gives 10995116"),
        ({"input_ids": None}, "it lacks input_ids"),
        ({"labels": None, "label": labels}, "it lacks labels; it adds label"),
        ({"input_ids": tokens.float()}, "input_ids is torch.float32, not torch.int64"),
        ({"labels": labels + 0.5}, "labels are torch.float32"),
        ({"labels": labels[:, :-1]}, r"labels \[2, 5\]"),
        ({"labels": labels[:1]}, r"labels \[1, 6\]"),
        ({"attention_mask": good["attention_mask"][:, :-2]}, r"attention_mask \[2, 4\]"),
        ({"attention_mask": good["attention_mask"].repeat(1, 2)}, r"attention_mask \[2, 12\]"),
        ({"input_ids": tokens.to("meta")}, "'input_ids' is a meta"),
        ({"cu_seqlens": torch.tensor([0, 9, 4, 12])}, "cu_seqlens"),
        ({"cu_seqlens": torch.tensor([0, 4, 99])}, "cu_seqlens"),
        ({"loss_weights": -weights}, "loss_weights"),
        ({"loss_weights": weights * torch.nan}, "loss_weights"),
        ({"loss_weights": weights * torch.inf}, "loss_weights"),
        ({"loss_weights": weights[:, 1:]}, "loss_weights"),
    ]


def bad_batches_after_a_good_step():
    model, rank = causal_model("llama", num_hidden_layers=1), dist.get_rank()
    good = token_batch(2, 6, rank)
    program = rc.compile(model, good)
    program.step(good)
    state = [(shard.detach().clone(), shard.grad.clone()) for shard in program.parameters()]
    for changes, cause in spoiled_batches(good):
        bad = {key: value for key, value in (good | changes).items() if value is not None}
        with pytest.raises(rc.RudaError, match=f"(?s)^rank 1: .*{cause}"):
            program.step([good, bad] if rank else good)
    torch.testing.assert_close([(shard, shard.grad) for shard in program.parameters()], state, rtol=0, atol=0)
    program.zero_grad()
    assert_matches_eager(program, program.step(good), model, [token_batch(2, 6, 0), token_batch(2, 6, 1)])


def test_each_kind_of_bad_batch_is_named_and_leaves_the_gradients(ranks):
    ranks.run(2, bad_batches_after_a_good_step)


def addresses_after_a_step():
    rc.compile(Regressor(), feature_batch(2)).step(feature_batch(2))
    return {link.laddr.ip for link in psutil.Process().net_connections()}


@pytest.mark.slow
def test_a_programs_own_groups_stay_on_loopback():
    assert set() < set.union(*launch(addresses_after_a_step, 2)) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
