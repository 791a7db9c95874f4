"""Whatever kernel a model is set to, the program computes the model's attention."""

import pytest
import torch
import transformers
from transformers.masking_utils import AttentionMaskInterface, eager_mask

import ruda_compile as rc
from ruda_compile import ops
from ruda_compile.hf.attention import plain_attention
from tests.eager import assert_matches_eager
from tests.models import causal_model, token_batch

_WINDOW = {"sliding_window": 3, "head_dim": 8}
MODELS = {
    "gpt_oss": {**_WINDOW, "num_local_experts": 4, "num_experts_per_tok": 2, "rope_parameters": None},
    "gemma2": {**_WINDOW, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 1},
    "mistral": _WINDOW,
}
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("kind", "setting"),
    [
        ("gpt_oss", "flex_attention"),
        ("gemma2", "flash_attention_2"),
        pytest.param("gpt_oss", "kernels-community/vllm-flash-attn3", marks=slow),
        pytest.param("gemma2", "flex_attention", marks=slow),
        pytest.param("mistral", "paged|eager", marks=slow),
        pytest.param("mistral", "flash_attention_3", marks=slow),
    ],
)
def test_sinks_caps_and_windows_survive_any_kernel(kind, setting):
    model, batch = causal_model(kind, **MODELS[kind]), token_batch(2, 8, padding="right")
    # Past the check that the kernel is installed.
    model.config._attn_implementation = setting
    program = rc.compile(model, batch)
    loss = program.step(batch)
    assert model.config._attn_implementation == setting
    model.config._attn_implementation = "eager"
    assert_matches_eager(program, loss, model, [batch])


def test_each_part_of_a_composite_keeps_sdpa_where_that_loses_nothing():
    vision = transformers.CLIPVisionConfig(num_hidden_layers=1)
    config = transformers.LlavaConfig(text_config=causal_model("llama").config, vision_config=vision)
    with torch.device("meta"):
        model = transformers.LlavaForConditionalGeneration(config)
    config._attn_implementation = {"text_config": "flash_attention_2", "vision_config": "eager"}
    with plain_attention(model):
        assert [config.text_config._attn_implementation, vision._attn_implementation] == ["sdpa", "eager"]


def sigmoid_attention(module, query, key, value, attention_mask, scaling, **_):
    weights = (query @ key.mT * scaling + attention_mask).sigmoid()
    return (weights @ value).transpose(1, 2), None


def test_an_attention_function_of_ones_own_is_traced(monkeypatch):
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sigmoid", sigmoid_attention)
    monkeypatch.setitem(AttentionMaskInterface._global_mapping, "sigmoid", eager_mask)
    model, batch = causal_model("llama", num_key_value_heads=4, num_hidden_layers=1), token_batch(2, 8)
    model.set_attn_implementation("sigmoid")
    program = rc.compile(model, batch)
    assert_matches_eager(program, program.step(batch), model, [batch])


def test_a_window_that_holds_the_whole_sequence_is_a_plain_causal_mask():
    model = causal_model("mistral", sliding_window=8)
    program = rc.compile(model, token_batch(2, 8))
    attended = program.graph().find_nodes(op="call_function", target=ops.attention)
    assert {ops.AttentionArguments.of(node).starts for node in attended} == {None}
    for batch in (token_batch(2, length) for length in (8, 9, 5, 14)):
        program.zero_grad()
        assert_matches_eager(program, program.step(batch), model, [batch])
