"""Chooses the attention that a transformers model is traced with."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from ruda_compile.hf.bare import is_pretrained
from ruda_compile.support.patches import replaced

# Some modules keep their own copy of the setting.
_SETTINGS = ("_attn_implementation_internal", "_attn_implementation", "attn_implementation")


@contextmanager
def plain_attention(model: nn.Module) -> Iterator[None]:
    """Flash, flex, paged and hub kernels cannot be traced. They mean the model's eager attention."""
    modules = list(model.modules()) if any(map(is_pretrained, model.modules())) else []
    holders = {id(own): own for module in modules for own in (module, vars(module).get("config"))}
    places = [
        (holder, key)
        for holder in holders.values()
        for key in _SETTINGS
        if _is_kernel(getattr(holder, "__dict__", {}).get(key))
    ]
    with ExitStack() as stack:
        # One choice for all, since one part makes the mask that another applies.
        choice = "sdpa" if places and not any(map(_needs_eager, modules)) else "eager"
        for holder, key in places:
            stack.enter_context(replaced(holder, key, choice))
        yield


def _is_kernel(setting: Any) -> bool:
    """A function that the user has registered is no such kernel, and is traced as it is."""
    if not isinstance(setting, str) or setting in ("eager", "sdpa"):
        return False
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    function = ALL_ATTENTION_FUNCTIONS.get(setting)
    return function is None or "/" in setting or _is_of_transformers(function)


def _is_of_transformers(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("transformers.")


def _needs_eager(module: Any) -> bool:
    """sdpa has neither sinks nor soft-capping, though some models that cap their scores claim it."""
    if is_pretrained(module):
        return not module._supports_sdpa and _is_kernel(module.config._attn_implementation)
    return getattr(module, "attn_logit_softcapping", None) is not None
