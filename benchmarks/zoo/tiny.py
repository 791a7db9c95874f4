"""A tiny random instance of an architecture, made by shrinking its default configuration."""

import copy
import dataclasses
import re
import traceback
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto import modeling_auto

from benchmarks.zoo.image_settings import image_settings
from benchmarks.zoo.images import Batches, image_batches
from benchmarks.zoo.settings import text_settings
from ruda_compile.tracing.source import last_model_line

VOCABULARY = 96
FAMILIES = {
    "causal": (modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, transformers.AutoModelForCausalLM),
    "image": (
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        transformers.AutoModelForImageTextToText,
    ),
    "masked": (modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, transformers.AutoModelForMaskedLM),
    "seq2seq": (
        modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        transformers.AutoModelForSeq2SeqLM,
    ),
}
_MOST_PARAMETERS = 30_000_000
# Each integer setting takes the value of the first pattern that its whole name matches, if that is smaller.
_SIZES = {
    r".*vocab_size.*": VOCABULARY,
    r"(n|num)_(routed_|local_|moe_)?experts|moe_num_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts|num_selected_experts|experts_per_token": 2,
    r"(mamba_)?n_groups?|topk_group|first_k_dense_replace|num_dense_layers|moe_layer_start_index": 1,
    r"n_shared_experts": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"(qk|v|qk_rope|qk_nope)_head_dim|rotary_dim": 8,
    r"mamba_(n|num)_heads": 4,
    r".*(heads|n_head)": 2,
    r".*(head_dim|head_size|d_head)|d_kv|kv_channels|dim_head": 16,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|d_ff|dim_ff|dff|d_inner|n_inner|mlp_dim).*": 48,
    r".*(hidden_size|d_model|n_embd|embed_dim|embedding_size|embedding_dim|emb_dim|hidden_dim).*": 32,
    r"word_embed_proj_dim|d_embed|lru_width|output_dim": 32,
    r"mamba_d_ssm": 64,
    r".*(_rank|d_state|state_size)": 16,
    r".*chunk_size|sliding_window|window_size|index_topk|attention_window(_size)?": 4,
    r"max_(source_|target_)?position.*|n_positions|n_ctx|max_seq_len|context_length": 64,
}
_DEPTH = re.compile(r"(num|n)_(\w+_)?layers?|(en|de)coder_layers|depth|num_blocks")
_NEEDED = re.compile(r"head_dim|num_key_value_heads|n_(routed|shared)_experts|num_experts_per_tok")
_NOISE = re.compile(r".*(drop|jitter).*")


class NoInstanceError(Exception):
    """No tiny instance runs in eager PyTorch."""


def architectures() -> list[str]:
    """Each as `family/model type`."""
    return [f"{family}/{kind}" for family, (names, _) in FAMILIES.items() for kind in sorted(names)]


def batch_for(name: str, rows: int, length: int) -> dict[str, Tensor]:
    """Rows differ in their padding and in their number of labels."""
    generator = torch.Generator().manual_seed(length)
    tokens = torch.randint(4, VOCABULARY, (rows, length), generator=generator)
    visible = torch.arange(length) < length - 2 * torch.arange(rows)[:, None]
    labels = tokens.masked_fill(~visible, -100)
    if name.startswith("seq2seq"):
        labels = labels.flip(0)
    return {"input_ids": tokens, "attention_mask": visible.long(), "labels": labels}


def _text_batches(name: str) -> Batches:
    whole = batch_for(name, 3, 11)
    shares = [{key: value[own] for key, value in whole.items()} for own in (slice(0, 2), slice(2, 3))]
    return Batches(batch_for(name, 2, 9), shares, whole)


def tiny_model(name: str, batch: dict[str, Tensor]) -> nn.Module:
    return instance(name, Batches(batch, [batch], batch))[0]


def instance(name: str, given: Batches | None = None) -> tuple[nn.Module, Batches]:
    """The shallowest one that gives a finite loss on its batch, in training mode unless that is random."""
    family, kind = name.split("/")
    failures = []
    for depth in (2, 4, None):
        try:
            config = _shrunk(_default_config(kind), depth, family)
            with torch.device("meta"):
                size = FAMILIES[family][1].from_config(copy.deepcopy(config)).num_parameters()
            if size > _MOST_PARAMETERS:
                raise NoInstanceError(f"it still has {size:,} parameters")
            torch.manual_seed(0)
            model = FAMILIES[family][1].from_config(config, dtype=torch.float32).train()
            _stir(model)
            batches = given or (image_batches(model) if family == "image" else _text_batches(name))
            first, second = (model(**copy.deepcopy(batches.whole)).loss for _ in range(2))
            if first is None or not first.isfinite():
                raise NoInstanceError(f"its loss is {first}")
            first.backward()
            model.zero_grad()
            return model.train(bool(first == second)), batches
        except Exception as error:
            line = last_model_line(traceback.walk_tb(error.__traceback__)).rpartition("/")[2]
            place = f" ({line})" * line.startswith("modeling")
            failures.append(f"{type(error).__name__}{place}: {error}".removeprefix("NoInstanceError: "))
    raise NoInstanceError(failures[0])


def _default_config(kind: str) -> Any:
    if kind == "encoder-decoder":
        sides = transformers.BertConfig(), transformers.BertConfig()
        return transformers.EncoderDecoderConfig.from_encoder_decoder_configs(*sides)
    if kind == "vision-encoder-decoder":
        sides = transformers.ViTConfig(), transformers.BertConfig()
        return transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(*sides)
    return transformers.AutoConfig.for_model(kind)


def _shrunk(config: Any, depth: int | None, family: str) -> Any:
    """Without a `depth`, it keeps all its layers."""
    names = [*(field.name for field in dataclasses.fields(config)), *config.sub_configs]
    settings = {key: value for key, value in vars(config).items() if key in names}
    old_depths = {value for key, value in settings.items() if _DEPTH.fullmatch(key) and type(value) is int}
    for key, value in settings.items():
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, key)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            settings[key] = _shrunk(value, depth, family)
        elif _NOISE.fullmatch(key) and type(value) is float:
            settings[key] = 0.0
        elif key.endswith(("token_id", "token_index", "pad_index", "bos_index", "eos_index")):
            settings[key] = _special_token(key, value)
        elif size is not None and (type(value) is int or (value is None and _NEEDED.fullmatch(key))):
            settings[key] = size if value is None else min(value, size)
        elif type(value) is int and _DEPTH.fullmatch(key):
            settings[key] = min(value, depth or value)
        elif isinstance(value, list | tuple) and len(value) in old_depths and depth:
            # Every kind of layer is kept, if there is room.
            kinds = [entry for at, entry in enumerate(value) if entry not in value[:at]]
            settings[key] = (kinds * depth)[: min(depth, len(value))]
    if getattr(config, "is_encoder_decoder", False):
        settings.setdefault("decoder_start_token_id", 1)
    elif "is_decoder" in settings and config.model_type in FAMILIES["causal"][0]:
        settings["is_decoder"] = family != "masked"
    if config.model_type == "encoder-decoder":
        settings |= {side: settings[side].to_dict() for side in config.sub_configs} | {"pad_token_id": 0}
        settings["encoder"]["is_decoder"] = False
    if config.model_type == "vision-encoder-decoder":
        settings["decoder"].is_decoder = True
        settings |= {side: settings[side].to_dict() for side in config.sub_configs}
    settings |= text_settings(config.model_type, settings, as_published=family != "image")
    return type(config)(**settings | (image_settings(config, settings) if family == "image" else {}))


def _special_token(key: str, value: Any) -> Any:
    if value is None:
        return 1 if key.startswith(("pad", "decoder_start")) else None
    return value if type(value) is int and value < 4 else 1 if key.startswith("pad") else 2


def _stir(model: nn.Module) -> None:
    """Weights that start at zero would hide faults, and some that start empty are not even finite."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.copy_(
                    parameter.nan_to_num(0, 0, 0).clamp(-5, 5) + 0.1 * torch.randn_like(parameter)
                )
