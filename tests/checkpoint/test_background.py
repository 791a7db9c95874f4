"""A save in the background holds what it was given, appears by itself, and never fails silently."""

import errno
import os
import shutil
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist

from ruda_compile.checkpoint import background, manifest, receipts
from ruda_compile.errors import CheckpointError, CommunicationError
from tests import ROOT
from tests.checkpoint.support import assert_identical
from tests.checkpoint.test_checkpoints import noisy, noisy_steps, snapshot
from tests.kernels.gpu.pretend_device import pretend_gpu


@contextmanager
def slow_disk():
    """Nothing is written until the block ends."""
    go, write = threading.Event(), background.write_shard
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(background, "write_shard", lambda *args: go.wait() and write(*args))
        try:
            yield
        finally:
            go.set()


def full_disk(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def contents(folder):
    return [shard["sha256"] for shard in manifest.read_manifest(folder).shards]


def train_while_saving(folder):
    (program, optimizer), extra = noisy(), {"rows": [dist.get_rank()]}
    noisy_steps(program, optimizer, 1)
    program.save(folder / "blocking", optimizer, extra)
    with slow_disk(), pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        saving = program.save("run", optimizer, extra, wait=False)
        extra["rows"].append("later")
        noisy_steps(program, optimizer, 2)
        assert not manifest.has_checkpoint(folder / "run")
    eventually(lambda: manifest.has_checkpoint(folder / "run"))
    assert contents(folder / "run") == contents(folder / "blocking")
    assert manifest.read_manifest(folder / "run").extra == {"rows": [0]}
    saving.wait()
    saving.wait()
    assert len(os.listdir(folder / "run")) == 3

    # Another save and a load each finish the one before, even another program's.
    program.save(folder / "smaller", wait=False)
    program.save(folder / "run", optimizer, "first", wait=False)
    noisy_steps(program, optimizer, 1)
    program.save(folder / "run", optimizer, "second", wait=False)
    resumed, its_optimizer = noisy()
    assert resumed.load(folder / "run", its_optimizer) == "second"
    assert_identical(snapshot(resumed, its_optimizer), snapshot(program, optimizer))
    with pytest.raises(CommunicationError, match="rank 1 called save with wait=False"):
        program.save(folder / "run", wait=dist.get_rank() == 0)


def test_it_writes_the_bytes_of_a_blocking_save_while_training_goes_on(ranks, tmp_path):
    ranks.run(2, train_while_saving, tmp_path)


def failures(folder):
    (program, optimizer), rank = noisy(), dist.get_rank()
    program.save(folder / "run", optimizer, "old")
    files = sorted(os.listdir(folder / "run"))
    for failing, operation, by_handle in ((1, "fsync", True), (0, "fsync", False), (0, "replace", True)):
        dist.barrier()
        with pytest.MonkeyPatch.context() as patch:
            if rank == failing:
                patch.setattr(os, operation, full_disk)
            saving = program.save(folder / "run", optimizer, "new", wait=False)
            with pytest.raises(CheckpointError, match=rf"rank {failing}: .*background.*No space left"):
                saving.wait() if by_handle else program.load(folder / "run")
        with pytest.raises(CheckpointError, match="No space left"):
            saving.wait()
        assert sorted(os.listdir(folder / "run")) == files
        assert program.load(folder / "run", optimizer) == "old"
    (own := folder / f"own {rank}").mkdir()
    with pytest.raises(CheckpointError, match="same folder"):
        program.save(own, wait=False).wait()
    assert not manifest.has_checkpoint(own)


def test_a_failure_on_one_rank_raises_on_all_and_keeps_the_last_checkpoint(ranks, tmp_path):
    ranks.run(2, failures, tmp_path)


def test_a_kill_at_any_point_leaves_a_whole_checkpoint(tmp_path, monkeypatch):
    (program, optimizer), folder, moments = noisy(), tmp_path / "run", []

    def copying(operation):
        def run(*args):
            moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))
            return operation(*args)

        return run

    program.save(folder, optimizer, "old")
    with monkeypatch.context() as patch:
        for owner, name in ((background, "write_shard"), (os, "fsync"), (os, "replace"), (os, "unlink")):
            patch.setattr(owner, name, copying(getattr(owner, name)))
        program.save(folder, optimizer, "new", wait=False).wait()
    found = [program.load(moment, optimizer) for moment in moments]
    assert found == sorted(found, reverse=True) and set(found) == {"old", "new"}
    # As if the first moment had been of a new folder.
    for file in moments[0].iterdir():
        if file.suffix != manifest.RECEIPT:
            file.unlink()
    for moment in moments:
        program.save(moment)
        assert len(os.listdir(moment)) == 2


def test_rank_0_outwaits_a_slow_rank_but_not_a_dead_one(tmp_path, monkeypatch):
    monkeypatch.setattr(receipts, "_SILENCE_SECONDS", 0)
    receipt, polls = receipts.Receipt(tmp_path, "shard"), []
    receipt.create()
    with pytest.raises(CheckpointError, match="Nothing was heard of rank 0"):
        receipts.collect([receipt], lambda: True, lambda: False)

    def write_slowly():
        polls.append(receipt.heartbeat() if len(polls) < 3 else receipt.complete({"bytes": 1}))

    assert receipts.collect([receipt], lambda: True, write_slowly) == [{"bytes": 1}]


def save_and_break_the_job(folder):
    program, optimizer = noisy()
    with slow_disk():
        saving = program.save(folder, optimizer, "saved", wait=False)
        with pytest.raises((KeyError, CommunicationError)), program._running():
            if dist.get_rank():
                raise KeyError
            program.full_state_dict()
        with pytest.raises(CommunicationError):
            program.full_state_dict()
    assert noisy()[0].load(folder) == "saved"
    saving.wait()


@pytest.mark.slow
def test_a_save_outlives_a_fault_in_the_training(ranks, tmp_path):
    ranks.run(2, save_and_break_the_job, tmp_path)


SCRIPT = """
import os, sys, threading, time
import torch.distributed as dist
import ruda_compile as rc
from tests.models import Regressor, feature_batch

folder, rank, outcome = sys.argv[1:]
dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=int(rank), world_size=2)
program, fsync = rc.compile(Regressor(), feature_batch(2)), os.fsync

def late(descriptor):
    while threading.main_thread().is_alive():
        time.sleep(0.1)
    time.sleep(int(rank))
    if (rank, outcome) == ("1", "fails"):
        raise OSError(28, "No space left on device")
    fsync(descriptor)

os.fsync = late
program.save(f"{folder}/run", extra="saved", wait=False)
dist.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.parametrize("outcome", ["works", "fails"])
def test_an_exit_finishes_the_save_or_says_that_it_failed(tmp_path, outcome):
    options = {"cwd": ROOT, "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, "stderr": subprocess.PIPE}
    commands = ([sys.executable, "-c", SCRIPT, tmp_path, rank, outcome] for rank in "01")
    processes = [subprocess.Popen(command, text=True, **options) for command in commands]
    try:
        errors = [process.communicate(timeout=300)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [outcome == "fails"] * 2, errors
    if outcome == "works":
        assert manifest.read_manifest(tmp_path / "run").extra == "saved"
    else:
        assert "receipt of rank 1" in errors[0] and "No space left" in errors[1]
        assert os.listdir(tmp_path / "run") == []


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="it emulates a GPU")
def test_the_copy_of_a_gpus_state_is_on_the_host(tmp_path):
    with pretend_gpu():
        program, optimizer = noisy()
        program.save(tmp_path / "blocking", optimizer)
        with slow_disk():
            saving = program.save(tmp_path / "run", optimizer, wait=False)
            assert {each.device.type for each in saving._save.tensors.values()} == {"cpu"}
        saving.wait()
    assert contents(tmp_path / "run") == contents(tmp_path / "blocking")
