"""Reads from a peft config how its adapter is initialised."""

from typing import Any

from torch import nn

from ruda_compile.errors import UnsupportedError

# An attribute of the program's model: the keys of the base tensors that a loaded adapter held.
BASE_IN_ADAPTER = "base_in_adapter"
_REWRITING = ("pissa", "olora", "loftq", "corda", "astra", "lora_ga")
# These draw random numbers or need data.
_UNREPEATABLE = ("pissa_niter", "corda", "astra", "lora_ga")


def configs_of(model: nn.Module, name: str) -> dict[str, Any]:
    """The config of the adapter that the tensor `name` is part of, if any, under the adapter's name."""
    parts = name.split(".")
    for depth in reversed(range(len(parts))):
        own = vars(model.get_submodule(".".join(parts[:depth])))
        if configs := own.get("peft_config") or own.get("_peft_config"):
            # The name follows that of a table of adapters, and may also be a layer's.
            for at in reversed(range(depth + 1, len(parts))):
                if parts[at] in configs and hasattr(model.get_submodule(".".join(parts[:at])), "keys"):
                    return {parts[at]: configs[parts[at]]}
            break
    return {}


def was_loaded(config: Any) -> bool:
    """peft sets this attribute only on a config that it reads from a file."""
    return hasattr(config, "_peft_version_missing")


def depends_on_base(config: Any) -> bool:
    """Whether the adapter might start from the weights that it adapts. Plain LoRA is known not to."""
    return config.peft_type != "LORA" or config.init_lora_weights not in (True, "gaussian")


def trains_biases(config: Any) -> bool:
    return getattr(config, "bias", "none") != "none"


def refuse_tied_factors(model: nn.Module) -> None:
    """peft ties them as two parameters on one memory, which an optimizer updates once for each."""
    for config in getattr(model, "peft_config", {}).values():
        if (tied := getattr(config, "target_modules_to_tie", None)) and not config.inference_mode:
            raise UnsupportedError(
                f"ensure_weight_tying makes the adapter of {min(tied)} share its memory with that of the "
                "embeddings, which shards cannot. Turn it off, or name the embeddings in modules_to_save."
            )


def rewrites_base(config: Any) -> bool:
    """Whether peft changes the weights when it adds the adapter, as PiSSA takes its factors out of them."""
    return _method(config).startswith(_REWRITING) or bool(getattr(config, "kasa_config", None))


def is_repeatable(config: Any) -> bool:
    """Whether adding the adapter again changes the same weights in the same way."""
    return not _method(config).startswith(_UNREPEATABLE)


def _method(config: Any) -> str:
    return str(getattr(config, "init_lora_weights", "")).lower()
