"""Dropout inside the attention kernels, against eager PyTorch with the same entries dropped."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

import ruda_compile as rc
from ruda_compile import ops
from ruda_compile.inspection.comparison import compare, eager_outcome
from ruda_compile.inspection.in_process import InProcess
from ruda_compile.inspection.reference import Outcome
from tests.models import causal_model, token_batch
from tests.passes.support import calls, step_after

LENGTH, HEADS, CHANCE = 40, 2, 0.25


class Attending(nn.Module):
    """Its values start as the identity, so the result is the weights, and `probe`'s gradient shows them."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.inputs, self.kept = nn.Linear(4, HEADS * 16), None
        self.values = nn.Parameter(torch.eye(LENGTH).repeat(1, HEADS, 1, 1))
        self.probe = nn.Parameter(torch.randn(HEADS, LENGTH, LENGTH))

    def forward(self, x):
        query, key = self.inputs(x).unflatten(2, (HEADS, 16)).transpose(1, 2).chunk(2, 3)
        values = self.values.expand(x.shape[0], -1, -1, -1)
        if self.kept is None:
            result = scaled_dot_product_attention(query, key, values, dropout_p=CHANCE)
        else:
            result = (query @ key.mT * 8**-0.5).softmax(3) * self.kept / (1 - CHANCE) @ values
        return (result * self.probe).sum((1, 2, 3)).mean()


def test_the_kernels_drop_independently_and_differentiate_what_they_dropped():
    model, batch = Attending(), {"x": torch.randn(1, LENGTH, 4)}
    program, masks = rc.compile(model, batch), []
    for _ in range(2):
        program.zero_grad()
        ours = Outcome(program.step(batch).global_mean(), program.full_gradients())
        masks.append(ours.gradients["probe"] != 0)
    model.kept = kept = masks[1]

    assert compare(ours, eager_outcome(model, batch)).matches()
    assert (~kept).float().mean() == pytest.approx(CHANCE, abs=0.03)
    for other in (masks[0], *(kept.roll(1, dim) for dim in range(3))):
        assert (~kept & ~other).float().mean() == pytest.approx(CHANCE**2, abs=0.025)


@pytest.mark.parametrize("kind", ["gpt2", "bert"])
def test_no_scores_are_written_out(kind):
    chances = {"attn_pdrop": 0.1} if kind == "gpt2" else {"attention_probs_dropout_prob": 0.1}
    step = step_after(
        "query_chunks", causal_model(kind, **chances).train(), token_batch(2, 8, padding="right")
    )
    given = [ops.AttentionArguments.of(node) for node in calls(step, ops.attention)]
    assert given and {(own.dropout, own.bias) for own in given} == {(0.1, None)}
    assert not any(function.chunking for function in step.functions())


@pytest.mark.parametrize("parts", [2, pytest.param(5, marks=pytest.mark.slow)], ids=["heads", "queries"])
def test_the_context_axis_drops_the_same_entries(parts):
    batch, outcomes = token_batch(2, 11), []
    for count in (1, parts):
        job = InProcess(
            causal_model("llama", attention_dropout=0.3).train(), batch, rc.Mesh(1, context=count)
        )
        with mock.patch.object(torch, "randint", return_value=torch.tensor(5)):
            outcomes.append(job.step([batch, *[[]] * (count - 1)]))
    assert compare(*outcomes).matches()
