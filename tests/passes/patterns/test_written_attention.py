import pytest
import torch

import ruda_compile as rc
from ruda_compile import ops
from tests.eager import assert_matches_eager
from tests.models import causal_model, token_batch
from tests.passes.support import assert_same_meaning, calls, step_after

aten = torch.ops.aten


def capped(**settings):
    """With scores that reach the cap."""
    sizes = {"head_dim": 8, "query_pre_attn_scalar": 4, "attn_logit_softcapping": 2.0, "sliding_window": 3}
    return causal_model("gemma2", attn_implementation="eager", initializer_range=0.2, **sizes | settings)


def test_a_soft_cap_builds_neither_scores_nor_a_mask():
    step = step_after("causal_masks", capped(), token_batch(2, 8))
    assert [node.args[9] for node in calls(step, ops.attention)] == [2.0, 2.0]
    assert not calls(step, aten._softmax.default) and not calls(step, ops.attention_mask)


@pytest.mark.parametrize("padding", ["left", "right"])
def test_queries_that_see_nothing_are_averaged_as_a_finite_mask_has_it(padding):
    model, batch = capped(), token_batch(4, 12, padding=padding)
    batch["labels"] = batch["input_ids"].clone()  # so the padded positions count
    assert_same_meaning(step_after("autodiff", model, batch), model, batch)


@pytest.mark.slow
def test_the_kernels_give_that_average_and_its_gradients_too():
    model, batch = capped(), token_batch(4, 150, padding="left")
    batch["labels"] = batch["input_ids"].clone()
    program = rc.compile(model, batch)
    assert_matches_eager(program, program.step(batch), model, [batch])


def test_dropout_reads_the_probabilities_so_they_stay():
    step = step_after("causal_masks", capped(attention_dropout=0.5).train(), token_batch(2, 8))
    assert calls(step, aten._softmax.default) and not calls(step, ops.attention)
