"""Settings of the text architectures that shrinking a default configuration does not give."""

from typing import Any

_MIXED = ["linear_attention", "full_attention"]
_SECTIONED_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
# What a default configuration leaves open, or what the patterns would break.
OWN_SETTINGS: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 101, "use_cache": False},
    "codegen": {"n_head": 4},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _SECTIONED_ROPE}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        **dict.fromkeys(["n_input_layers", "n_recurrent_layers", "n_output_layers"], 1),
    },
    "dots3_note_text": {"per_layer_config": {1: {"kv_lora_rank": 8, "qk_nope_head_dim": 8}}},
    "dots3_note_audio_encoder": {"adapter_input_size": 32, "adapter_output_size": 32},
    "dots3_note_vision_encoder": {"adapter_in_dim": 32, "adapter_out_dim": 32},
    "esm": {"vocab_size": 96, "mask_token_id": 5},
    "esmc": {"vocab_size": 96},
    "falcon_h1": {"mamba_d_head": 16},
    "granitemoehybrid": {"layer_types": _MIXED},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "index_layers": [1],
        "kv_source_layers": [0, 1],
        "index_num_heads": 1,
        "index_pool_size": 8,
        "index_compression": 2,
        "index_num_local_tokens": 2,
        "index_num_sink_tokens": 1,
        "mlp_only_layers": [0],
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"qk_head_dim": 16, "head_dim": 8},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_attention_heads": 4},
    "perceiver": {"d_latents": 32, "num_latents": 6, "num_self_attends_per_block": 2},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 4,
        "indexer_compress_ratio": 2,
    },
    "reformer": {
        "axial_pos_embds": False,
        "attn_layers": ["local", "lsh"],
        "hash_seed": 0,
        "feed_forward_size": 48,
    },
    "vibevoice_acoustic_tokenizer_encoder": {"num_filters": 2},
    "vibevoice_asr": {"acoustic_tokenizer_chunk_size": 3200},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "use_cache": False},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["hybrid", "linear_attention", "hybrid"],
        "attention_hidden_size": 64,
        "attention_head_dim": 32,
    },
}

# The sweep compiles for 9 tokens and runs on 11, so a length of 10 has one on either side.
_SCALED = {"factor": 4.0, "original_max_position_embeddings": 16}
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_SCALED}
_YARN = {"rope_type": "yarn", **_SCALED}
_DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}, "max_position_embeddings": 10}
_GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2}
_TIED = {"tie_word_embeddings": True}
_BALANCED = {"output_router_logits": True}
_GATED = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
_RELATIVE = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_biased_input": False}
_MULTIPLIERS = {
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.1,
    "logits_scaling": 8.0,
}


def _long_rope(pairs: int, **more: float) -> dict[str, Any]:
    factors = {
        "short_factor": [1 + at / 8 for at in range(pairs)],
        "long_factor": [2.0 + at for at in range(pairs)],
    }
    return {"rope_type": "longrope", "original_max_position_embeddings": 10, **factors, **more}


# The kinds of option that published checkpoints turn on and default configurations leave off, at a tiny size.
PUBLISHED: dict[str, dict[str, Any]] = {
    "cohere": {"use_qk_norm": True, **_GROUPED},
    "deberta": _RELATIVE,
    "deberta-v2": {
        **_RELATIVE,
        "position_buckets": 8,
        "norm_rel_ebd": "layer_norm",
        "share_att_key": True,
        "conv_kernel_size": 3,
    },
    "deepseek_v2": {
        "rope_parameters": {**_YARN, "mscale": 0.707, "mscale_all_dim": 0.707},
        "q_lora_rank": None,
    },
    "deepseek_v3": {"rope_parameters": {**_YARN, "mscale": 1.0, "mscale_all_dim": 1.0}},
    "esm": {"position_embedding_type": "rotary", "token_dropout": True},
    "exaone4": {"rope_parameters": _LLAMA3, **_TIED},
    "falcon": {"new_decoder_architecture": True, "num_attention_heads": 4, "num_kv_heads": 2},
    "gemma2": {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 2.0, **_GROUPED},
    "gemma3_text": {"rope_parameters": {"full_attention": {"rope_type": "linear", "factor": 8.0}}},
    "gemma3n_text": {"altup_coef_clip": 0.1},
    "glm4_moe": {"use_qk_norm": True, "attention_bias": True},
    "gpt_neox": {"use_parallel_residual": False},
    "granite": {**_MULTIPLIERS, **_TIED},
    "granitemoe": {**_MULTIPLIERS, **_TIED},
    "hunyuan_v1_dense": {
        "rope_parameters": {"rope_type": "dynamic", "alpha": 1000.0, "factor": 1.0},
        **_TIED,
    },
    "internlm3": _DYNAMIC,
    "llama": {"rope_parameters": _LLAMA3, **_GROUPED, **_TIED},
    "llama4_text": {
        "rope_parameters": _LLAMA3,
        "num_experts_per_tok": 1,
        "no_rope_layers": [1, 0],
        "floor_scale": 4,
    },
    "longt5": {
        **_GATED,
        "encoder_attention_type": "transient-global",
        "local_radius": 3,
        "global_block_size": 2,
    },
    "minicpm3": {"rope_parameters": _long_rope(4)},
    "mistral": _GROUPED,
    "mixtral": {**_BALANCED, **_GROUPED},
    "mpt": {"attn_config": {"clip_qkv": 0.5}},
    "nllb-moe": {"encoder_sparse_step": 2, "decoder_sparse_step": 2},
    "olmo": {"clip_qkv": 0.5},
    "olmo3": {"rope_parameters": {"full_attention": _YARN}},
    "opt": {"do_layer_norm_before": False, "word_embed_proj_dim": 16},
    "phi3": {
        "rope_parameters": _long_rope(6, partial_rotary_factor=0.75),
        "original_max_position_embeddings": 10,
        "sliding_window": 4,
        **_TIED,
    },
    "phimoe": {
        "rope_parameters": _long_rope(8, short_mscale=1.1, long_mscale=1.2),
        "attention_bias": True,
        "lm_head_bias": True,
    },
    "qwen2": {
        "rope_parameters": _YARN,
        "use_sliding_window": True,
        "sliding_window": 4,
        "layer_types": ["full_attention", "sliding_attention"],
        **_GROUPED,
        **_TIED,
    },
    "qwen3": {"rope_parameters": _YARN, **_GROUPED, **_TIED},
    "qwen3_moe": {"norm_topk_prob": True, **_BALANCED},
    "stablelm": {"qk_layernorm": True, "use_qkv_bias": True, "use_parallel_residual": True},
    "starcoder2": {"sliding_window": 4},
    "switch_transformers": {"expert_capacity": 3},
    "t5": _GATED,
    "t5gemma2_decoder": _GROUPED,
    "t5gemma2_text": _GROUPED,
}


def text_settings(kind: str, shrunk: dict[str, Any], as_published: bool) -> dict[str, Any]:
    """What replaces the `shrunk` settings of that model type."""
    published = PUBLISHED.get(kind, {}) if as_published else {}
    settings = OWN_SETTINGS.get(kind, {}) | published
    if "rope_parameters" in published:
        settings["rope_parameters"] = _merged(shrunk["rope_parameters"], settings["rope_parameters"])
    return settings


def _merged(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    return old | {key: _merged(old[key], own) if isinstance(own, dict) else own for key, own in new.items()}
