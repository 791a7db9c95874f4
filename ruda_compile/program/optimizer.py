"""AdamW on a program's shards, in one generated pass over each."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import increment_version

from ruda_compile.errors import RudaError
from ruda_compile.kernels.library import AdamWStep
from ruda_compile.program.sharded_optimizer import (
    Group,
    ShardedOptimizer,
    advance_state,
    moments_on_host,
    require_not_negative,
)
from ruda_compile.runtime.shards import local_gradient
from ruda_compile.support.allocator import to_device, to_host

# These choose among torch's implementations, which all give the same update.
_IMPLEMENTATIONS = {"foreach", "fused", "capturable"}
_MOMENTS = ("exp_avg", "exp_avg_sq")


class AdamW(ShardedOptimizer):
    """`torch.optim.AdamW`, for a program, its parameters, or groups of them.

    `step` is collective. It clips to `max_grad_norm` and skips updates as `ShardedOptimizer` describes.
    """

    def __init__(
        self,
        params: nn.Module | Iterable[Any],
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = True,
        **implementation: bool | None,
    ) -> None:
        if unknown := {name for name, on in implementation.items() if on} - _IMPLEMENTATIONS:
            raise RudaError(f"AdamW has no option {min(unknown)}. Leave it out, or use torch.optim.AdamW.")
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(
            params, settings | {"amsgrad": amsgrad, "maximize": maximize}, max_grad_norm, skip_nonfinite
        )

    def _checked_groups(self, group: Group, given: set[str]) -> list[Group]:
        check_adamw(group)
        return [group]

    def _update(self, scale: Tensor | float, taken: Tensor | bool) -> None:
        for group in self.param_groups:
            adamw_update(self.state, group, scale, taken)


def adamw_update(states: dict[Any, Any], group: Group, scale: Tensor | float, taken: Tensor | bool) -> None:
    if not (parameters := [parameter for parameter in group["params"] if parameter.grad is not None]):
        return
    counts, device = advance_state(states, parameters, _MOMENTS, taken), parameters[0].device
    lr, (first, second) = float(group["lr"]), map(float, group["betas"])
    scale = -scale if group.get("maximize") else scale
    scalars = AdamWStep(counts, lr, first, second, group["eps"], group["weight_decay"], scale, taken)
    updates: list[Any] = [
        (parameter.local, local_gradient(parameter), *(states[parameter][key].local for key in _MOMENTS))
        for parameter in parameters
    ]
    kernels = parameters[0].cut.kernels
    if not any(map(moments_on_host, parameters)):
        kernels.adamw(updates, scalars)
    else:
        for index, (weights, gradient, *kept) in enumerate(updates):
            moments = [to_device(own, device) for own in kept]
            kernels.adamw([(weights, gradient, *moments)], scalars, index)
            for own, place in zip(moments, kept, strict=True):
                to_host(own, place)
    increment_version([parameter.local for parameter in parameters])


def check_adamw(group: Group) -> None:
    require_not_negative("AdamW", group, "lr", "eps", "weight_decay")
    if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
        raise RudaError(f"AdamW's betas are {group['betas']}, but they must be two numbers from 0 up to 1.")
    if group.get("amsgrad"):
        raise RudaError("AdamW's fused update has no amsgrad. Use torch.optim.AdamW for that.")
