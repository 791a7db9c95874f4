"""The launcher: what a rank finds, what comes back, and that nothing outlives it."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
import torch.distributed as dist

from ruda_compile.distributed.launch import RankError, launch
from ruda_compile.errors import BatchError, CommunicationError, MeshError
from tests import ROOT


def sum_over_ranks(offset):
    total = torch.tensor([dist.get_rank() + offset])
    dist.all_reduce(total)
    return int(os.environ["LOCAL_RANK"]), total


def test_results_come_back_in_rank_order():
    results = launch(sum_over_ranks, 3, 10)
    assert [(rank, total.item()) for rank, total in results] == [(0, 33), (1, 33), (2, 33)]


@pytest.mark.slow
def test_ranks_are_not_forked_on_a_machine_with_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(os, "fork", lambda: pytest.fail("forked"))
    assert [total.item() for _, total in launch(sum_over_ranks, 2, 0, disposable=True)] == [1, 1]


def thread_settings():
    return torch.get_num_threads(), int(os.environ["OMP_NUM_THREADS"])


def test_cores_are_split_unless_the_user_chose(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(5)))
    assert launch(thread_settings, 2) == [(2, 2)] * 2
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert launch(thread_settings, 1) == [(1, 1)]


def read_variable(name):
    return os.environ.get(name)


def test_ranks_see_the_environment_of_each_launch(monkeypatch):
    monkeypatch.setenv("RUDA_TEST_VALUE", "first")
    assert launch(read_variable, 1, "RUDA_TEST_VALUE") == ["first"]
    monkeypatch.delenv("RUDA_TEST_VALUE")
    assert launch(read_variable, 1, "RUDA_TEST_VALUE") == [None]


def listening_addresses():
    dist.barrier(dist.new_group())
    return [link.laddr.ip for link in psutil.Process().net_connections() if link.status == psutil.CONN_LISTEN]


def test_ranks_listen_on_loopback_only():
    first, second = launch(listening_addresses, 2)
    assert first
    assert set(first + second) <= {"127.0.0.1", "::1"}


def fail_on_rank_one(how):
    if dist.get_rank() == 1:
        if how == "bug":
            raise ValueError("the first cause")
        if how == "refusal":
            raise BatchError("the first cause")
        if how == "exit":
            os._exit(3)
        os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier()


@pytest.mark.parametrize(
    ("how", "kind", "message"),
    [
        ("bug", RankError, r"(?s)^rank 1 failed.*fail_on_rank_one.*ValueError: the first cause$"),
        ("refusal", BatchError, r"^the first cause\nOn rank 1"),
        ("exit", RankError, "^rank 1 exited with status 3"),
        ("kill", RankError, "^rank 1 was killed"),
    ],
)
def test_the_first_cause_is_raised(how, kind, message):
    with pytest.raises(kind, match=message):
        launch(fail_on_rank_one, 2, how)


def report_an_echo_first():
    dist.barrier()
    if dist.get_rank() == 0:
        raise CommunicationError("a peer failed")
    time.sleep(0.02)
    raise BatchError("the first cause")


def test_a_cause_beats_its_earlier_echo():
    with pytest.raises(BatchError):
        launch(report_an_echo_first, 2)


def test_no_ranks_is_refused():
    with pytest.raises(MeshError, match="at least one"):
        launch(thread_settings, 0)


_WAITING_JOB = """
import os, subprocess, time
from ruda_compile.distributed.launch import launch

def wait_with_a_child():
    child = subprocess.Popen(["sleep", "600"])
    os.write(1, f"{os.getpid()} {child.pid}\\n".encode())
    time.sleep(600)

launch(wait_with_a_child, 2, disposable=True)
"""


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=lambda ending: ending.name)
def test_no_process_outlives_the_launcher(ending):
    # A shell starts background jobs with SIGINT ignored, and Python would inherit that.
    script = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + _WAITING_JOB
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, stdout=subprocess.PIPE) as launcher:
        descendants = [
            psutil.Process(int(pid)) for _ in range(2) for pid in launcher.stdout.readline().split()
        ]
        launcher.send_signal(ending)
        assert launcher.wait(60) != 0
        launcher.communicate(timeout=60)  # the pipe closes when its last holder is gone
    psutil.wait_procs(descendants, timeout=1)
    assert len(descendants) == 4
    assert not any(map(is_running, descendants))
