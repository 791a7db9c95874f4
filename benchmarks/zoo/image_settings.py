"""Settings of the models of images and text that shrinking a default configuration does not give."""

import re
from typing import Any

IMAGE_TOKEN, START_TOKEN = 3, 2
# From here on, tokens may stand for the codes of a quantised image.
FIRST_CODE = 80
_PATCH, _SIDE = 4, 16
# Each setting that a configuration has takes the value of the first pattern that its whole name matches.
_COMMON = {
    r"image_token_(id|index)|image_placeholder_token_id": IMAGE_TOKEN,
    r"(video|audio)_token_(id|index)|(video|audio)_(start|end)_token_id": 0,
    r"(spatial_)?patch_size": _PATCH,
    r"image_size": _SIDE,
    r"max_position_embeddings|max_length": 256,
    r"image_grid_pinpoints": [[_SIDE * high, _SIDE * wide] for high in (1, 2) for wide in (1, 2)],
    r"deepstack_visual_indexes": [0],
    r"insert_layer_id": 0,
    r"fullatt_block_indexes": [1],
    r"num_position_embeddings|num_patches": 16,
    r"mm_tokens_per_image|num_query_tokens|latent_query_num|resampler_n_latents": 4,
    r"vision_feature_layers": [-2, -1],
    r"projection_dim|vision_output_dim|projector_(in|out)put_dim|out_channels|output_channels": 32,
}
_VQ = {"base_channels": 32, "channel_multiplier": [1, 1], "num_res_blocks": 1, "attn_resolutions": []}
_CODES = {code: "".join(chr(ord("A") + int(digit)) for digit in str(code)) for code in range(16)}
_SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 2}
_GEMMA4 = {"patch_size": _PATCH, "pooling_kernel_size": 2}
OWN_SETTINGS: dict[str, dict[str, Any]] = {
    "aria": {"projector_patch_to_query_dict": {16: 4}},
    "chameleon": {
        "vocabulary_map": {"<image>": IMAGE_TOKEN}
        | {f"IMGIMG{own}Z": FIRST_CODE + at for at, own in _CODES.items()}
    },
    "chameleon_vqgan": _VQ | {"resolution": 8, "latent_channels": 32, "num_embeddings": 16},
    "florence_vision": {
        **{key: [1, 1] for key in ("depths", "patch_padding")},
        **{key: [2, 2] for key in ("patch_stride", "num_heads", "num_groups")},
        **{"patch_size": [3, 3], "patch_prenorm": [False, True], "embed_dim": [16, 32], "window_size": 4},
    },
    "gemma4": {"vision_config": _SMALL | _GEMMA4 | {"num_key_value_heads": 2, "head_dim": 16}},
    "gemma4_unified": {"vision_config": _GEMMA4 | {"mm_embed_dim": 32, "output_proj_dims": 32}},
    "glm5_next_text": {"index_kpool": 2},
    "janus_vqgan": _VQ | {"latent_channels": 32, "num_embeddings": 16, "num_patches": 4},
    "llama4_vision_model": {"intermediate_size": 128},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "mllama_vision_model": {"intermediate_layers_indices": [0], "vision_output_dim": 64},
    "muse_glimmer": {"out_hidden_size": 128},
    "muse_spark": {"out_hidden_size": 128},
    "pp_formulanet_vision": {f"post_conv_{part}_channels": 32 for part in ("in", "mid", "out")},
    "qwen2_5_omni_thinker": {"vision_start_token_id": START_TOKEN},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": START_TOKEN},
    "vision-encoder-decoder": {"pad_token_id": 0},
}


def image_settings(config: Any, shrunk: dict[str, Any]) -> dict[str, Any]:
    """What replaces the `shrunk` settings of a model, or of a part of one."""
    found = {}
    for key, old in shrunk.items():
        new = next((value for pattern, value in _COMMON.items() if re.fullmatch(pattern, key)), None)
        is_pair = isinstance(old, list | tuple) and isinstance(new, int)
        if new is not None and (old is not None or "token" in key):
            found[key] = [new] * len(old) if is_pair else new
    if "window_size" in shrunk and "spatial_merge_size" in shrunk:
        found["window_size"] = 4 * _PATCH
    rope = shrunk.get("rope_parameters") or {}
    if (
        "mrope_section" in {*rope, *getattr(config, "ignore_keys_at_rope_validation", ())}
        and "rope_type" in rope
    ):
        width = shrunk.get("qk_rope_head_dim") or shrunk.get("head_dim")
        width = width or shrunk["hidden_size"] // shrunk["num_attention_heads"]
        pairs = int(width * rope.get("partial_rotary_factor", 1)) // 2
        found["rope_parameters"] = rope | {"mrope_section": [pairs // 3, pairs // 3, pairs - pairs // 3 * 2]}
    return found | OWN_SETTINGS.get(config.model_type, {})
