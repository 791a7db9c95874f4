"""When ranks use NCCL, and what they do when it fails. gloo stands in for it."""

import math
import os
import threading
import warnings
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import ruda_compile as rc
from ruda_compile.distributed import control
from ruda_compile.distributed.faults import waits
from ruda_compile.distributed.groups import _backend
from ruda_compile.errors import CommunicationError
from ruda_compile.runtime.shards import Shards
from ruda_compile.toolchain.in_flight import await_collectives
from tests.distributed.like_nccl import fail_like_nccl
from tests.distributed.test_faults import assert_a_new_program_works, before
from tests.kernels.gpu.pretend_device import GPU, pretend_gpu
from tests.models import Regressor, feature_batch

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="it stands in for NCCL")


def choose_backend(gpus, builds_with_nccl):
    rank = dist.get_rank()
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True, action="always") as seen:
        patch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid=gpus[rank]))
        patch.setattr(dist, "is_nccl_available", lambda: rank in builds_with_nccl)
        return _backend(control.connect(), GPU), [str(warning.message) for warning in seen]


def test_ranks_with_a_gpu_each_use_nccl_and_say_nothing(ranks):
    assert ranks.run(3, choose_backend, "abc", [0, 1, 2]) == [("nccl", [])] * 3


@pytest.mark.parametrize(
    ("gpus", "builds_with_nccl", "reason"),
    [("abb", [0, 1, 2], "ranks 1 and 2 share a GPU"), ("abc", [0, 2], "rank 1 has a build of torch without")],
)
def test_ranks_that_go_through_the_host_say_why_once(ranks, gpus, builds_with_nccl, reason):
    (backend, [message]), *others = ranks.run(3, choose_backend, gpus, builds_with_nccl)

    assert backend == "gloo" and others == [("gloo", [])] * 2
    assert "through host memory" in message and reason in message


def compile_on_one_gpu():
    with pretend_gpu(), warnings.catch_warnings(record=True, action="always") as seen:
        rc.compile(Regressor(), feature_batch(2))
    return [warning.filename for warning in seen if "share a GPU" in str(warning.message)]


def test_the_warning_about_a_shared_gpu_points_at_the_call_of_compile(ranks):
    assert ranks.run(2, compile_on_one_gpu) == [[__file__], []]


def drain_a_collective():
    program, rank = rc.compile(Regressor(), feature_batch(2)), dist.get_rank()
    with pytest.MonkeyPatch.context() as patch:
        fail_like_nccl(program, patch)
        whole, is_pending, polled = torch.full((2,), float(rank)), waits.Queued.is_pending, threading.Event()

        def let_the_peer_join_once_awaited(queued):
            if threading.current_thread() is threading.main_thread() and not polled.is_set():
                polled.set()
                dist.barrier()
            return is_pending(queued)

        if rank:
            dist.barrier()
        else:
            patch.setattr(waits.Queued, "is_pending", let_the_peer_join_once_awaited)
        finish = program._shards.ranks.groups["all"].all_gather([whole])
        await_collectives()
        arrived = whole.tolist()
        finish()
    return arrived


def test_work_that_needs_a_quiet_gpu_waits_for_a_collective_that_nobody_has_finished(ranks):
    assert ranks.run(2, drain_a_collective) == [[0, 1]] * 2


def drain_a_collective_that_a_peer_never_joins():
    program = rc.compile(Regressor(), feature_batch(2), timeout=math.inf)
    place = program._shards.ranks
    with pytest.MonkeyPatch.context() as patch:
        fail_like_nccl(program, patch)
        with pytest.raises((CommunicationError, MemoryError)) as caught, place.control.guarding():
            if place.rank:
                dist.barrier()
                raise MemoryError("out of memory")
            place.groups["all"].all_gather([torch.zeros(2)])
            dist.barrier()
            await_collectives()
    assert_a_new_program_works()
    return str(caught.value)


def test_a_fault_ends_the_wait_for_a_quiet_gpu(ranks):
    assert ranks.run(2, drain_a_collective_that_a_peer_never_joins)[0].startswith("rank 1 raised MemoryError")


def step_with_failure(kind):
    """Rank 0's device fails in a reduction that rank 1, which is alive and well, does not join."""
    program = rc.compile(Regressor(), feature_batch(2), timeout=math.inf)
    with pytest.MonkeyPatch.context() as patch:
        communicator = fail_like_nccl(program, patch)

        def crashed(_):
            raise RuntimeError("CUDA error: an illegal memory access was encountered\nMore advice")

        def fail():
            if dist.get_rank():
                communicator.aborted.wait()
            elif kind == "link":
                communicator.error = "COMM_ERROR"
            else:
                patch.setattr(waits.Queued, "is_pending", crashed)

        before(patch, Shards, "reduce", fail)
        with pytest.raises(CommunicationError) as caught:
            program.step(feature_batch(2))
        communicator.aborted.wait()
    assert_a_new_program_works()
    return str(caught.value)


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("link", "rank 0 lost its connection to group 'all': NCCL failed"),
        ("kernel", "The GPU of rank 0 failed: CUDA error: an illegal memory access was encountered. "),
    ],
)
def test_a_failure_on_the_device_stops_every_rank_with_no_timeout(ranks, kind, cause):
    for message in ranks.run(2, step_with_failure, kind):
        assert message.startswith(cause)


def as_nccl(patch, connect):
    """Makes gloo groups where NCCL's are asked for. The result gets the environment that each was made in."""
    environments, new_group = [], dist.new_group

    def on_gloo(members, timeout, backend, group_desc):
        environments.append(dict(os.environ))
        return new_group(members, timeout, "gloo", group_desc=group_desc)

    patch.setattr(dist, "new_group", on_gloo)
    patch.setattr(control, "_connect", connect)
    patch.setattr(control.connect().watch, "device_groups", [])
    patch.setattr("ruda_compile.distributed.faults.watchdog.nccl_has_failed", lambda group: False)
    patch.setattr(torch.cuda, "current_device", lambda: 0)
    patch.setattr(torch.cuda, "device", lambda _: nullcontext())
    return environments


def set_up_a_group():
    own, connected = control.connect(), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
        environments, ours = as_nccl(patch, connected.append), dict(os.environ)
        group = own.new_group([0, 2], "nccl", "pair")

        assert connected == own.watch.device_groups == ([] if own.rank == 1 else [group])
        assert environments[0]["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "0"
        assert dict(os.environ) == ours


def test_a_group_is_connected_at_once_and_the_users_settings_come_back(ranks):
    ranks.run(3, set_up_a_group)


def fail_to_connect():
    own, released = control.connect(), threading.Event()

    def connect(group):
        dist.barrier(group)
        if own.rank:
            raise RuntimeError("NCCL error: unhandled system error")
        released.wait()

    with pytest.MonkeyPatch.context() as patch, pytest.raises(CommunicationError) as caught:
        as_nccl(patch, connect)
        own.new_group([0, 1], "nccl", "all")
    released.set()
    assert_a_new_program_works()
    return str(caught.value)


def test_a_rank_that_cannot_connect_frees_those_that_wait_for_it(ranks):
    for message in ranks.run(2, fail_to_connect):
        assert message.startswith("rank 1 lost its connection") and "unhandled system error" in message
