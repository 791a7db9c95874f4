import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ruda_compile.cli.built_in import byte_tokenizer
from ruda_compile.cli.models import checked_seq_len, find_model
from ruda_compile.errors import UsageError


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


def test_a_quantised_model_is_never_loaded_whole(config_folder):
    folder = config_folder(quantization_config={"quant_method": "fp8"})
    (folder / "model.safetensors").touch()
    with pytest.raises(UsageError, match="is quantised"):
        find_model(str(folder)).build()


def test_damaged_weights_are_refused(config_folder):
    folder = config_folder()
    (folder / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(UsageError, match="Cannot load the weights"):
        find_model(str(folder)).build()


@pytest.mark.parametrize(("model_type", "positions"), [("gpt2", 64), ("roberta", 62), ("bloom", None)])
def test_a_length_is_refused_only_if_the_model_cannot_take_it(config_folder, model_type, positions):
    folder = config_folder(model_type, **{} if positions else {"max_position_embeddings": None})
    model, _ = find_model(str(folder)).build()
    length = positions or 128

    assert checked_seq_len(None, model) == checked_seq_len(length, model) == length
    model(torch.full((1, length), 5))
    if positions:
        with pytest.raises(UsageError, match=f"Use {positions} or less"):
            checked_seq_len(positions + 1, model)
        with pytest.raises((IndexError, RuntimeError)):
            model(torch.full((1, positions + 1), 5))


@pytest.mark.parametrize("model_type", ["bert", "bert-generation", "xlm"])
def test_an_encoder_that_predicts_tokens_does_not_see_them(config_folder, model_type):
    model, _ = find_model(str(config_folder(model_type))).build()
    logits = model.eval()(torch.tensor([[5, 6, 7], [5, 6, 8]])).logits
    torch.testing.assert_close(logits[0, :2], logits[1, :2])
