"""The routed layer in eager PyTorch, against transformers' layers and against cases worked by hand."""

from dataclasses import replace

import pytest
import torch
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

import ruda_compile as rc
from ruda_compile.nn import RoutedExperts, Routing, balancing_loss
from tests.models import causal_model
from tests.nn.experts.models import GROUPED, SOFTMAX


@pytest.mark.parametrize(
    ("kind", "options", "routing"),
    [
        ("mixtral", {}, Routing(2, "softmax", "softmax", True)),
        ("qwen3_moe", {"norm_topk_prob": False}, Routing(3, "softmax", "softmax", False)),
        ("deepseek_v3", {}, GROUPED),
    ],
)
def test_outputs_and_router_gradients_are_those_of_transformers(kind, options, routing):
    theirs = causal_model(kind, **options).model.layers[1].mlp
    count, hidden, inner = theirs.experts.down_proj.shape
    ours = RoutedExperts(hidden, inner, count, routing, correction_bias=routing is GROUPED)
    ours.experts.load_state_dict(theirs.experts.state_dict())
    ours.router.weight.data = theirs.gate.weight.data
    x = torch.randn(2, 9, hidden)
    if routing is GROUPED:
        ours.correction_bias.data = theirs.gate.e_score_correction_bias.normal_(std=0.2)
    expected = theirs(x) - (theirs.shared_experts(x) if routing is GROUPED else 0)
    torch.testing.assert_close(output := ours(x), expected)
    (output.square().sum() + expected.square().sum()).backward()
    torch.testing.assert_close(ours.router.weight.grad, theirs.gate.weight.grad, rtol=1e-4, atol=1e-4)


def test_ties_go_to_the_lower_expert_and_the_lower_group():
    assert SOFTMAX.select(torch.tensor([[0.0, 1, 0, 1, 1]])).tolist() == [[1, 3]]
    logits = torch.tensor([[0.0, 0, 1, 1, 1, 1, 1, 1]])
    assert GROUPED.select(logits).tolist() == [[2, 3, 4]]


def test_groups_rank_by_their_best_or_by_their_best_two():
    routing, logits = replace(GROUPED, top_k=1, groups=2, selected_groups=1), torch.tensor([[3.0, -9, 1, 2]])
    assert routing.select(logits).item() == 3
    assert replace(routing, group_score="best").select(logits).item() == 0


def test_the_bias_changes_the_selection_but_not_the_weights():
    layer = RoutedExperts(4, 3, 4, Routing(1, "sigmoid", "sigmoid", False), correction_bias=True)
    layer.correction_bias.data[2] = 5
    x = torch.randn(7, 4)
    details = layer.detailed(x)
    assert details.selected_experts.tolist() == [[2]] * 7
    weights = details.router_logits[:, 2:3].sigmoid()
    torch.testing.assert_close(details.output, layer.experts(x, details.selected_experts, weights))


def test_the_update_moves_the_bias_against_the_valid_selections_of_training():
    layer = RoutedExperts(3, 2, 3, Routing(1, "sigmoid", "softmax", False), correction_bias=True)
    layer.router.weight.data = torch.eye(3)
    layer(torch.eye(3)[[0, 0, 0, 1, 1, 2, 2]], valid=torch.arange(7) < 6)
    layer.eval()(torch.eye(3))
    assert rc.update_correction_bias(layer, 0.5)[""].tolist() == [3, 2, 1]
    assert rc.update_correction_bias(layer, 0.5)[""].tolist() == [0, 0, 0]
    assert layer.correction_bias.tolist() == [-0.5, 0, 0.5]
    with pytest.raises(rc.RudaError, match="rate is -1"):
        rc.update_correction_bias(layer, -1)
    with pytest.raises(rc.RudaError, match="no correction bias"):
        rc.update_correction_bias(RoutedExperts(3, 2, 3, SOFTMAX))


def test_the_balancing_loss_is_that_of_transformers():
    logits, valid = torch.randn(12, 5), torch.arange(12).view(2, 6) % 4 > 0
    expected = load_balancing_loss_func((logits,), 5, 2, valid)
    torch.testing.assert_close(balancing_loss(logits, SOFTMAX.select(logits), valid), expected)
    assert balancing_loss(logits, SOFTMAX.select(logits), valid & False) == 0


@pytest.mark.parametrize(
    ("routing", "message"),
    [
        (replace(GROUPED, groups=3), "do not make 3 equal groups"),
        (replace(GROUPED, top_k=5), "top_k is 5"),
        (replace(GROUPED, selected_groups=0), "selected_groups is 0"),
        (replace(GROUPED, groups=8), "needs two experts in each group"),
        (replace(GROUPED, scale=float("nan")), "scale is nan"),
        (replace(GROUPED, weighting="tanh"), "weighting is 'tanh'"),
        (SOFTMAX, 'correction bias needs selection="sigmoid"'),
    ],
)
def test_options_that_do_not_fit_are_refused(routing, message):
    with pytest.raises(rc.RudaError, match=message):
        RoutedExperts(4, 4, 8, routing, correction_bias=True)
