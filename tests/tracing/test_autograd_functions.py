"""A model's own autograd function keeps its backward, however the model calls it."""

import pytest
import torch
from torch import nn

import ruda_compile as rc
from tests.analysis.test_sample_mixing import Around, batch
from tests.eager import assert_matches_eager


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -3 * gradient


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(x, slope=2.0):
        return x.tanh(), x.sign()

    @staticmethod
    def setup_context(ctx, inputs, outputs):
        ctx.slope = inputs[1]
        ctx.mark_non_differentiable(outputs[1])

    @staticmethod
    def backward(ctx, gradient, _):
        return ctx.slope * gradient, None


class Twice(Reverse):
    @staticmethod
    def forward(ctx, x):
        return Reverse.forward(ctx, x) + reverse(x)


reverse, scale, twice = Reverse.apply, Scale.apply, Twice.apply
CALLS = {
    "an alias": lambda h: reverse(reverse(h).tanh()),
    "an alias under no_grad": lambda h: h * torch.no_grad()(reverse)(h),
    "an alias on a constant": lambda h: h * reverse(h.detach()),
    "an alias inside another": twice,
    "setup_context": lambda h: torch.mul(*Scale.apply(h)) + Scale.apply(h, 5.0)[0],
    "an alias with setup_context": lambda h: torch.mul(*scale(h)) + scale(h, 5.0)[0],
}


@pytest.mark.parametrize("name", CALLS)
def test_the_gradients_are_eagers(name):
    model = Around(nn.Identity, lambda layer, h, tokens: CALLS[name](h))
    program = rc.compile(model, batch(3))
    assert_matches_eager(program, program.step(batch(4)), model, [batch(4)])


def test_an_alias_taken_during_a_trace_works_in_eager_and_in_the_next_trace():
    aliases = {}
    model = Around(nn.Identity, lambda layer, h, tokens: aliases.setdefault("reverse", Reverse.apply)(h))
    for _ in range(2):
        program = rc.compile(model, batch(3))
        assert_matches_eager(program, program.step(batch(4)), model, [batch(4)])
