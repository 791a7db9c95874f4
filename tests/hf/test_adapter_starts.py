"""With `weights=`, a new adapter starts as if peft had wrapped the loaded model."""

import peft
import pytest
import torch

import ruda_compile as rc
from ruda_compile.errors import CheckpointError, UnsupportedError
from tests.checkpoint.support import assert_identical, compiled
from tests.eager import assert_matches_eager
from tests.hf.support import CAUSAL, assert_same_logits, loaded, lora, meta_model, trained
from tests.models import causal_model, token_batch

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:target_parameters")

FROM_THE_BASE = {
    "dora": lambda: lora(use_dora=True, rank_pattern={"layers.1.self_attn.q_proj": 2}),
    "dora on embeddings": lambda: lora(use_dora=True, target_modules=["embed_tokens"]),
    "pissa": lambda: lora(init_lora_weights="pissa"),
    "olora": lambda: lora(init_lora_weights="olora"),
    "tokens": lambda: lora(trainable_token_indices=[3, 5]),
    "tied copies": lambda: lora(modules_to_save=["embed_tokens"], ensure_weight_tying=True),
    "replicated layers": lambda: lora(layer_replication=[(0, 2), (1, 2)]),
    "ia3": lambda: peft.IA3Config(target_modules=["q_proj", "up_proj"], feedforward_modules=["up_proj"]),
    "norms": lambda: peft.LNTuningConfig(target_modules=["input_layernorm"]),
}


@pytest.mark.parametrize("config", FROM_THE_BASE.values(), ids=FROM_THE_BASE)
def test_on_the_meta_device(base, config):
    model = peft.get_peft_model(meta_model(base), config(), low_cpu_mem_usage=True)
    assert_same_logits(loaded(model, base), peft.get_peft_model(CAUSAL.from_pretrained(base), config()))


@pytest.mark.parametrize("config", FROM_THE_BASE.values(), ids=FROM_THE_BASE)
def test_an_adapter_that_has_values_keeps_them(base, config):
    model = trained(peft.get_peft_model(CAUSAL.from_pretrained(base), config()))
    assert_identical(loaded(model, base).state_dict(), model.state_dict())


@pytest.mark.slow
def test_pissa_trains_as_in_peft(base):
    config, batch = FROM_THE_BASE["pissa"], token_batch(2, 8)
    model = peft.get_peft_model(meta_model(base), config(), low_cpu_mem_usage=True)
    program = rc.compile(model, batch, weights=base)
    expected = peft.get_peft_model(CAUSAL.from_pretrained(base), config())
    assert_matches_eager(program, program.step(batch), expected, [batch])


def test_magnitudes_of_random_weights_follow_the_loaded_ones(base):
    model = peft.get_peft_model(CAUSAL.from_config(meta_model(base).config), lora(use_dora=True))
    assert_same_logits(loaded(model, base), CAUSAL.from_pretrained(base))


def test_factors_of_other_weights_are_refused(base):
    model = peft.get_peft_model(CAUSAL.from_config(meta_model(base).config), FROM_THE_BASE["pissa"]())
    with pytest.raises(CheckpointError, match="from the model's own weights"):
        compiled(model, weights=base)


def test_a_prompt_is_drawn_from_the_loaded_embeddings(base):
    config = peft.PromptTuningConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=3, prompt_tuning_init="SAMPLE_VOCAB"
    )
    model = loaded(peft.get_peft_model(meta_model(base), config), base)
    prompt, table = model.prompt_encoder["default"].embedding.weight, model.get_input_embeddings().weight
    assert (prompt[:, None] == table).all(-1).any(-1).all()


def test_factors_that_share_their_memory_are_refused(base):
    config = lora(target_modules=["embed_tokens", "lm_head"], ensure_weight_tying=True)
    with pytest.raises(UnsupportedError, match="ensure_weight_tying"):
        compiled(peft.get_peft_model(meta_model(base), config, low_cpu_mem_usage=True), weights=base)


def test_pissa_is_taken_out_before_packing(base):
    config = FROM_THE_BASE["pissa"]
    model = rc.quantize(peft.get_peft_model(meta_model(base), config(), low_cpu_mem_usage=True))
    expected = rc.quantize(peft.get_peft_model(CAUSAL.from_pretrained(base), config()))
    assert_same_logits(loaded(model, base), expected)


@pytest.mark.parametrize(
    "options", [{"init_lora_weights": "olora"}, {"target_parameters": ["experts.down_proj"]}]
)
def test_an_adapter_that_came_after_packing_and_missed_its_weights_is_refused(options):
    model = peft.get_peft_model(rc.quantize(causal_model("mixtral")), lora(**options))
    with pytest.raises(UnsupportedError, match=r"rc\.quantize after adding"):
        compiled(model)


def test_a_merge_into_packed_weights_is_refused():
    model = rc.quantize(trained(peft.get_peft_model(causal_model("llama"), lora())))
    model.merge_adapter()
    with pytest.raises(UnsupportedError, match="cannot merge into"):
        compiled(model)


def test_a_cast_leaves_the_scales_of_packed_weights_alone():
    layer = rc.quantize(causal_model("llama")).model.layers[0].mlp.up_proj
    scales = layer.weight_scales.clone()
    assert layer.bfloat16().weight.dtype == torch.bfloat16
    assert_identical(layer.weight_scales.data, scales)
