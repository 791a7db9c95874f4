"""The passes and rules that written-out Sinkhorn iterations and attention sinks go through."""

import pytest
import torch

import ruda_compile as rc
from ruda_compile import ops
from ruda_compile.ops.sinkhorn import sinkhorn, sinkhorn_backward
from ruda_compile.ops.sinks import sink_attention
from tests.eager import assert_matches_eager
from tests.models import causal_model, token_batch
from tests.passes.support import Custom, assert_same_meaning, calls, rows, step_after

aten = torch.ops.aten


def divided(x, dim, eps=1e-3):
    return x / (x.sum(dim, keepdim=True) + eps)


# A function of logarithms [..., 4, 4], and the steps of each `sinkhorn` that it should become.
NORMALISATIONS = {
    "log_softmax": (lambda x: x.log_softmax(-2).log_softmax(-1).log_softmax(-2).exp(), [3]),
    "logsumexp": (lambda x: (x - x.logsumexp(-1, keepdim=True)).log_softmax(-2).exp(), [2]),
    "division": (lambda x: divided(divided(divided(x.exp(), -1), -2), -1), [3]),
    "one side twice": (lambda x: divided(divided(x.exp(), -1), -1), []),
    "another eps": (lambda x: divided(divided(x.exp(), -1, 0.5), -2), []),
    "a step read twice": (lambda x: divided(first := divided(x.exp(), -1), -2) + first, []),
}


@pytest.mark.parametrize("case", NORMALISATIONS)
def test_sinkhorn_is_one_operator_whose_backward_keeps_only_its_input(case):
    normalise, steps = NORMALISATIONS[case]

    def code(a, b, c, x, labels):
        return (normalise(a(x).unsqueeze(3) * b(x).unsqueeze(2)) @ c(x).unsqueeze(3)).square().mean()

    model = Custom(code)
    step = step_after("recompute", model, rows())
    assert [node.args[1] for node in calls(step.forward, sinkhorn)] == steps
    assert len(calls(step, sinkhorn_backward)) == len(steps) and not calls(step, aten.bmm.default)
    assert_same_meaning(step, model, rows())


def test_max_and_min_send_the_gradient_to_the_first_of_equals():
    def code(a, b, c, x, labels):
        tied = torch.cat([a(x), a(x), b(x)], 2)
        return (tied.max(2).values * tied.min(-1).indices + c(x).min(1, keepdim=True).values.sum(2)).mean()

    model = Custom(code)
    assert_same_meaning(step_after("autodiff", model, rows()), model, rows())


def attention_with_sinks(case):
    def code(a, b, c, x, labels):
        query, key, value = (layer(x).unflatten(2, (2, 2)).transpose(1, 2) for layer in (a, b, c))
        scores = query @ key.mT * (100 if case == "huge scores" else 0.7)
        # The first query sees nothing but its sink.
        hidden = torch.arange(x.shape[1])[:, None] <= torch.arange(x.shape[1])
        mask = torch.where(hidden, torch.finfo().min, 0.0)[None, None]
        if case != "no mask":
            scores = scores + (mask + c.bias[3] * labels[:, None, None] if case == "learned mask" else mask)
        logits = torch.cat([scores, b.bias[:2].view(1, 2, 1, 1).expand(*query.shape[:3], 1)], -1)
        logits = logits if case == "no mask" else logits - logits.max(-1, keepdim=True).values
        probabilities = logits.softmax(-1)
        kept = probabilities[..., 1:] if case == "other slice" else probabilities[..., :-1]
        loss = (kept @ value).square().mean()
        return loss + probabilities.square().mean() if case == "probabilities read" else loss

    return Custom(code)


@pytest.mark.parametrize(
    ("case", "folded"),
    [("mask", 1), ("no mask", 1), ("learned mask", 0), ("other slice", 0), ("probabilities read", 0)],
)
def test_attention_with_sinks_builds_no_scores(case, folded):
    model = attention_with_sinks(case)
    step = step_after("sinks", model, rows())
    assert (len(calls(step, sink_attention)), len(calls(step, aten.bmm.default))) == (folded, 2 - 2 * folded)
    assert_same_meaning(step_after("autodiff", model, rows()), model, rows())


def test_sinks_count_where_the_kernel_repeats_its_softmax():
    model = attention_with_sinks("huge scores").double()
    batch = {**rows(), "x": rows()["x"].double()}
    program = rc.compile(model, batch)
    assert_matches_eager(program, program.step(batch), model, [batch])


@pytest.mark.slow
def test_gpt_oss_has_its_sinks_folded_too():
    sizes = {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 3}
    model, batch = causal_model("gpt_oss", **sizes), token_batch(3, 9, padding="left")
    step = step_after("autodiff", model, batch)
    assert {node.args[1].meta["spec"].shape[2] for node in calls(step, ops.attention)} == {2}
    assert_same_meaning(step, model, batch)
