"""The generated program has no race with a communication stream.

On NCCL a collective runs on its own stream: it happens after all that was queued before its start, and
before all that is queued after its wait. Whatever is queued in between is unordered with it, so must not
write what the collective reads, nor touch what it writes. Memory is compared by address, which also catches
a buffer that is freed early and handed out again. The ranks run NCCL's transport, here on gloo.
"""

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ruda_compile as rc
from ruda_compile.distributed.transport import Collectives
from tests.eager import assert_matches_eager
from tests.models import causal_model, token_batch


def spans(values):
    tensors = [value for value in tree_leaves(values) if isinstance(value, torch.Tensor) and value.numel()]
    lasts = [
        sum((size - 1) * stride for size, stride in zip(t.shape, t.stride(), strict=True)) for t in tensors
    ]
    return [
        (t.data_ptr(), t.data_ptr() + (last + 1) * t.itemsize) for t, last in zip(tensors, lasts, strict=True)
    ]


def overlap(ours, theirs):
    return any(
        start < other_end and other_start < end for start, end in ours for other_start, other_end in theirs
    )


class RaceDetector(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.in_flight, self.races, self.overlapped = {}, [], set()

    def access(self, name, reads, writes):
        for kind, their_reads, their_writes in self.in_flight.values():
            self.overlapped.add((kind, name))
            if overlap(writes, their_reads + their_writes) or overlap(reads, their_writes):
                self.races.append((kind, name))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op.namespace == "aten" and not op.is_view and "empty" not in op.__name__:
            self.access(str(op), spans(args), spans(result))
        return result

    def watched_kernel(self, name, kernel):
        def call(*args, **kwargs):
            result = kernel(*args, **kwargs)
            # A fused kernel returns nothing and writes into its arguments.
            self.access(name, spans(args), spans(args if result is None else result))
            return result

        return call

    def watch_transport(self, transport, forgetful):
        def watched(kind, start):
            def call(tensors, *splits):
                self.access(kind, spans(tensors), [])
                finish, key = start(tensors, *splits), object()
                # Finishing at once tells where the result is; the program still waits where it would.
                result = finish()
                self.in_flight[key] = (
                    kind,
                    spans(tensors),
                    spans(tensors if kind == "all_gather" else result),
                )

                def wait(alive=finish):
                    if not forgetful:
                        del self.in_flight[key]
                    return result

                return wait

            return call

        for kind in ("all_gather", "reduce_scatter", "all_to_all"):
            setattr(transport, kind, watched(kind, getattr(transport, kind)))


def watched_step(forgetful):
    model, rank = causal_model("qwen3_moe"), dist.get_rank()
    program = rc.compile(model, token_batch(2, 8), mesh=rc.Mesh(2, 2), target="cpu")
    detector, groups = RaceDetector(), program._shards.ranks.groups
    for name, transport in groups.items():
        groups[name] = Collectives(transport.group, transport.kernels)
        detector.watch_transport(groups[name], forgetful)
    kernels = vars(program._compiler.example_plan.executable.module.kernels)
    kernels.update({name: detector.watched_kernel(name, kernel) for name, kernel in kernels.items()})
    batches = [token_batch(at, 5 + at, at) for at in range(4)]
    with detector:
        loss = program.step(batches[rank])
    assert_matches_eager(program, loss, model, batches)
    return detector.races, detector.overlapped, len(detector.in_flight)


def test_computation_overlaps_every_kind_of_collective_without_a_race(ranks):
    results = ranks.run(4, watched_step, False)
    assert [(races, unfinished) for races, _, unfinished in results] == [([], 0)] * 4
    assert results[1][1] >= {
        ("all_gather", "matmul"),
        ("reduce_scatter", "matmul"),
        ("all_to_all", "grouped_outer"),
    }


@pytest.mark.slow
def test_the_detector_sees_a_wait_that_orders_nothing(ranks):
    races, _, _ = ranks.run(4, watched_step, True)[1]
    assert ("all_gather", "matmul") in races
