import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ruda_compile.cli.built_in import byte_tokenizer
from ruda_compile.cli.models import checked_seq_len, find_model
from ruda_compile.cli.options import UsageError


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3_moe", "mixtral", "gpt2"])
def test_the_saved_byte_tokenizer_loads_beside_any_model(config_folder, model_type):
    folder = config_folder(model_type)
    byte_tokenizer().save_pretrained(folder)
    text = " Naïve ,  bytes ✅\n"

    tokenizer = AutoTokenizer.from_pretrained(folder)

    assert tokenizer(text)["input_ids"] == list(text.encode())
    assert tokenizer.decode(list(text.encode())) == text
    assert tokenizer.eos_token_id == 0


def test_a_config_alone_means_random_weights_and_bytes(config_folder):
    source = find_model(str(config_folder()))
    assert not source.pretrained
    assert source.tokenizer(source.config)("hi")["input_ids"] == [104, 105]
    assert all(parameter.is_meta for parameter in source.build(weights=False)[0].parameters())


def test_saved_weights_are_loaded_and_widened(config_folder):
    folder = config_folder()
    saved = AutoModelForCausalLM.from_config(find_model(str(folder)).config, dtype=torch.bfloat16)
    saved.save_pretrained(folder)

    model, _ = find_model(str(folder)).build()

    torch.testing.assert_close(model.lm_head.weight, saved.lm_head.weight.float(), rtol=0, atol=0)


def test_damaged_weights_are_refused(config_folder):
    folder = config_folder()
    (folder / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(UsageError, match="Cannot load the weights"):
        find_model(str(folder)).build()


def test_the_default_length_respects_the_models_positions(config_folder):
    assert checked_seq_len(None, find_model(str(config_folder("gpt2"))).config) == 64
    assert checked_seq_len(None, None) == 128
