"""NCCL's transport on gloo, with NCCL's way of failing.

A collective never notices that a member has gone, and nothing but an abort ends the wait for it. It then
returns as if it had worked. The wait blocks the caller here, as a read from the GPU would there.
"""

import threading
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import torch.distributed as dist

from ruda_compile.distributed import transport


class Communicator:
    """What the watch sees of an NCCL group. `error` is what torch's watchdog has recorded."""

    def __init__(self, group):
        self.group_desc, self.rank, self.error = group.group_desc, group.rank, "SUCCESS"
        self.aborted = threading.Event()
        self.abort = self.aborted.set

    def _get_backend(self, device):
        return SimpleNamespace(get_error=lambda: SimpleNamespace(name=self.error))


class DeafWork:
    def __init__(self, work, aborted):
        self._aborted, self._done = aborted, threading.Event()
        threading.Thread(target=self._run, args=(work,)).start()

    def _run(self, work):
        with suppress(RuntimeError):
            work.wait()
            self._done.set()

    def is_completed(self):
        return self._done.is_set()

    def wait(self):
        while not (self._done.wait(0.01) or self._aborted.is_set()):
            pass


def fail_like_nccl(program, patch):
    ranks = program._shards.ranks
    everyone = ranks.groups["all"].group
    communicator, members = Communicator(everyone), dist.distributed_c10d._world.pg_group_ranks
    patch.setitem(members, communicator, members[everyone])
    patch.setattr(ranks.control.watch, "device_groups", [communicator])
    for name, own in ranks.groups.items():
        if own.size > 1:
            patch.setitem(ranks.groups, name, transport.Collectives(own.group, own.kernels))

    def deaf(start):
        return lambda *args, **options: DeafWork(start(*args, **options), communicator.aborted)

    @contextmanager
    def coalesced(group, real=transport.coalesced):
        with real(group) as joined:
            yield joined
        joined.works = [DeafWork(work, communicator.aborted) for work in joined.works]

    patch.setattr(transport, "coalesced", coalesced)
    for name in ("all_reduce", "all_to_all_single"):
        patch.setattr(dist, name, deaf(getattr(dist, name)))
    return communicator
