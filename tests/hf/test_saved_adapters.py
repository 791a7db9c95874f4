"""A saved or merged adapter reloads to the same logits, in peft and through `weights=`."""

import copy

import peft
import pytest
import torch
import torch.distributed as dist
import transformers

import ruda_compile as rc
from benchmarks.zoo.tiny import architectures, batch_for, tiny_model
from ruda_compile.errors import CheckpointError, UnsupportedError
from tests.checkpoint.support import assert_identical, compiled
from tests.checkpoint.test_save_pretrained import export
from tests.eager import assert_matches_eager
from tests.hf.support import (
    CAUSAL,
    SEQ2SEQ,
    assert_same_logits,
    bart,
    loaded,
    lora,
    meta_model,
    t5,
    trained,
)
from tests.models import causal_model, token_batch

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

_PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
MERGEABLE = {
    "lora": lora,
    "dora": lambda: lora(use_dora=True),
    "biases": lambda: lora(bias="all"),
    "pissa": lambda: lora(init_lora_weights="pissa"),
    "randomised pissa": lambda: lora(init_lora_weights="pissa_niter_2"),
    "tied embeddings": lambda: lora(target_modules=["embed_tokens"]),
    "tied head": lambda: lora(modules_to_save=["lm_head"]),
    "tokens": lambda: lora(trainable_token_indices=[3, 5]),
    "vera": lambda: peft.VeraConfig(r=4, target_modules=["q_proj"]),
}
UNMERGEABLE = {
    "replicated layers": lambda: lora(layer_replication=[(0, 2), (1, 2)]),
    "prompt": lambda: peft.PromptTuningConfig(**_PROMPT),
    "prefix": lambda: peft.PrefixTuningConfig(**_PROMPT, prefix_projection=True, encoder_hidden_size=8),
    "p-tuning": lambda: peft.PromptEncoderConfig(**_PROMPT, encoder_hidden_size=8),
}
ADAPTERS = MERGEABLE | UNMERGEABLE


def adapted(base, config):
    return trained(peft.get_peft_model(CAUSAL.from_pretrained(base), config))


def reopened(base, adapter, **options):
    return peft.PeftModel.from_pretrained(meta_model(base), adapter, low_cpu_mem_usage=True, **options)


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_reloads_or_merges(base, tmp_path, name):
    model, adapter = adapted(base, ADAPTERS[name]()), tmp_path / "adapter"
    export(model, adapter)
    assert_same_logits(peft.PeftModel.from_pretrained(CAUSAL.from_pretrained(base), adapter), model)
    assert_same_logits(loaded(reopened(base, adapter), adapter), model)
    if name in MERGEABLE:
        export(model, tmp_path / "merged", merge=True)
        assert_same_logits(CAUSAL.from_pretrained(tmp_path / "merged"), model)
    else:
        with pytest.raises(UnsupportedError, match="without merge=True"):
            export(model, tmp_path / "merged", merge=True)


def switch():
    """Its forward scales the head's input if the config ties the head."""
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_heads": 4, "num_experts": 2}
    layers = {"num_layers": 2, "num_decoder_layers": 2}
    return SEQ2SEQ.from_config(
        transformers.SwitchTransformersConfig(vocab_size=67, decoder_start_token_id=0, **sizes, **layers)
    )


@pytest.mark.parametrize(("make", "targets"), [(bart, ["q_proj"]), (t5, ["q"]), (switch, ["q"])])
@pytest.mark.parametrize("copied", ["lm_head", "shared"])
def test_a_merge_keeps_every_side_of_a_broken_tie(tmp_path, make, targets, copied):
    model = trained(peft.get_peft_model(make(), lora(target_modules=targets, modules_to_save=[copied])))
    export(model, tmp_path, merge=True)
    merged, report = SEQ2SEQ.from_pretrained(tmp_path, output_loading_info=True)
    assert not report["missing_keys"]
    assert_same_logits(merged, model)


class ScaledLinear(torch.nn.Linear):
    scale = 1.0

    def forward(self, inputs):
        return super().forward(inputs) * self.scale


def test_a_merge_that_would_change_a_layers_result_is_refused(tmp_path):
    layer = ScaledLinear(8, 8)
    model = trained(peft.get_peft_model(torch.nn.Sequential(layer), lora(target_modules=["0"])))
    export(model, tmp_path, merge=True)
    layer.scale = 2.0
    with pytest.raises(UnsupportedError, match="more than a matmul"):
        export(model, tmp_path, merge=True)


def go_on(base, adapter, folder):
    batches = [token_batch(2, 8, rank) for rank in range(2)]
    program = compiled(reopened(base, adapter, is_trainable=True), weights=adapter, mesh=rc.Mesh(expert=2))
    loss = program.step(batches[dist.get_rank()])
    model = CAUSAL.from_pretrained(base, experts_implementation="eager")
    expected = peft.PeftModel.from_pretrained(model, adapter, is_trainable=True)
    assert_matches_eager(program, loss, expected, batches)
    program.save_pretrained(folder)


@pytest.mark.slow
def test_two_ranks_go_on_from_an_adapter_of_experts(ranks, tmp_path):
    base, first, second = tmp_path / "base", tmp_path / "first", tmp_path / "second"
    causal_model("mixtral", num_hidden_layers=1, intermediate_size=24).save_pretrained(base)
    model = adapted(base, lora(target_parameters=["experts.gate_up_proj", "experts.down_proj"]))
    model.save_pretrained(first)
    ranks.run(2, go_on, base, first, second)
    assert_same_logits(peft.PeftModel.from_pretrained(CAUSAL.from_pretrained(base), second), model)


def test_a_saved_adapter_never_starts_anew(base, tmp_path):
    model = adapted(base, lora())
    model.save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match=r"give weights= its folder"):
        compiled(reopened(base, tmp_path), weights=base)
    assert_same_logits(loaded(reopened(base, tmp_path), [base, tmp_path]), model)
    assert_same_logits(loaded(peft.get_peft_model(meta_model(base), lora()), [base, tmp_path]), model)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (lora(lora_alpha=7), "lora_alpha=6"),
        (lora(target_modules=["q_proj"]), "no place for"),
        (lora(target_modules=["q_proj", "o_proj", "v_proj"]), "lacks"),
        (None, "has none to load it into"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(base, tmp_path, config, message):
    adapted(base, lora()).save_pretrained(tmp_path)
    model = peft.get_peft_model(meta_model(base), config) if config else meta_model(base)
    with pytest.raises(CheckpointError, match=message):
        compiled(model, weights=tmp_path)


@pytest.mark.parametrize("name", ["lora", "biases", "randomised pissa", "tied embeddings"])
def test_the_base_replaces_nothing_that_a_loaded_adapter_brought(base, tmp_path, name):
    model = adapted(base, ADAPTERS[name]())
    model.get_input_embeddings().weight.data += name == "tied embeddings"
    export(model, tmp_path)
    again = peft.PeftModel.from_pretrained(CAUSAL.from_config(meta_model(base).config), tmp_path)
    if name != "lora":
        with pytest.raises(CheckpointError, match=r"weights=\[base, adapter\]"):
            compiled(again, weights=base)
    assert_same_logits(loaded(again, base if name == "lora" else [base, tmp_path]), model)


def test_keys_that_peft_renames_as_it_loads_are_found_again(tmp_path):
    name = "causal/laguna"
    if name not in architectures():
        pytest.skip("this transformers has no Laguna")
    model = tiny_model(name, batch_for(name, 2, 8))
    wrapped = trained(peft.get_peft_model(copy.deepcopy(model), lora(target_modules="all-linear")))
    export(wrapped, tmp_path)
    assert_same_logits(peft.PeftModel.from_pretrained(model, tmp_path), wrapped)


def test_an_adapter_that_transformers_has_added(base, tmp_path):
    model, again = CAUSAL.from_pretrained(base), meta_model(base)
    for each in (model, again):
        each.add_adapter(lora(modules_to_save=["lm_head"]))
    export(trained(model), tmp_path)
    assert_same_logits(CAUSAL.from_pretrained(tmp_path), model)
    assert_same_logits(loaded(again, tmp_path), model)


def test_several_adapters_are_saved_and_read_by_their_names(base, tmp_path):
    model = adapted(base, lora())
    model.add_adapter("other", lora(r=2, init_lora_weights=False))
    export(model, tmp_path)
    again = reopened(base, tmp_path)
    again.load_adapter(tmp_path / "other", "other", low_cpu_mem_usage=True)
    assert_identical(loaded(again, tmp_path).state_dict(), model.state_dict())


def test_an_adapter_holds_what_its_base_would_not_give_back(tmp_path):
    """Here a pooler that the files lack, and a buffer that training has changed."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=67, **sizes)).save_pretrained(
        tmp_path / "a"
    )
    bart().save_pretrained(tmp_path / "b")
    for kind, folder, target in [(transformers.BertModel, "a", "query"), (SEQ2SEQ, "b", "q_proj")]:
        model = peft.get_peft_model(kind.from_pretrained(tmp_path / folder), lora(target_modules=[target]))
        getattr(model, "final_logits_bias", torch.zeros(())).add_(1)
        export(model, tmp_path / "out")
        again = peft.PeftModel.from_pretrained(kind.from_pretrained(tmp_path / folder), tmp_path / "out")
        assert_identical(again.state_dict(), model.state_dict())


@pytest.mark.slow
def test_a_program_saves_its_prefix(base, tmp_path):
    model = adapted(base, peft.PrefixTuningConfig(**_PROMPT))
    compiled(model).save_pretrained(tmp_path)
    assert_same_logits(peft.PeftModel.from_pretrained(CAUSAL.from_pretrained(base), tmp_path), model)


def test_an_adapter_is_saved_in_training_mode(base, tmp_path):
    """With the `kernels` package, a loaded model looks for its device at each change of mode."""
    model = trained(peft.get_peft_model(CAUSAL.from_pretrained(base), lora())).train()
    compiled(model).save_pretrained(tmp_path)
    assert_same_logits(peft.PeftModel.from_pretrained(CAUSAL.from_pretrained(base), tmp_path), model)
