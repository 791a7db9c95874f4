"""A model on the meta device gets its values from files, or from its own initialisers."""

import json
import warnings

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import ruda_compile as rc
from ruda_compile.errors import CheckpointError, MeshError, UnsupportedError
from ruda_compile.hf.weights import StartingValues
from ruda_compile.storage import tensor_files
from tests.checkpoint.support import assert_identical, compiled, on_meta
from tests.eager import assert_matches_eager
from tests.models import Regressor, causal_model, feature_batch, token_batch


def values_of(model, weights=None, seed=0):
    return {name: each.full() for name, each in StartingValues(model, weights, seed).values.items()}


def tensors_of(model):
    return {name: each.detach() for name, each in (*model.named_parameters(), *model.named_buffers())}


def rewrite(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file({name: each.clone() for name, each in tensors.items()}, folder / "model.safetensors")


@pytest.fixture
def llama(tmp_path):
    model = causal_model("llama")
    model.save_pretrained(tmp_path)
    return model


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_neox", "mixtral", "qwen3_moe", "deepseek_v3"])
@pytest.mark.parametrize("file_size", ["1GB", "20KB"])
def test_every_tensor_is_as_it_was_saved(tmp_path, kind, file_size):
    model = causal_model(kind)
    model.save_pretrained(tmp_path, max_shard_size=file_size)
    assert_identical(values_of(on_meta(model), tmp_path), tensors_of(model))
    assert not StartingValues(on_meta(model), tmp_path, 0).doubts


def load_and_step(folder):
    model, read = causal_model("mixtral", tie_word_embeddings=True), []
    original = tensor_files._read

    def counting(*args):
        read.append(original(*args))
        return read[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensor_files, "_read", counting)
        patch.setattr("ruda_compile.storage.model_folders._sampled_digest", lambda tensors: "")
        program = compiled(on_meta(model), weights=folder, mesh=rc.Mesh(2, 2))
    assert_identical(program.full_state_dict(), model.state_dict())
    loss = program.step(token_batch(2, 8, dist.get_rank()))
    assert_matches_eager(program, loss, model, [token_batch(2, 8, rank) for rank in range(4)])
    return sum(map(len, read))


def test_ranks_read_each_element_once_between_them_and_the_head_stays_tied(ranks, tmp_path):
    model = causal_model("mixtral", tie_word_embeddings=True)
    model.save_pretrained(tmp_path)
    assert any("experts.4.w1" in key for key in load_file(tmp_path / "model.safetensors"))
    assert sum(ranks.run(4, load_and_step, tmp_path)) == model.num_parameters()


def initialised_mixtral(seed, expert):
    model = on_meta(causal_model("mixtral", tie_word_embeddings=True))
    torch.manual_seed(seed + (dist.get_rank() if dist.is_initialized() else 0))
    return compiled(model, mesh=rc.Mesh(expert=expert)).full_state_dict()


@pytest.mark.slow
def test_a_seed_gives_the_same_weights_on_any_mesh(ranks):
    alone = initialised_mixtral(3, 1)
    assert_identical(ranks.run(4, initialised_mixtral, 3, 2), [alone] * 4)
    assert not torch.equal(initialised_mixtral(4, 1)["lm_head.weight"], alone["lm_head.weight"])


@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3_moe", "deepseek_v3"])
def test_initial_values_are_distributed_as_the_models_own(kind):
    config = causal_model(kind).config
    expected = tensors_of(transformers.AutoModelForCausalLM.from_config(config))
    found = values_of(on_meta(causal_model(kind)))
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        if values.dim() == 1 or not values.any():
            assert_identical(found[name], values)
        else:
            assert found[name].std().item() == pytest.approx(values.std().item(), rel=0.25), name
    matrices = [values.flatten()[0].item() for values in found.values() if values.dim() > 1 and values.any()]
    assert len(set(matrices)) == len(matrices)


def test_a_plain_module_is_initialised_or_told_what_is_missing(tmp_path):
    with torch.device("meta"):
        layers, model = nn.Sequential(nn.Linear(50, 7), nn.BatchNorm1d(7)), Regressor()
    found = values_of(layers)
    assert 0.13 < found["0.weight"].max() < 50**-0.5
    assert_identical(
        {key: found[f"1.{key}"] for key in layers[1].state_dict()}, nn.BatchNorm1d(7).state_dict()
    )
    with pytest.raises(UnsupportedError, match=r"gain has no values.*reset_parameters"):
        rc.compile(model, feature_batch(2))
    save_file(Regressor().state_dict(), tmp_path / "mine.safetensors")
    program = rc.compile(model, feature_batch(2), weights=tmp_path / "mine.safetensors")
    assert_identical(program.full_state_dict(), Regressor().state_dict())
    assert model.gain.is_meta


@pytest.mark.parametrize("garbage", [torch.nan, 0.0])
def test_tables_that_no_file_holds_are_rebuilt(llama, tmp_path, garbage):
    model = on_meta(llama).to_empty(device="cpu")
    model.tie_weights()
    for buffer in model.buffers():
        buffer.fill_(garbage)
    assert_identical(values_of(model, tmp_path), tensors_of(llama))


def test_a_table_that_cannot_be_rebuilt_is_named(tmp_path):
    save_file(Regressor().state_dict(), tmp_path / "model.safetensors")
    model = Regressor()
    model.register_buffer("angles", torch.full((3,), torch.nan), persistent=False)
    with pytest.raises(UnsupportedError, match="angles has no values"):
        rc.compile(model, feature_batch(2), weights=tmp_path)


def test_a_new_head_is_initialised_and_mentioned(llama, tmp_path):
    start = StartingValues(on_meta(llama, transformers.AutoModelForSequenceClassification), tmp_path, 0)
    assert start.doubts == [f"{tmp_path} lacks score.weight, which will start untrained."]
    assert start.values["score.weight"].full().std().item() == pytest.approx(0.2, rel=0.3)
    assert_identical(start.values["model.norm.weight"].full(), llama.model.norm.weight.data)


def test_layers_that_the_model_has_no_place_for_are_mentioned(llama, tmp_path):
    (doubt,) = StartingValues(on_meta(llama, num_hidden_layers=1), tmp_path, 0).doubts
    assert "no place for model.layers.1." in doubt


def test_weights_saved_without_the_base_prefix_or_in_bf16(llama, tmp_path):
    llama.bfloat16().model.save_pretrained(tmp_path)
    found = values_of(on_meta(llama), tmp_path)
    assert_identical(
        {name: found[name] for name, _ in llama.named_parameters()}, dict(llama.named_parameters())
    )


def test_adapters_start_as_peft_starts_them(tmp_path):
    model = causal_model("mixtral")
    model.save_pretrained(tmp_path)
    config = peft.LoraConfig(
        r=4, target_modules=["q_proj"], target_parameters=["experts.down_proj"], modules_to_save=["lm_head"]
    )
    found = values_of(peft.get_peft_model(on_meta(model), config), tmp_path)
    expected = tensors_of(peft.get_peft_model(model, config))
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        if "lora_A" in name:
            assert found[name].std().item() == pytest.approx(values.std().item(), rel=0.3)
        else:
            assert_identical(found[name], values)


def test_a_tie_of_ones_own_that_the_files_contradict_is_refused(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    model[1].weight = model[0].weight
    with pytest.raises(CheckpointError, match=r"ties 1\.weight to 0\.weight, but they differ"):
        values_of(model, tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "lacks model.norm.weight"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(3)}), r"norm.weight is .*\[3\]"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(32).int()}), "is torch.int32"),
    ],
)
def test_weights_that_do_not_fit_are_refused_by_name(llama, tmp_path, change, message):
    rewrite(tmp_path, change)
    with pytest.raises(CheckpointError, match=message):
        compiled(on_meta(llama), weights=tmp_path)


@pytest.mark.parametrize("lost", ["experts.2.w1", "experts.4.", "experts.0."])
def test_a_missing_expert_is_refused(tmp_path, lost):
    model = causal_model("mixtral")
    model.save_pretrained(tmp_path)
    rewrite(tmp_path, lambda tensors: [tensors.pop(key) for key in list(tensors) if lost in key])
    with pytest.raises(CheckpointError, match="experts"):
        compiled(on_meta(model), weights=tmp_path)


def test_folders_that_cannot_be_used_say_why(llama, tmp_path):
    def refusal(weights):
        with pytest.raises(CheckpointError) as caught:
            compiled(on_meta(llama), weights=weights)
        return str(caught.value)

    file, index = tmp_path / "model.safetensors", tmp_path / "model.safetensors.index.json"
    assert "There is no folder" in refusal(tmp_path / "absent")
    assert "neither a folder nor" in refusal(llama.state_dict().keys())
    file.write_bytes(file.read_bytes()[:-1])
    assert f"{file} is damaged" in refusal(tmp_path)
    file.rename(tmp_path / "pytorch_model.bin")
    assert "no safetensors weights" in refusal(tmp_path)
    index.write_text(json.dumps({"weight_map": {"a": "../model.safetensors"}}))
    assert "must list files in its folder" in refusal(tmp_path)
    index.write_text(json.dumps({"weight_map": {"a": "second.safetensors"}}))
    assert "second.safetensors is missing" in refusal(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": "gptq"}}))
    assert "quantised (gptq)" in refusal(tmp_path)


def different_values(folder):
    rank, batch, model = dist.get_rank(), feature_batch(2), Regressor()
    model.body[0].weight.data[-1, -1] += rank
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert_identical(rc.compile(model, batch).full_state_dict(), Regressor().state_dict())
        assert ["such as body.0.weight" in str(each.message) for each in caught] == [True] * (rank == 0)
    assert_identical(
        rc.compile(model.to("meta") if rank else model, batch).full_state_dict(), Regressor().state_dict()
    )
    save_file({key: each + rank for key, each in Regressor().state_dict().items()}, folder / str(rank))
    with pytest.raises(MeshError, match="rank 1 and rank 0 disagree on the weights"):
        rc.compile(Regressor(), batch, weights=folder / str(rank))


def test_ranks_never_mix_different_weights(ranks, tmp_path):
    ranks.run(2, different_values, tmp_path)


@pytest.mark.slow
def test_a_hub_model_by_name():
    name = "HuggingFaceTB/SmolLM2-135M"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    assert_identical(values_of(on_meta(model), name), tensors_of(model))
