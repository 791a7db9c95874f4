"""What `weights=` loads is what `from_pretrained` loads."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import ruda_compile as rc
from ruda_compile.errors import CheckpointError
from tests.checkpoint.support import assert_identical, compiled
from tests.eager import assert_matches_eager
from tests.hf.support import CAUSAL, SEQ2SEQ, assert_same_logits, loaded, meta_model, t5
from tests.models import causal_model, token_batch


def change_config(folder, **settings):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def add_tensors(folder, tensors):
    save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors")


@pytest.mark.parametrize(("make", "kind"), [(t5, SEQ2SEQ), (lambda: causal_model("llama"), CAUSAL)])
def test_a_head_that_the_files_hold_apart_is_not_tied(tmp_path, make, kind):
    model = make()
    model.save_pretrained(tmp_path)
    add_tensors(tmp_path, {"lm_head.weight": torch.randn_like(model.lm_head.weight)})
    expected, empty, batch = kind.from_pretrained(tmp_path), meta_model(tmp_path, kind), token_batch(2, 8)
    program = rc.compile(empty.eval(), batch, weights=tmp_path)
    assert_matches_eager(program, program.step(batch), expected, [batch])
    assert empty.lm_head.weight is empty.get_input_embeddings().weight
    program.save_pretrained(tmp_path / "out")
    assert_identical(kind.from_pretrained(tmp_path / "out").state_dict(), expected.state_dict())


def test_a_model_that_loading_has_untied_is_still_followed(tmp_path):
    source = causal_model("llama", num_hidden_layers=1)
    source.save_pretrained(tmp_path)
    add_tensors(tmp_path, {"lm_head.weight": torch.randn_like(source.lm_head.weight)})
    expected, empty, batch = CAUSAL.from_pretrained(tmp_path), meta_model(tmp_path), token_batch(2, 8)
    program = rc.compile(empty, batch, weights=tmp_path)
    for model in (empty, expected):
        model.model.layers[0].self_attn.scaling = 1.5
        model.model.norm.requires_grad_(False)
        model.model.norm.register_forward_hook(lambda module, args, result: 2 * result)
    assert_matches_eager(program, program.step(batch), expected, [batch])


def test_a_tie_that_to_empty_has_cut_is_restored(base):
    model = loaded(meta_model(base).to_empty(device="cpu"), base)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same_logits(model, CAUSAL.from_pretrained(base))


def test_a_new_head_never_starts_from_nan(base):
    model = meta_model(base, transformers.AutoModelForSequenceClassification).to_empty(device="cpu")
    model.score.weight.data.fill_(torch.nan)
    assert loaded(model, base).score.weight.isfinite().all()


@pytest.mark.slow
def test_flan_t5_by_name(tmp_path):
    name, batch = "google/flan-t5-small", token_batch(2, 8)
    expected = SEQ2SEQ.from_pretrained(name)
    program = rc.compile(meta_model(name, SEQ2SEQ).eval(), batch, weights=name)
    assert_identical(program.full_state_dict(), expected.state_dict())
    assert float(program.step(batch).global_mean()) == pytest.approx(expected(**batch).loss.item(), rel=1e-5)
    program.save_pretrained(tmp_path)
    assert_same_logits(SEQ2SEQ.from_pretrained(tmp_path), expected)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("method", ["fbgemm_fp8", "compressed-tensors", "gptq", None])
def test_scaled_weights_are_never_read_without_their_scales(tmp_path, packed, method):
    model, key = causal_model("llama"), "model.layers.0.mlp.up_proj.weight"
    model.save_pretrained(tmp_path)
    empty, narrow = meta_model(tmp_path), model.get_parameter(key).data.to(torch.float8_e4m3fn)
    add_tensors(tmp_path, {key: narrow, f"{key}_scale_inv": torch.ones(1, 1)})
    if method:
        change_config(tmp_path, quantization_config={"quant_method": method})
    with pytest.raises(CheckpointError, match=r"quantised.*unquantised model"):
        compiled(rc.quantize(empty) if packed else empty, weights=tmp_path)


def test_generation_settings_in_an_old_config_are_kept_under_the_users(tmp_path):
    causal_model("llama", num_hidden_layers=1).save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    change_config(tmp_path, num_beams=3, repetition_penalty=1.5, min_length=2)
    models = meta_model(tmp_path), CAUSAL.from_pretrained(tmp_path)
    for model in models:
        model.generation_config.min_length = 4
    compiled(models[0], weights=tmp_path).save_pretrained(tmp_path / "out")
    for model in (models[1], CAUSAL.from_pretrained(tmp_path / "out")):
        settings = model.generation_config
        assert (settings.num_beams, settings.repetition_penalty, settings.min_length) == (3, 1.5, 4)
