import torch

from ruda_compile import ops
from tests.models import causal_model, token_batch
from tests.passes.support import Custom, assert_same_meaning, calls, rows, step_after

aten = torch.ops.aten


def test_a_tied_embedding_adds_its_rows_to_the_heads_gradient_and_slices_are_joined():
    model = causal_model("llama")
    step = step_after("gradient_sums", model, token_batch(2, 8))
    (table,) = calls(step, ops.embedding_gradient)
    assert (table.args[4].target, table.meta["overwrites"]) == (ops.rescale, 4)
    assert not calls(step, aten.slice_scatter.default)
    assert_same_meaning(step, model, token_batch(3, 5))


def overlapping(a, b, c, x, labels):
    hidden = a(x)
    return (hidden[..., :3] * hidden[..., 1:]).mean()


def test_slices_that_overlap_are_left_alone():
    model = Custom(overlapping)
    step = step_after("gradient_sums", model, rows())
    assert len(calls(step, aten.slice_scatter.default)) == 2
    assert_same_meaning(step, model, rows(4))
