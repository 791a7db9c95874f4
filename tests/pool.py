"""Rank processes that all multi-rank tests share, since starting them costs more than most tests."""

import multiprocessing
import os
import pickle
import tempfile
import traceback
import uuid
from multiprocessing.connection import wait

import psutil
import torch
import torch.distributed as dist

_SECONDS_BEFORE_HANG = 300
# The gloo groups of each earlier job stay, and each wakes a hundred times a second.
_MOST_THREADS = 400


class RankPool:
    """`run(world, function, *args)` calls the function on that many real processes, joined by gloo."""

    def __init__(self):
        self._workers = []
        self._folder = tempfile.TemporaryDirectory()
        self._world = self._store = None

    def run(self, world, function, *args):
        context = process_context()
        if world != self._world and self._threads() > _MOST_THREADS:
            self.stop()
        while len(self._workers) < world:
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(len(self._workers), theirs), daemon=True)
            process.start()
            theirs.close()
            self._workers.append((process, ours))
        if world != self._world:
            self._world, self._store = world, os.path.join(self._folder.name, uuid.uuid4().hex)
        pending = [connection for _, connection in self._workers[:world]]
        for connection in pending:
            connection.send_bytes(pickle.dumps((world, self._store, function, args)))
        results = dict.fromkeys(pending)
        try:
            while pending:
                ready = wait(pending, _SECONDS_BEFORE_HANG)
                assert ready, "the ranks hang"
                for connection in ready:
                    failure, results[connection] = pickle.loads(connection.recv_bytes())
                    assert failure is None, failure
                    pending.remove(connection)
        except BaseException:
            self.stop()
            raise
        return list(results.values())

    def _threads(self):
        return sum(psutil.Process(process.pid).num_threads() for process, _ in self._workers)

    def stop(self):
        for process, connection in self._workers:
            process.kill()
            process.join()
            connection.close()
        self._workers, self._world = [], None


def process_context():
    """Forked ranks share one round of imports, but CUDA does not survive a fork."""
    if torch.cuda.device_count():
        return multiprocessing.get_context("spawn")
    multiprocessing.set_forkserver_preload(
        ["ruda_compile.program.api", "transformers.models.llama.modeling_llama", "tests.models"]
    )
    return multiprocessing.get_context("forkserver")


def _serve(rank, connection):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    joined = None
    while True:
        world, store, function, args = pickle.loads(connection.recv_bytes())
        try:
            if store != joined:
                if dist.is_initialized():
                    dist.destroy_process_group()
                dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=world)
                joined = store
            reply = None, function(*args)
        except BaseException:
            reply = f"rank {rank}:\n{traceback.format_exc()}", None
        connection.send_bytes(pickle.dumps(reply))
