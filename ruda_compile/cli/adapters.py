"""Sets up `--lora`."""

import warnings
from typing import Any

from ruda_compile.cli.models import explained
from ruda_compile.cli.tasks import CAUSAL, CLASSIFICATION, SEQ2SEQ

_TASK_TYPES = {CAUSAL: "CAUSAL_LM", SEQ2SEQ: "SEQ_2_SEQ_LM", CLASSIFICATION: "SEQ_CLS"}


def with_lora(model: Any, rank: int, task: str) -> Any:
    """Adapters on every linear layer but the head. peft extends that to a transformers model's experts."""
    import peft

    is_transformers_model = hasattr(model, "base_model_prefix")
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules="all-linear",
        task_type=_TASK_TYPES[task] if is_transformers_model else None,
        modules_to_save=_head_of(model) if is_transformers_model and task == CLASSIFICATION else None,
    )
    on_meta = all(parameter.is_meta for parameter in model.parameters())
    with explained("Cannot add LoRA to the model", "Leave --lora out."), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects it, for GPT-2's layers
        adapted = peft.get_peft_model(model, config, low_cpu_mem_usage=on_meta)
    # peft notes the name as it was typed. Saving fills in one that holds from any folder.
    config.base_model_name_or_path = None
    return adapted


def _head_of(model: Any) -> list[str]:
    """It may be new, so an adapter is of no use without it."""
    parts = [
        name for name, part in model.named_children() if part is not model.base_model and [*part.parameters()]
    ]
    return parts + ["pooler"] * (getattr(model.base_model, "pooler", None) is not None)
