import pytest
import torch
import transformers
from torch.nn import functional as F

import ruda_compile as rc
from ruda_compile import ops
from ruda_compile.ir.specs import tensor_specs
from tests.eager import assert_as_close_as_eager_bf16, assert_matches_eager
from tests.models import VOCABULARY, causal_model, token_batch
from tests.passes.support import Custom, assert_same_meaning, calls, rows, step_after


def shifted(a, b, c, x, labels):
    return F.cross_entropy(b(a(x))[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), label_smoothing=0.2)


def row_losses(logits, labels):
    return F.cross_entropy(logits.transpose(1, 2), labels, reduction="none", ignore_index=2)


def capped(a, b, c, x, labels):
    return row_losses(torch.tanh(b(a(x)) * 3 / 0.7) * 0.7, labels).mean()


def scaled_with_a_separate_bias(a, b, c, x, labels):
    return row_losses((F.linear(a(x), b.weight) + c.bias[None]) / 0.5, labels).mean()


def weighted_by_row(a, b, c, x, labels):
    return torch.where(x[..., 1] > 0, -row_losses(a(x), labels) * x[:, :1, 0], 0).mean()


def weighted_by_class(a, b, c, x, labels):
    weights = torch.tensor([0.5, 0.0, 2.0, 1.0])
    return F.cross_entropy(a(x).flatten(0, 1), labels.flatten(), weights, label_smoothing=0.1)


def learnt_weights(a, b, c, x, labels):
    return (row_losses(a(x), labels) * b(x)[..., 0]).mean()


def squared(a, b, c, x, labels):
    losses = row_losses(a(x), labels)
    return (losses * losses).mean()


def preference(a, b, c, x, labels):
    likelihoods = b(a(x)).log_softmax(-1).gather(-1, labels[..., None]).squeeze(-1)
    return -F.logsigmoid((likelihoods * (labels > 0)).sum(1)).mean()


def read_twice(a, b, c, x, labels):
    logits = a(x).flatten(0, 1)
    return F.cross_entropy(logits, labels.flatten()) + logits.square().mean()


def bias_after_the_scale(a, b, c, x, labels):
    return row_losses(F.linear(x, a.weight) * 2 + b.bias, labels).mean()


def negated(a, b, c, x, labels):
    return row_losses(a(x) * -1.0, labels).mean()


def learnt_temperature(a, b, c, x, labels):
    return row_losses(a(x) * b.bias[0], labels).mean()


def shapes_with_the_vocabulary(step):
    nodes = (node for function in step.functions() for node in function.graph.nodes)
    specs = (spec for node in nodes for spec in tensor_specs(node.meta.get("spec")))
    return {spec.shape for spec in specs if VOCABULARY in spec.shape}


def test_no_value_has_tokens_times_vocabulary_entries_in_either_direction():
    step = step_after("schedule", causal_model("llama"), token_batch(2, 8))
    assert shapes_with_the_vocabulary(step) == {(VOCABULARY, 32)}


def test_a_bias_and_shifted_logits_are_fused_and_a_frozen_weight_gets_no_gradient():
    model = Custom(shifted)
    model.parts[0].b.weight.requires_grad_(False)
    step = step_after("autodiff", model, rows())
    assert [node.args[-1] for node in calls(step, ops.linear_cross_entropy)] == [(True, False, True)]
    assert_same_meaning(step, model, rows(4))


@pytest.mark.parametrize(
    ("code", "recomputed"),
    [
        *(
            (code, False)
            for code in (capped, scaled_with_a_separate_bias, weighted_by_row, weighted_by_class)
        ),
        *((code, True) for code in (learnt_weights, squared, preference)),
    ],
)
def test_logits_are_made_again_only_for_a_loss_that_is_not_linear_in_the_rows(code, recomputed):
    model = Custom(code)
    step = step_after("autodiff", model, rows())
    assert len(calls(step, ops.linear_cross_entropy)) == 1
    assert len(calls(step, ops.linear_row_losses)) == recomputed
    assert_same_meaning(step, model, rows(4))


@pytest.mark.parametrize("code", [read_twice, bias_after_the_scale, negated, learnt_temperature])
def test_other_logits_are_left_alone(code):
    assert calls(step_after("linear_cross_entropy", Custom(code), rows()), ops.cross_entropy)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gemma2", {"final_logit_softcapping": 0.2, "head_dim": 8}),
        pytest.param("cohere", {"logit_scale": 4.0}, marks=pytest.mark.slow),
        pytest.param("granite", {"logits_scaling": 0.25}, marks=pytest.mark.slow),
        pytest.param("phi", {}, marks=pytest.mark.slow),
    ],
)
def test_the_caps_scales_and_biases_of_transformers_models_are_fused(kind, options):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 4}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=VOCABULARY, num_hidden_layers=1, eos_token_id=1, **sizes, **options
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    step = step_after("autodiff", model, token_batch(2, 8))
    assert shapes_with_the_vocabulary(step) <= {(VOCABULARY, 32), (VOCABULARY,)}
    assert_same_meaning(step, model, token_batch(3, 5))


def test_a_preference_loss_runs_on_kernels():
    model = Custom(preference)
    program = rc.compile(model, rows())
    assert_matches_eager(program, program.step(rows(4)), model, [rows(4)])
    assert "kernels.linear_row_losses" in program.source()["program.py"]


@pytest.mark.slow
def test_a_preference_loss_in_bfloat16():
    model = Custom(preference)
    assert_as_close_as_eager_bf16(rc.compile(model, rows(), precision="bf16"), model, rows(40))


def test_statistics_of_the_logits_do_not_make_them_whole():
    def with_statistics(a, b, c, x, labels):
        logits, labels = torch.tanh(b(a(x)).flatten(0, 1) / 2) * 2, labels.flatten()
        found = ops.logit_statistics(logits, labels, 2)
        return ops.cross_entropy(logits, labels, 2, 0.0, None).mean() + (found * torch.arange(1, 5)).mean()

    model, batch = Custom(with_statistics), rows()

    step = step_after("linear_cross_entropy", model, batch)

    assert len(calls(step, ops.linear_logit_statistics)) == len(calls(step, ops.linear_cross_entropy)) == 1
    assert not calls(step, ops.logit_statistics)
    torch.testing.assert_close(rc.compile(model, batch).step(batch).global_mean().cpu(), model(**batch))


@pytest.mark.parametrize("reduced", [lambda losses, kept: losses * kept, lambda losses, _: losses.square()])
def test_statistics_share_the_logits_of_the_loss_even_in_rows_of_no_weight(reduced):
    def with_statistics(a, b, c, x, labels):
        logits, labels = b(a(x)).flatten(0, 1), labels.flatten()
        found = ops.logit_statistics(logits, labels, 2).detach()
        return reduced(ops.cross_entropy(logits, labels, 2, 0.0, None), labels != 1).mean() + found.mean()

    model, batch = Custom(with_statistics), rows()
    program = rc.compile(model, batch)

    assert [node.target for node in program.graph().nodes].count(ops.loss_with_statistics) == 1
    assert_matches_eager(program, program.step(batch), model, [batch])


def test_the_statistics_of_logits():
    logits, labels = torch.tensor([[0.0, 2.0, 2.0, -1.0]] * 3), torch.tensor([1, 2, -100])
    chances = logits[0].softmax(0)
    entropy, collision = torch.distributions.Categorical(chances).entropy(), chances.square().sum().log()

    found = ops.logit_statistics(logits, labels, -100)

    expected = [[entropy, 1, 0.75, collision], [entropy, 0, 0.75, collision], [0, 0, 0, 0]]
    torch.testing.assert_close(found, torch.tensor(expected))
