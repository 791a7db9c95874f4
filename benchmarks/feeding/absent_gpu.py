"""Runs a step as rank 0 of a GPU job, on tensors that have no memory and with no kernels."""

import statistics
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ruda_compile as rc
from ruda_compile.analysis.scenario import Scenario
from ruda_compile.codegen.targets import Target
from ruda_compile.distributed import groups, transport
from ruda_compile.inspection.simulation import simulated_ranks
from ruda_compile.kernels.gpu import attention, library
from ruda_compile.planning.cluster import Cluster
from ruda_compile.planning.timeline import Timeline, step_seconds
from ruda_compile.support import torch_private
from ruda_compile.toolchain.triton_kernel import TritonKernel

META = torch.device("meta")
_TIMED_STEPS = 7
_ALLOCATIONS = ("empty", "new_empty", "_unsafe_view", "lift_fresh")


@dataclass
class Counts:
    """`moved` is the bytes of every kernel's operands and results, each once."""

    launches: int = 0
    moved: int = 0
    waits: int = 0
    kernels: Counter[str] = field(default_factory=Counter)

    def launch(self, name: str, operands: Any) -> None:
        tensors = [getattr(own, "base", own) for own in tree_leaves(operands)]
        spans = {id(own): _bytes(own) for own in tensors if isinstance(own, Tensor) and own.is_meta}
        if spans:
            self.launches, self.moved = self.launches + 1, self.moved + sum(spans.values())
            self.kernels[name] += 1


@dataclass
class Measured:
    """`model` leaves out what gathers and reduces the weights, and the optimizer."""

    model: Counts
    step: Counts
    host_seconds: float
    predicted_seconds: float


def measure(model: Any, batch: dict[str, Tensor], mesh: rc.Mesh, pairs: tuple[int, int]) -> Measured:
    """`pairs` has the tokens that go to each rank of an expert group, and the rows that they make there."""
    device = _Device(pairs)
    with simulated_ranks(mesh.ranks), device.in_place():
        program = rc.compile(model, batch, mesh=mesh, target="triton", precision="bf16")
        optimizer = rc.AdamW(program, max_grad_norm=1.0)

        def step() -> float:
            start = time.perf_counter()
            program.step(batch)
            optimizer.step()
            optimizer.zero_grad()
            return time.perf_counter() - start

        step()
        seconds = statistics.median(step() for _ in range(_TIMED_STEPS))
        with device.counting(program, optimizer) as (in_model, in_all):
            step()
    plan = program._compiler.example_plan.at_level(program._coordinator.level)
    scenario = Scenario.of(plan.memory.graph, plan.step.layout, plan.sizes)
    predicted = step_seconds(Timeline(plan.memory.graph).spans(scenario, Cluster()))
    return Measured(in_model, in_all, seconds, predicted)


class _Device(TorchDispatchMode):
    def __init__(self, pairs: tuple[int, int]) -> None:
        super().__init__()
        self._pairs, self._counts = pairs, list[Counts]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not (func.is_view or func.namespace != "aten" or func.__name__.startswith(_ALLOCATIONS)):
            self._launch(func.__name__, (args[func.__name__.startswith("new_") :], kwargs, result))
        return result

    def _launch(self, name: str, operands: Any) -> None:
        for counts in self._counts:
            counts.launch(name, operands)

    @contextmanager
    def counting(self, program: Any, optimizer: Any) -> Iterator[list[Counts]]:
        every = self._counts = [Counts(), Counts()]

        def apart(owner: Any, name: str) -> Any:
            real = getattr(owner, name)

            def call(*args: Any, **options: Any) -> Any:
                self._counts = every[1:]
                result = real(*args, **options)
                self._counts = every
                return result

            return mock.patch.object(owner, name, call)

        def with_their_bytes(rows: Any, real: Any = library.tensor_lists) -> Any:
            every[1].moved += sum(map(_bytes, tree_leaves(rows)))
            return real(rows)

        shards, lists = program._shards, mock.patch.object(library, "tensor_lists", with_their_bytes)
        with apart(shards, "gather"), apart(shards, "reduce"), apart(optimizer, "step"), lists, self:
            yield every

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """A read of the device's values counts as a wait, and gives even routing, or ones."""
        to, tolist = Tensor.to, Tensor.tolist

        def moved(tensor: Tensor, *args: Any, **options: Any) -> Tensor:
            if not (tensor.is_meta and args[:1] == ("cpu",)):
                return to(tensor, *args, **options)
            for counts in () if options.get("non_blocking") else self._counts:
                counts.waits += 1
            return torch.ones_like(tensor, device="cpu")

        def listed(tensor: Tensor) -> Any:
            if tensor.is_meta:
                tensor = moved(tensor, "cpu") * torch.tensor(self._pairs * 2)[:, None]
            return tolist(tensor)

        def launched(kernel: TritonKernel, grid: Any, args: Any, constants: Any) -> None:
            self._launch(kernel.name, args)

        def collective(*args: Any, **_: Any) -> Any:
            self._launch("collective", args)
            return SimpleNamespace(wait=lambda: None)

        @contextmanager
        def coalesced(group: Any) -> Iterator[Any]:
            """torch still checks and lists each tensor."""
            calls = dist.distributed_c10d._world.pg_coalesce_state[group] = []
            yield (joined := SimpleNamespace())
            del dist.distributed_c10d._world.pg_coalesce_state[group]
            joined.works = [collective([(own.tensor, own.dst_tensor) for own in calls])]

        def attention_backward(*args: Any, **_: Any) -> Any:
            """For such tensors torch works out the results' strides in Python, for half a millisecond."""
            results = [own.new_empty(own.transpose(1, 2).shape).transpose(1, 2) for own in args[1:4]]
            self._launch("attention backward", (args, results))
            return results

        patches = [
            mock.patch.object(torch_private, "cudnn_attention_backward", attention_backward),
            mock.patch.multiple(dist, all_to_all_single=collective, all_reduce=collective),
            mock.patch.object(transport, "coalesced", coalesced),
            mock.patch.multiple(Tensor, create=True, to=moved, tolist=listed, is_cuda=Tensor.is_meta),
            mock.patch.object(TritonKernel, "_interpret", launched),
            mock.patch.object(torch, "autocast", lambda *_, **__: nullcontext()),
            mock.patch.object(Target, "device_type", "meta"),
            mock.patch.object(attention, "_suits_cudnn", lambda *_: True),
            mock.patch.dict(groups._TRANSPORTS, fake=transport.Collectives),
            mock.patch.dict("os.environ", TRITON_INTERPRET="1"),
            mock.patch("ruda_compile.program.api.own_device", lambda *_: META),
            mock.patch("ruda_compile.program.api.this_cluster", lambda *_: Cluster()),
        ]
        with ExitStack() as stack:
            for patch in patches:
                stack.enter_context(patch)
            yield


def _bytes(tensor: Tensor) -> int:
    """What is broadcast is read once."""
    count = tensor.itemsize
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        count *= size if stride else min(size, 1)
    return count
