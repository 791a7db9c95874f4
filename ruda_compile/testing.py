"""Helpers for testing a pass alone. They need no ranks, no GPU and no C++ compiler."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn

from ruda_compile.analysis.verifier import verify
from ruda_compile.capture.model import capture
from ruda_compile.capture.skeleton import plan_layout, weightless_copy
from ruda_compile.errors import RudaError
from ruda_compile.inspection.comparison import compare, eager_outcome
from ruda_compile.inspection.in_process import InProcess
from ruda_compile.inspection.reference import Evaluation, Outcome
from ruda_compile.ir.batch import batch_size
from ruda_compile.ir.function import Function
from ruda_compile.ir.step import Step
from ruda_compile.mesh import Mesh
from ruda_compile.passes.pipeline import pipeline
from ruda_compile.passes.user import with_user_passes

__all__ = ["assert_same_meaning", "assert_same_on_mesh", "calls", "step_after", "step_before"]


def step_before(
    name: str,
    model: nn.Module,
    batch: Mapping[str, Any],
    mesh: Mesh | None = None,
    precision: str = "fp32",
    *,
    passes: Any = None,
) -> Step:
    """The model's step as the named pass meets it. Every earlier pass is verified."""
    stages = with_user_passes(pipeline("cpu"), passes)
    if name not in stages:
        raise RudaError(f"There is no pass {name!r}. The passes are {', '.join(stages)}.")
    skeleton, mesh = weightless_copy(model, precision), mesh or Mesh(1)
    trainable = frozenset(key for key, value in model.named_parameters() if value.requires_grad)
    step = capture(skeleton, plan_layout(skeleton, mesh.fitted(mesh.ranks), precision), batch, trainable).step
    for earlier, run in stages.items():
        if earlier == name:
            break
        run(step)
        verify(step, earlier)
    return step


def step_after(
    name: str,
    model: nn.Module,
    batch: Mapping[str, Any],
    mesh: Mesh | None = None,
    precision: str = "fp32",
    *,
    passes: Any = None,
) -> Step:
    """The model's step as the named pass leaves it."""
    step = step_before(name, model, batch, mesh, precision, passes=passes)
    with_user_passes(pipeline("cpu"), passes)[name](step)
    verify(step, name)
    return step


def calls(step: Step | Function, target: Any) -> list[fx.Node]:
    """The nodes that call `target`. A block that repeats counts once."""
    functions = step.functions() if isinstance(step, Step) else [step]
    return [node for function in functions for node in function.graph.nodes if node.target is target]


def assert_same_meaning(step: Step, model: nn.Module, batch: Mapping[str, Any]) -> None:
    """Run the step node by node on `batch`, and compare its loss and gradients with the eager model's."""
    _assert_same(Evaluation(step, model, batch).outcome(), eager_outcome(model, batch))


def assert_same_on_mesh(
    model: nn.Module, batch: Mapping[str, Any], mesh: Mesh, *, passes: Any = None
) -> None:
    """Deal `batch`'s samples to the ranks, run them all in this process, and compare with the eager model."""
    samples = torch.arange(batch_size(batch)).tensor_split(mesh.ranks)
    shares = [
        {key: value[own] if isinstance(value, Tensor) else value for key, value in batch.items()}
        for own in samples
    ]
    _assert_same(InProcess(model, batch, mesh, passes=passes).step(shares), eager_outcome(model, batch))


def _assert_same(actual: Outcome, expected: Outcome) -> None:
    found = compare(actual, expected)
    if found.loss_error > 1e-5:
        raise AssertionError(f"The loss is {float(actual.loss)}, but eager gives {float(expected.loss)}.")
    for name in found.differing():
        raise AssertionError(
            f"The gradient of {name} differs from eager by {found.gradient_errors[name]:.2g} of its "
            "largest value."
        )
