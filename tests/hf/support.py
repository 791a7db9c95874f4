"""Loads and saves as a program does, without the cost of compiling."""

import copy

import peft
import torch
import transformers

from ruda_compile.hf.bare import first_names, like, tensors_of
from ruda_compile.hf.quantizing import packed_as_stored
from ruda_compile.hf.weights import StartingValues
from tests.models import VOCABULARY, token_batch

CAUSAL, SEQ2SEQ = transformers.AutoModelForCausalLM, transformers.AutoModelForSeq2SeqLM


def loaded(model, weights):
    """An eager model with the values that `compile(model, weights=weights)` starts from."""
    model = packed_as_stored(model, weights)
    values, names = StartingValues(model, weights, 0).values, first_names(model)
    filled = {
        id(each): like(each, values[names[id(each)]].full().to(each.dtype))
        for each in tensors_of(model).values()
    }
    return copy.deepcopy(model, filled)


def meta_model(folder, kind=CAUSAL):
    with torch.device("meta"):
        return kind.from_config(transformers.AutoConfig.from_pretrained(folder))


def lora(**options):
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "o_proj"], **options})


def trained(model):
    """Every trainable tensor has moved."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    return model.eval()


def t5(**options):
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 4}
    config = transformers.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, **sizes, **options)
    return SEQ2SEQ.from_config(config)


def bart():
    torch.manual_seed(0)
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
    config = transformers.BartConfig(vocab_size=VOCABULARY, d_model=32, init_std=0.2, **sizes)
    return SEQ2SEQ.from_config(config)


def assert_same_logits(actual, expected):
    with torch.no_grad():
        logits = [model.eval()(**token_batch(2, 8)).logits for model in (actual, expected)]
    torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)
