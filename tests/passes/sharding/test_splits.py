"""What the passes derive for the tensor axis, with no table of models."""

import copy
from collections import Counter
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional

import ruda_compile as rc
from ruda_compile import ops
from ruda_compile.analysis.verifier import verify_shardings
from ruda_compile.compiler.compiler import plan
from ruda_compile.errors import GraphError
from ruda_compile.inspection.comparison import compare
from ruda_compile.inspection.in_process import InProcess
from ruda_compile.inspection.views import annotated
from ruda_compile.ir.graph import add_node
from ruda_compile.ir.sharding import PARTIAL, TENSOR
from ruda_compile.ir.specs import place, spec_of
from ruda_compile.testing import assert_same_on_mesh, calls, step_after
from tests.hf.lora_models import EXPERTS, adapted
from tests.models import causal_model, token_batch

aten = torch.ops.aten
TWO = rc.Mesh(1, tensor=2)


def one_layer(kind, **options):
    return causal_model(kind, **{"num_hidden_layers": 1, "pad_token_id": 0, **options})


def splits_of(model, parts=2):
    splits = step_after("propagate", model, token_batch(2, 8), rc.Mesh(1, tensor=parts)).layout.splits
    return {name.split("layers.0.")[-1]: tuple(split) for name, split in splits.items()}


def test_llama_is_split_as_megatron_would_split_it():
    assert splits_of(one_layer("llama")) == {
        "model.embed_tokens.weight": (0, 1, ((67, 1),)),
        "self_attn.q_proj.weight": (0, 1, ((2, 16),)),
        "self_attn.k_proj.weight": (0, 1, ((2, 8),)),
        "self_attn.v_proj.weight": (0, 1, ((2, 8),)),
        "self_attn.o_proj.weight": (1, 1, ((2, 16),)),
        "mlp.gate_proj.weight": (0, 1, ((2, 23),)),
        "mlp.up_proj.weight": (0, 1, ((2, 23),)),
        "mlp.down_proj.weight": (1, 1, ((2, 23),)),
    }


def test_a_llama_block_has_no_more_collectives_or_bytes_than_megatron_with_sequence_parallelism():
    """Megatron gathers before each of its two column products, and again for their weights' gradients. It
    scatters after each row product, mirrors both in the backward, and sums the norms' gradients once a
    step."""
    parts, batch = 2, token_batch(3, 8)
    reports = [
        plan(causal_model("llama", num_hidden_layers=depth), batch, mesh=TWO).report() for depth in (2, 3)
    ]
    counts, sizes = Counter(), Counter()
    for sign, report in zip((-1, 1), reports, strict=True):
        for entry in report.collectives:
            counts[entry.group, entry.kind] += sign * entry.count
            sizes[entry.group, entry.kind] += sign * entry.bytes
    hidden, norms = 3 * 8 * 32 * 4, 2 * 32 * 4
    assert +counts == {("tensor", "all_gather"): parts * 6, ("tensor", "reduce_scatter"): parts * 4}
    assert +sizes == {
        ("tensor", "all_gather"): parts * 6 * hidden,
        ("tensor", "reduce_scatter"): parts * 4 * hidden,
        ("tensor", "all_reduce"): norms,
    }


def test_norms_and_residuals_are_split_along_the_length():
    step = step_after("reshard", causal_model("llama"), token_batch(2, 8), TWO)
    norms = calls(step, aten.rsqrt.default)
    assert norms and {spec_of(node).on(TENSOR).dim for node in norms} == {1}
    assert "float32[batch, length, 32]{tensor: partial}" in (text := annotated(step))
    assert "because add needs a partial sum completed" in text


def test_fused_projections_are_split_block_by_block():
    found = splits_of(one_layer("phi3"))
    assert found["self_attn.qkv_proj.weight"] == (0, 1, ((2, 16), (2, 8), (2, 8)))
    assert found["mlp.gate_up_proj.weight"] == (0, 2, ((2, 23),))


def test_heads_stay_whole_where_the_ranks_do_not_divide_them():
    model = one_layer("llama", hidden_size=48, num_attention_heads=6, num_key_value_heads=6)
    assert splits_of(model, 4)["self_attn.o_proj.weight"] == (1, 1, ((6, 8),))


def test_experts_are_split_along_their_inner_width():
    found = splits_of(one_layer("mixtral"))
    assert (found["mlp.experts.gate_up_proj"], found["mlp.experts.down_proj"]) == (
        (1, 2, ((2, 11),)),
        (2, 1, ((2, 11),)),
    )
    assert "mlp.gate.weight" not in found


def test_an_adapter_follows_its_layer_on_its_wide_side():
    found = splits_of(adapted(one_layer("llama"), target_modules=["up_proj", "down_proj"]))
    adapters = {name.removesuffix(".default.weight"): own[0] for name, own in found.items() if "lora" in name}
    assert adapters == {"mlp.up_proj.lora_B": 0, "mlp.down_proj.lora_A": 1}


def test_packed_weights_are_split_as_they_are_stored():
    model = rc.quantize(one_layer("llama", hidden_size=128, intermediate_size=256))
    step = step_after("propagate", adapted(model, target_modules=["q_proj"]), token_batch(2, 8), TWO)
    packed = [info for info in step.layout.parameters.values() if info.stored_dtype == torch.uint8]
    assert len(packed) == 7 and all(info.split for info in packed)


HARD = {
    "fewer key heads": (lambda: one_layer("llama"), 4),
    "one key head, fused": (lambda: one_layer("falcon", multi_query=True, num_kv_heads=None), 2),
    "nothing divides": (
        lambda: one_layer("llama", hidden_size=40, num_attention_heads=5, num_key_value_heads=5),
        3,
    ),
    "more ranks than heads": (lambda: one_layer("qwen3"), 7),
    "a norm across heads": (lambda: one_layer("olmo2"), 2),
    "interleaved gates and sinks": (
        lambda: one_layer("gpt_oss", num_local_experts=4, num_experts_per_tok=2, head_dim=8),
        2,
    ),
    "adapters on experts": (
        lambda: adapted(one_layer("qwen3_moe"), target_parameters=EXPERTS, target_modules=["q_proj"]),
        2,
    ),
    "a capped head": (lambda: one_layer("gemma2", head_dim=8, final_logit_softcapping=2.0), 3),
}


@pytest.mark.parametrize("name", HARD)
def test_the_answer_is_that_of_one_process(name):
    make, parts = HARD[name]
    assert_same_on_mesh(make(), token_batch(3, 6, padding="right"), rc.Mesh(1, tensor=parts))


class Widening(nn.Module):
    def __init__(self, between):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down, self.between = nn.Linear(4, 12), nn.Linear(12, 4), between

    def forward(self, x):
        return self.down(self.between(self.up(x))).square().mean()


class Clipping(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.002, 0.002)


def test_a_backward_that_is_not_linear_sees_complete_gradients():
    model = Widening(torch.tanh)
    model.up.register_forward_pre_hook(lambda _, args: Clipping.apply(args[0] * model.down.bias))
    assert_same_on_mesh(model, {"x": torch.randn(5, 3, 4)}, TWO)


def test_an_operator_with_no_rule_runs_replicated_and_is_reported():
    model, batch = Widening(lambda x: x.logcumsumexp(-1)), {"x": torch.randn(5, 3, 4)}
    report = plan(model, batch, mesh=TWO).report()
    assert report.without_rule == ["aten.logcumsumexp.default"]
    assert "aten.logcumsumexp.default has no sharding rule, and runs replicated" in str(report)
    assert_same_on_mesh(model, batch, TWO)


def test_a_grouped_convolution_with_more_padding_than_input():
    class Tall(nn.Module):
        def __init__(self):
            super().__init__()
            self.heads, self.out = nn.Linear(4, 32), nn.Linear(32, 4)
            self.convolution = nn.Conv2d(2, 2, (65, 1), padding=(32, 0), groups=2, bias=False)

        def forward(self, x):
            heads = self.heads(x).unflatten(2, (2, 16)).transpose(1, 2)
            return self.out(self.convolution(heads).transpose(1, 2).flatten(2)).square().mean()

    batch = {"x": torch.randn(4, 11, 4)}
    step = step_after("lower", Tall(), batch, TWO)
    assert [list(node.args[5]) for node in calls(step, aten.convolution_backward.default)] == [[0, 0]]
    assert_same_on_mesh(Tall(), batch, TWO)


def test_dropout_draws_the_same_whatever_is_split():
    """One rank has all the samples, so it owns the draws on any mesh."""
    model, batch = causal_model("gpt2", n_layer=1, resid_pdrop=0.3, attn_pdrop=0.3), token_batch(2, 7)
    outcomes = []
    for parts in (1, 3):
        job = InProcess(copy.deepcopy(model), batch, rc.Mesh(1, tensor=parts))
        with mock.patch.object(torch, "randint", return_value=torch.tensor(5)):
            outcomes.append(job.step([batch, *[[]] * (parts - 1)]))
    assert calls(job.plan.step, ops.uniform_at)
    assert compare(*outcomes).matches()


def test_the_verifier_refuses_a_partial_sum_in_what_is_not_linear():
    step = step_after("reshard", Widening(functional.silu), {"x": torch.randn(5, 3, 4)}, TWO)
    verify_shardings(step, "reshard")
    square = calls(step, aten.pow.Tensor_Scalar)[0]
    with square.graph.inserting_before(square):
        spec = spec_of(square).placed(TENSOR, PARTIAL)
        square.update_arg(0, add_node(square.graph, ops.reshard, square.args[:1], spec))
    place(square, TENSOR, [PARTIAL])
    with pytest.raises(
        GraphError, match=r"takes \(partial\) to \(partial\) on the tensor axis, which no rule"
    ):
        verify_shardings(step, "reshard")


def test_types_show_the_samples_and_the_experts_too():
    step = step_after("propagate", one_layer("mixtral"), token_batch(2, 8), rc.Mesh(2, 2))
    text = annotated(step)
    assert "int64[batch, length]{data: dim 0}" in text and "float32[67, 32]{data: partial}" in text
    assert "float32[owned_of_5_on_2, 44, 32]{expert: dim 0}" in text
