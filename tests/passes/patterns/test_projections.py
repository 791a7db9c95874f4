import pytest
import torch

from ruda_compile import ops
from tests.passes.support import Custom, assert_same_meaning, calls, rows, step_after


def gated(a, b, c, x, labels):
    return (b(x) * a(x).tanh() + c(x)).mean()


@pytest.mark.parametrize(("bias", "stacks"), [(False, [3]), (True, [3, 3])])
def test_neighbours_that_read_one_input_share_a_product(bias, stacks):
    model = Custom(gated, bias)
    step = step_after("projections", model, rows())
    assert [len(node.args) for node in calls(step, ops.stack_rows)] == stacks
    assert_same_meaning(step_after("autodiff", model, rows()), model, rows(4))


def test_other_inputs_and_frozen_weights_are_left_alone():
    model = Custom(lambda a, b, c, x, labels: c(a(x) * b(x)).mean())
    model.parts[0].a.weight.requires_grad_(False)
    assert not calls(step_after("projections", model, rows()), ops.stack_rows)


@pytest.mark.parametrize("cut", [lambda y: y.detach(), lambda y: y.argmax(-1, keepdim=True), lambda y: y > 0])
def test_a_neighbour_that_gets_no_gradient_keeps_none(cut):
    model = Custom(lambda a, b, c, x, labels: (a(x) * b(x) * cut(c(x))).mean(), bias=False)
    assert step_after("autodiff", model, rows()).differentiated == ["parts.0.a.weight", "parts.0.b.weight"]


@pytest.mark.parametrize("read_again", [False, True])
def test_a_narrow_projection_comes_before_a_normalisation_that_only_it_reads(read_again):
    def code(a, b, c, x, labels):
        wide = a(x).repeat(1, 1, 4)
        normalised = wide * wide.square().mean(-1, keepdim=True).rsqrt()
        loss = (normalised @ b.weight.repeat(4, 1)).square().mean()
        return loss + normalised.mean() if read_again else loss

    model = Custom(code)
    step = step_after("projections", model, rows())
    (rows_read,) = (node.args[0].args[0] for node in calls(step, torch.ops.aten.mm.default))
    assert (rows_read.target is torch.ops.aten.mul.Tensor) == read_again
    assert_same_meaning(step_after("autodiff", model, rows()), model, rows(4))
