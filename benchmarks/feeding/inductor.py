"""Counts the kernels and bytes that torch.compile schedules, by its rules for Triton. Builds none."""

from typing import Any
from unittest import mock

import torch
from functorch.compile import make_boxed_func
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.graph import GraphLowering
from torch._inductor.scheduler import NopKernelSchedulerNode
from torch._subclasses.fake_tensor import FakeTensorMode

from benchmarks.feeding.absent_gpu import Counts
from benchmarks.systems import WithLoss, build_batch, build_model, next_token_loss
from benchmarks.workloads import Workload


def count(workload: Workload) -> Counts:
    """The forward and backward of the whole model in bf16, extended from one and two of its equal layers."""
    one, two = (_count(workload.with_config(num_hidden_layers=layers)) for layers in (1, 2))
    more = workload.config["num_hidden_layers"] - 1
    return Counts(
        one.launches + more * (two.launches - one.launches), one.moved + more * (two.moved - one.moved)
    )


def _count(workload: Workload) -> Counts:
    counts = Counts()

    def schedule(graph: GraphLowering) -> Any:
        graph.init_wrapper_code()
        graph._update_scheduler()
        for node in graph.scheduler.nodes:
            counts.launches += not isinstance(node, NopKernelSchedulerNode) and _is_kernel(node)
        counts.moved += graph.count_bytes()[0]
        raise _ScheduledError

    def forward_or_backward(module: Any, inputs: Any, **options: Any) -> Any:
        try:
            compile_fx_inner(module, inputs, **options)
        except Exception as error:
            if not isinstance(getattr(error, "inner_exception", error), _ScheduledError):
                raise
        return make_boxed_func(module)

    def backend(module: Any, inputs: Any) -> Any:
        return compile_fx(module, inputs, inner_compile=forward_or_backward)

    model = WithLoss(build_model(workload, torch.device("meta"), "grouped_mm").bfloat16(), next_token_loss)
    torch._dynamo.reset()
    with (
        FakeTensorMode(allow_non_fake_inputs=True),
        config.patch(cpu_backend="triton", fx_graph_cache=False),
        mock.patch.object(GraphLowering, "compile_to_module", schedule),
    ):
        batch = {key: torch.empty_like(own) for key, own in build_batch(workload, 0).items()}
        torch.compile(model.to_empty(device="cpu"), backend=backend, fullgraph=True)(**batch).backward()
    return counts


class _ScheduledError(Exception):
    """Ends a compilation where its code would be written."""


def _is_kernel(node: Any) -> bool:
    """Inductor also schedules the unpacking of a kernel's results."""
    return type(getattr(node, "node", None)).__name__ != "MultiOutput"
