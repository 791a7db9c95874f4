import pytest
from torch.nn import functional as F

from ruda_compile import ops
from ruda_compile.ir.graph import tensor_specs
from tests.models import VOCABULARY, causal_model, token_batch
from tests.passes.support import Custom, assert_same_meaning, calls, rows, step_after


def shifted(a, b, c, x, labels):
    return F.cross_entropy(b(a(x))[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), label_smoothing=0.2)


def test_no_value_has_tokens_times_vocabulary_entries_in_either_direction():
    step = step_after("schedule", causal_model("llama"), token_batch(2, 8))
    specs = [
        spec
        for f in step.functions()
        for node in f.graph.nodes
        for spec in tensor_specs(node.meta.get("spec"))
    ]
    assert {spec.shape for spec in specs if VOCABULARY in spec.shape} == {(VOCABULARY, 32)}


def test_a_bias_and_shifted_logits_are_fused_and_a_frozen_weight_gets_no_gradient():
    model = Custom(shifted)
    model.parts[0].b.weight.requires_grad_(False)
    step = step_after("autodiff", model, rows())
    assert [node.args[-1] for node in calls(step, ops.linear_cross_entropy)] == [(True, False, True)]
    assert_same_meaning(step, model, rows(4))


def read_twice(a, b, c, x, labels):
    logits = a(x).flatten(0, 1)
    return F.cross_entropy(logits, labels.flatten()) + logits.square().mean()


def weighted_by_row(a, b, c, x, labels):
    return (
        F.cross_entropy(a(x).flatten(0, 1), labels.flatten(), reduction="none") * x[..., 0].flatten()
    ).mean()


@pytest.mark.parametrize("code", [read_twice, weighted_by_row])
def test_logits_or_losses_with_another_use_are_left_alone(code):
    assert not calls(step_after("linear_cross_entropy", Custom(code), rows()), ops.linear_cross_entropy)
