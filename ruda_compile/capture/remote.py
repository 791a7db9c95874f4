"""A stand-in for the model that runs its own Python, such as `generate`, around compiled calls."""

import copy
import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ruda_compile.capture import huggingface
from ruda_compile.torch_private import own_parameters

# call(module path, method, args, kwargs)
Call = Callable[[str, str, tuple[Any, ...], dict[str, Any]], Any]
_COMPILED_METHODS = ("forward", "encode", "decode")


def path_of(model: nn.Module, module: nn.Module) -> str:
    return next(path for path, candidate in model.named_modules() if candidate is module)


def remote_model(model: nn.Module, call: Call, device: torch.device) -> Any:
    """Its forward, `encode` and `decode`, and a transformers encoder's forward, go to `call`."""
    remote = _remote(model, huggingface.unwrapped(model), call, device)
    if (encoder := huggingface.encoder_of(model)) is not None:
        remote_encoder = _remote(model, encoder, call, device)
        remote.get_encoder = lambda *args, **kwargs: remote_encoder
    return remote


def _remote(root: nn.Module, module: nn.Module, call: Call, device: torch.device) -> Any:
    remote, path = copy.copy(module), path_of(root, module)
    # Hooks run inside the compiled call.
    vars(remote).update({key: OrderedDict() for key in vars(module) if key.startswith("_forward_")})
    # Models take their device from their first parameter.
    anchor = nn.Parameter(torch.empty(0, device=device), requires_grad=False)
    vars(remote)["_parameters"] = {"device_anchor": anchor, **own_parameters(module)}

    def compiled(method: str) -> Any:
        @functools.wraps(getattr(module, method))
        def run(*args: Any, **kwargs: Any) -> Any:
            return call(path, method, args, kwargs)

        return run

    vars(remote).update({name: compiled(name) for name in _COMPILED_METHODS if hasattr(type(module), name)})
    return remote
