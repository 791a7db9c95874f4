"""The model and the tokenizer that need no download."""

from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

BYTE_VOCABULARY = 256
_END_TOKEN = "<|endoftext|>"


def byte_tokenizer() -> Any:
    """A token's id is its byte of UTF-8. No text holds byte 0, so id 0 ends a document."""
    vocabulary = {symbol if byte else _END_TOKEN: byte for byte, symbol in bytes_to_unicode().items()}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_END_TOKEN, pad_token=_END_TOKEN)


def small_moe_config() -> Any:
    return AutoConfig.for_model(
        "qwen3_moe",
        vocab_size=BYTE_VOCABULARY,
        hidden_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        num_experts=8,
        num_experts_per_tok=2,
        moe_intermediate_size=128,
        norm_topk_prob=True,
        max_position_embeddings=2048,
        eos_token_id=0,
    )
