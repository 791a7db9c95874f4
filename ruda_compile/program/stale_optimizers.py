"""Refuses an optimizer that was made for the model, whose parameters a program does not train."""

import weakref
from collections.abc import Mapping
from functools import cache
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakTensorKeyDictionary

from ruda_compile.errors import RudaError

# For a parameter of a compiled model: its name, and the latest program's parameter.
_successors = WeakTensorKeyDictionary()


def watch_optimizers(originals: Mapping[str, Tensor], sharded: Mapping[str, Tensor]) -> None:
    _install()
    for name in originals.keys() & sharded.keys():
        _successors[originals[name]] = name, weakref.ref(sharded[name])


@cache
def _install() -> None:
    register_optimizer_step_post_hook(_check)


def _check(optimizer: Optimizer, *_: Any) -> None:
    """The model may also be trained eagerly, beside the program. It then has gradients of its own."""
    left = [each for group in optimizer.param_groups for each in group["params"] if each in _successors]
    if any(each.grad is not None and each.grad.any() for each in left):
        return
    cleared = all(each.grad is None for each in left)
    for name, successor in map(_successors.get, left):
        gradient = getattr(successor(), "grad", None)
        if gradient is not None and (cleared or getattr(gradient, "local", gradient).any()):
            raise RudaError(
                f"This optimizer holds {name} of the model that was compiled, but the gradients are on the "
                "program's parameters, so nothing would learn. Make it from program.parameters()."
            )
