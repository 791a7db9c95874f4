import torch

from ruda_compile import ops
from ruda_compile.ir.specs import spec_of
from tests.models import causal_model, token_batch
from tests.passes.support import Custom, assert_same_meaning, calls, rows, step_after


def test_each_distinct_block_is_differentiated_once():
    model = causal_model("llama", num_hidden_layers=4)
    step = step_after("autodiff", model, token_batch(2, 8))
    assert [function.name for function in step.functions()] == [
        "prepare",
        "llama_decoder_layer_forward",
        "forward",
        "llama_decoder_layer_backward",
        "backward",
    ]
    assert step.differentiated == list(step.layout.parameters)
    assert_same_meaning(step, model, token_batch(3, 5))


def test_frozen_detached_and_unused_parameters_get_no_gradient():
    model = Custom(lambda a, b, c, x, labels: a(b(x).detach()).mean())
    model.parts[0].a.bias.requires_grad_(False)
    assert step_after("autodiff", model, rows()).differentiated == ["parts.0.a.weight"]
    assert step_after("autodiff", model.requires_grad_(False), rows()).backward is None


def test_bf16_matmuls_give_fp32_gradients_directly():
    step = step_after("autodiff", causal_model("qwen3_moe"), token_batch(2, 8), precision="bf16")
    assert {spec_of(node).dtype for node in step.backward.outputs} == {torch.float32}
    casts = [
        node.args[0].target
        for node in calls(step, torch.ops.aten._to_copy.default)
        if "output" in {u.op for u in node.users}
    ]
    assert not {ops.matmul, ops.grouped_outer} & set(casts)
