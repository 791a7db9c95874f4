"""Settings of the models of images and text that shrinking a default configuration does not give."""

import re
from typing import Any

IMAGE_TOKEN, START_TOKEN = 3, 2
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
    r"fullatt_block_indexes": [1],
    r"num_position_embeddings|num_patches": 16,
    r"mm_tokens_per_image|num_query_tokens|latent_query_num|resampler_n_latents": 4,
    r"vision_feature_layers": [-2, -1],
    r"projection_dim|vision_output_dim|projector_(in|out)put_dim|out_channels|output_channels": 32,
}
OWN_SETTINGS: dict[str, dict[str, Any]] = {}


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
        width = shrunk.get("head_dim") or shrunk["hidden_size"] // shrunk["num_attention_heads"]
        pairs = int(width * rope.get("partial_rotary_factor", 1)) // 2
        found["rope_parameters"] = rope | {"mrope_section": [pairs // 3, pairs // 3, pairs - pairs // 3 * 2]}
    return found | OWN_SETTINGS.get(config.model_type, {})
