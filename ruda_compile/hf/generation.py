"""Runs a model's own `generate`, with its KV cache, around compiled calls."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import nn

from ruda_compile.errors import UnsupportedError
from ruda_compile.hf import models
from ruda_compile.hf.bare import is_instance, shell_of
from ruda_compile.support.torch_private import (
    FORWARD_HOOK_TABLES,
    PARAMETERS,
    own_parameters,
)

# call(module path, method, args, kwargs)
Call = Callable[[str, str, tuple[Any, ...], dict[str, Any]], Any]


def path_of(model: nn.Module, module: nn.Module) -> str:
    return next(path for path, candidate in model.named_modules() if candidate is module)


def remote_model(model: nn.Module, call: Call, device: torch.device) -> Any:
    """A copy whose calls that need weights go to `call`.

    Those are its forward, `encode` and `decode`, a transformers encoder's forward, and peft's prompts.
    """
    remote, inner = shell_of(model, lambda same: same), models.unwrapped(model)
    _rebind_methods(model, remote)
    parts = list(remote.modules())
    # Hooks run inside the compiled call.
    hooks = [table for part in parts for key, table in vars(part).items() if key in FORWARD_HOOK_TABLES]
    for table in hooks:
        table.clear()

    def redirect(module: nn.Module, *methods: str) -> Any:
        path = path_of(model, module)
        twin = remote.get_submodule(path)
        for method in filter(lambda name: hasattr(type(module), name), methods):
            run = functools.partial(compiled, path, method)
            vars(twin)[method] = functools.update_wrapper(run, getattr(module, method))
        # Models take their device from their first parameter.
        anchor = nn.Parameter(torch.empty(0, device=device), requires_grad=False)
        vars(twin)[PARAMETERS] = {"device_anchor": anchor, **own_parameters(twin)}
        return twin

    def compiled(path: str, method: str, /, *args: Any, **kwargs: Any) -> Any:
        if any(hooks):
            raise UnsupportedError(
                "The model's generate adds hooks to its layers, as peft does for aLoRA and adapter_names, "
                "and a compiled call would not run them. Generate in a loop around program.infer."
            )
        return call(path, method, args, kwargs)

    remote_inner = redirect(inner, "forward", "encode", "decode")
    if (encoder := models.encoder_of(model)) is not None:
        remote_encoder = redirect(encoder, "forward")
        remote_inner.get_encoder = lambda *args, **kwargs: remote_encoder
    if is_instance(model, "peft.peft_model", "PeftModel"):
        redirect(model, "get_prompt")
        if (embeddings := getattr(model, "word_embeddings", None)) is not None:
            remote.word_embeddings = redirect(embeddings, "forward")
    return remote


def _rebind_methods(model: nn.Module, remote: nn.Module) -> None:
    """peft keeps bound methods as attributes, which would lead from the copy back to the model."""
    twins = {id(module): remote.get_submodule(path) for path, module in model.named_modules()}
    for part in remote.modules():
        for key, value in vars(part).items():
            if isinstance(value, MethodType) and id(value.__self__) in twins:
                vars(part)[key] = MethodType(value.__func__, twins[id(value.__self__)])
