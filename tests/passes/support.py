"""Builds small steps and runs them in one process, with no kernels and no ranks."""

import torch

import ruda_compile as rc
from ruda_compile.capture.model import capture
from ruda_compile.capture.skeleton import plan_layout, weightless_copy
from ruda_compile.ir.batch import BatchForm
from ruda_compile.ir.interpreter import interpret
from ruda_compile.ir.step import input_of
from ruda_compile.passes.pipeline import pipeline
from ruda_compile.passes.verify import verify


def step_before(name, model, batch, mesh=None, precision="fp32"):
    """The step as the named pass meets it."""
    skeleton = weightless_copy(model, precision)
    trainable = frozenset(key for key, value in model.named_parameters() if value.requires_grad)
    step, _ = capture(skeleton, plan_layout(skeleton, mesh or rc.Mesh(1), precision), batch, trainable)
    for earlier, run in pipeline("cpu").items():
        if earlier == name:
            break
        run(step)
        verify(step, earlier)
    return step


def step_after(name, *args, **options):
    step = step_before(name, *args, **options)
    pipeline("cpu")[name](step)
    verify(step, name)
    return step


def calls(owner, target):
    """The nodes that call `target`, in one function or in all of a step's."""
    functions = owner.functions() if hasattr(owner, "functions") else [owner]
    return [node for function in functions for node in function.graph.nodes if node.target is target]


def run(step, model, batch):
    """What `prepare` gives, the loss sums, and the gradients of the first sum if the step has a backward."""
    sizes, one = BatchForm.of(batch)[1], torch.ones(())
    sources = {
        "batch": batch,
        "parameter": dict(model.named_parameters()),
        "buffer": dict(model.named_buffers()),
    }

    def inputs(function):
        feeds = filter(None, map(input_of, function.inputs))
        return [one if feed.kind == "scale" else sources[feed.kind][feed.key] for feed in feeds]

    with torch.no_grad():
        prepared = interpret(step.prepare, inputs(step.prepare), sizes)
        sources["prepared"] = prepared[2 * len(step.terms) + len(step.checks) :]
        results = interpret(step.forward, inputs(step.forward), sizes)
        gradients = step.backward and interpret(
            step.backward, [results[-1], *inputs(step.backward), one], sizes
        )
    return prepared, results[: len(step.terms)], dict(zip(step.differentiated, gradients or (), strict=True))


def assert_same_meaning(step, model, batch):
    (count, *_), (total,), gradients = run(step, model, batch)
    model.zero_grad()
    output = model(**batch)
    loss = getattr(output, "loss", output)
    (loss * count).backward()
    torch.testing.assert_close(total / count, loss)
    for name, gradient in gradients.items():
        torch.testing.assert_close(gradient, model.get_parameter(name).grad, rtol=1e-4, atol=1e-4)


class Custom(torch.nn.Module):
    """Three linear layers of width 4, used as `code(module, **batch)` says."""

    def __init__(self, code, bias=True):
        super().__init__()
        torch.manual_seed(0)
        self.parts = torch.nn.ModuleList([torch.nn.Module()])
        for key in "abc":
            self.parts[0].add_module(key, torch.nn.Linear(4, 4, bias))
        self.code = code

    def forward(self, **batch):
        return self.code(*self.parts[0].children(), **batch)


def rows(count=3):
    generator = torch.Generator().manual_seed(count)
    return {
        "x": torch.randn(count, 5, 4, generator=generator),
        "labels": torch.randint(4, (count, 5), generator=generator),
    }
