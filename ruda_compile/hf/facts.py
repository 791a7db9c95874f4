"""Describes a model's structure and settings, for comparing ranks."""

import json
import re
from typing import Any

from torch import nn

from ruda_compile.hf.bare import is_pretrained

# These say where a model came from, which may differ between machines.
ORIGINS = {"_name_or_path", "transformers_version", "base_model_name_or_path", "peft_version", "dtype"}


def model_facts(model: nn.Module) -> dict[str, str]:
    """Descriptions by subject, which are equal in any process that builds the same model."""
    facts = {}
    for name, parameter in model.named_parameters():
        state = "trained" if parameter.requires_grad else "frozen"
        facts[f"model parameters, at {name}"] = f"{list(parameter.shape)} {parameter.dtype} {state}"
    for name, buffer in model.named_buffers():
        facts[f"model's buffer {name}"] = f"{list(buffer.shape)} {buffer.dtype}"
    for name, module in model.named_modules():
        settings = re.sub(r" at 0x[0-9a-f]+|cuda:\d+", "", module.extra_repr())
        facts[f"model's module {name}".strip()] = f"{type(module).__name__}({settings})"
        configs = [module.config] if is_pretrained(module) else vars(module).get("peft_config", {}).values()
        for index, config in enumerate(configs):
            for key, value in _plain(config.to_dict()).items():
                facts[f"setting {key} of {name or 'the model'}{index or ''}"] = json.dumps(value)
    return facts


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _plain(value[key]) for key in sorted(value, key=str) if key not in ORIGINS}
    if isinstance(value, set | frozenset | list | tuple):
        return [
            _plain(each) for each in (value if isinstance(value, list | tuple) else sorted(value, key=str))
        ]
    return value if isinstance(value, bool | int | float | str | None) else type(value).__name__
