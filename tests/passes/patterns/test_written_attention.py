import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import ruda_compile as rc
from benchmarks.zoo.tiny import batch_for, tiny_model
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


@pytest.mark.parametrize(
    "kind",
    [
        "megatron-bert",  # its blocks return their weights
        pytest.param("trocr", marks=pytest.mark.slow),  # a softmax of [samples * heads, queries, keys]
        pytest.param("gpt_neox_japanese", marks=pytest.mark.slow),  # `baddbmm`
        pytest.param("mimo_v2_flash", marks=pytest.mark.slow),  # it subtracts each row's largest score
    ],
)
def test_other_spellings_of_plain_attention(kind):
    batch = token_batch(3, 8, padding="left")
    batch["labels"] = batch["input_ids"].clone()
    model = tiny_model(f"causal/{kind}", batch)
    step = step_after("query_chunks", model, batch)
    assert calls(step, ops.attention) and not any(own.chunking for own in step.functions())
    assert_same_meaning(step, model, batch)


@pytest.mark.slow
def test_a_bias_of_zeros_under_a_finite_mask_is_padding():
    batch = batch_for("seq2seq/t5", 3, 8)
    batch["attention_mask"][0] = 0  # so that its queries see nothing
    model = tiny_model("seq2seq/t5", batch)
    step = step_after("autodiff", model, batch)
    assert {node.args[3] for node in calls(step, ops.attention)} == {None}
    # torch's fused backward rounds the log-sum-exp of such a row to the mask, and is wrong there.
    with sdpa_kernel(SDPBackend.MATH):
        assert_same_meaning(step, model, batch)
