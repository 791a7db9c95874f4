"""Sets up `--lora`, and a saved adapter to go on from."""

import argparse
import os
import warnings
from contextlib import suppress
from typing import Any

from ruda_compile.cli.options import explained, flag_of
from ruda_compile.cli.tasks import CAUSAL, CLASSIFICATION, DPO, SEQ2SEQ
from ruda_compile.cli.train.run_folder import OPTIONS_NAME
from ruda_compile.errors import CheckpointError, UsageError
from ruda_compile.hf.adapters.targets import (
    head_of,
    lora_targets,
)
from ruda_compile.storage.model_folders import ADAPTER_CONFIG, ModelFolder, is_hub_name

_TASK_TYPES = {CAUSAL: "CAUSAL_LM", SEQ2SEQ: "SEQ_2_SEQ_LM", CLASSIFICATION: "SEQ_CLS", DPO: "CAUSAL_LM"}
_SETTINGS = {"lora": "r", "lora_alpha": "lora_alpha", "lora_dropout": "lora_dropout", "lora_targets": None}


def settle_adapter_options(options: argparse.Namespace) -> None:
    """Makes `model` the base and `adapter` a saved adapter, whichever of them the user has named."""
    if options.model is not None and _adapter_settings(options.model, may_fail=True):
        if options.adapter is not None and not _is_same(options.adapter, options.model):
            raise UsageError(
                f"{options.model} is an adapter too. Give --model its base, or leave --adapter out."
            )
        options.adapter = options.model
        options.model = options.model if ModelFolder(options.model).holds_model() else None
    if options.adapter is None:
        if options.lora:
            options.lora_alpha = options.lora_alpha or 2 * options.lora
            options.lora_dropout = options.lora_dropout or 0.0
        return
    if not (settings := _adapter_settings(options.adapter)):
        raise UsageError(
            f"{options.adapter} has no {ADAPTER_CONFIG}. Give --adapter a folder that peft saved."
        )
    for name, key in _SETTINGS.items():
        if vars(options)[name] not in (None, settings.get(key or "")):
            raise UsageError(
                f"The adapter in {options.adapter} brings its own {flag_of(name)}. Leave it out."
            )
    options.model = options.model or settings.get("base_model_name_or_path")
    if not options.model:
        raise UsageError(f"{options.adapter} does not name its base. Give --model BASE --adapter ADAPTER.")
    own_task = next((task for task, name in _TASK_TYPES.items() if name == settings.get("task_type")), None)
    options.task = options.task or own_task
    # It was trained for the base as that was packed.
    options.quantize = options.quantize or _run_of(options.adapter).get("quantize")


def adapter_classes(adapter: str) -> list[str]:
    """peft does not keep a classifier's classes, but the folder of a run does."""
    return list(_run_of(adapter).get("classes") or ())


def with_saved_adapter(model: Any, adapter: str) -> Any:
    import peft

    on_meta = any(parameter.is_meta for parameter in model.parameters())
    with (
        explained(f"Cannot load the adapter {adapter}", "Check that --model is its base."),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "fan_in_fan_out|.*copying from a non-meta")
        adapted = peft.PeftModel.from_pretrained(
            model, adapter, is_trainable=True, low_cpu_mem_usage=on_meta, torch_device="cpu"
        )
    adapted.peft_config["default"].base_model_name_or_path = None
    return adapted


def with_lora(model: Any, options: argparse.Namespace) -> Any:
    import peft

    is_transformers_model, task = hasattr(model, "base_model_prefix"), options.task
    head = head_of(model) if is_transformers_model and task == CLASSIFICATION else []
    alpha = options.lora_alpha
    config = peft.LoraConfig(
        r=options.lora,
        lora_alpha=int(alpha) if alpha == int(alpha) else alpha,
        lora_dropout=options.lora_dropout,
        task_type=_TASK_TYPES[task] if is_transformers_model else None,
        modules_to_save=head or None,
        **lora_targets(model, options.lora_targets, head),
    )
    if config.lora_dropout and config.target_parameters:
        raise UsageError(
            "peft has no dropout for the adapters of experts. Leave --lora-dropout out, or name the other "
            "layers with --lora-targets."
        )
    on_meta = all(parameter.is_meta for parameter in model.parameters())
    with (
        explained("Cannot add LoRA to the model", "Name other layers with --lora-targets."),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects it, for GPT-2's layers
        adapted = peft.get_peft_model(model, config, low_cpu_mem_usage=on_meta)
    # peft notes the name as it was typed. Saving fills in one that holds from any folder.
    config.base_model_name_or_path = None
    return adapted


def _adapter_settings(name: str, may_fail: bool = False) -> dict[str, Any]:
    try:
        if os.path.isdir(name):
            return ModelFolder(name).json(ADAPTER_CONFIG)
        if is_hub_name(name) and not ModelFolder(name).file("config.json"):
            return ModelFolder(name).json(ADAPTER_CONFIG)
    except CheckpointError as error:
        if os.path.isdir(name) or not may_fail:
            raise UsageError(str(error)) from error
    return {}


def _run_of(adapter: str) -> dict[str, Any]:
    with suppress(CheckpointError):
        return ModelFolder(adapter, fetch=False).json(OPTIONS_NAME)
    return {}


def _is_same(first: str, second: str) -> bool:
    return os.path.realpath(first) == os.path.realpath(second)
