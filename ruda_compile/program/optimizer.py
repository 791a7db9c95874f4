"""AdamW on a program's shards, in one generated pass over each."""

import math
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from ruda_compile.errors import RudaError
from ruda_compile.kernels.library import AdamWStep
from ruda_compile.runtime.gradient_norm import GradientNorm
from ruda_compile.runtime.sharded_tensor import ShardedTensor, shard_like
from ruda_compile.runtime.shards import local_gradient
from ruda_compile.support.allocator import lasting_zeros, to_device, to_host

# These choose among torch's implementations, which all give the same update.
_IMPLEMENTATIONS = {"foreach", "fused", "capturable"}
_MOMENTS = ("exp_avg", "exp_avg_sq")


class AdamW(torch.optim.Optimizer):
    """`torch.optim.AdamW`, for a program, its parameters, or groups of them.

    `step` is collective. It first finds `grad_norm`, the norm of all ranks' gradients. If that is not finite,
    no rank updates anything, `skipped` is true, and a `RuntimeWarning` names a parameter. A norm above
    `max_grad_norm` scales the gradients down as the update reads them; `.grad` itself does not change.

    The device decides all that, so `step` never waits for a GPU. Reading `grad_norm` or `skipped` does.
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
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise RudaError(
                f"AdamW's max_grad_norm is {max_grad_norm}, but it must be positive, or None for no clipping."
            )
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(
            params.parameters() if isinstance(params, nn.Module) else params,
            settings | {"amsgrad": amsgrad, "maximize": maximize},
        )
        self.max_grad_norm, self.skip_nonfinite = max_grad_norm, skip_nonfinite
        self._latest: GradientNorm | None = None
        self._unread: deque[GradientNorm] = deque()
        self._skipped, self._skipped_steps = False, 0

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            _check_group(self.param_groups[-1])
        except RudaError:
            self.param_groups.pop()
            raise
        for parameter in self.param_groups[-1]["params"][:1]:
            parameter.cut.moments.optimizers.add(self)

    def place_moments(self) -> None:
        """Move them into the memory that the program's budget has chosen."""
        for parameter, state in self.state.items():
            state.update({key: _placed(parameter, state[key]) for key in _MOMENTS if key in state})

    @property
    def grad_norm(self) -> float | None:
        return None if self._latest is None else self._latest.read()

    @property
    def skipped(self) -> bool:
        self._report_skips(wait=True)
        return self._skipped

    @property
    def skipped_steps(self) -> int:
        self._report_skips(wait=True)
        return self._skipped_steps

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        self._latest, self._skipped = None, False
        clipping: Tensor | float = 1.0
        taken: Tensor | bool = True
        if parameters and (self.skip_nonfinite or self.max_grad_norm is not None):
            self._latest = norm = GradientNorm(parameters, "the optimizer's step")
            clipping = 1.0 if self.max_grad_norm is None else norm.clipping(self.max_grad_norm)
            if self.skip_nonfinite:
                taken = norm.value.isfinite()
                self._unread.append(norm)
        for group in self.param_groups:
            if updated := [parameter for parameter in group["params"] if parameter.grad is not None]:
                self._update(group, updated, -clipping if group.get("maximize") else clipping, taken)
        self._report_skips(wait=False)
        return loss

    def _update(self, group: dict[str, Any], parameters: Sequence[Any], scale: Any, taken: Any) -> None:
        if fresh := [parameter for parameter in parameters if not self.state[parameter]]:
            self._start_moments(fresh)
        states, device = [self.state[parameter] for parameter in parameters], parameters[0].device
        counts = torch.stack([_count(state["step"], device) for state in states]) + taken
        lr, (first, second) = float(group["lr"]), map(float, group["betas"])
        scalars = AdamWStep(counts, lr, first, second, group["eps"], group["weight_decay"], scale, taken)
        operands = []
        for parameter, state, count in zip(parameters, states, counts, strict=True):
            for key in _MOMENTS:
                state[key] = _placed(parameter, state[key])
            state["step"] = count
            operands.append(
                (parameter.local, local_gradient(parameter), [state[key].local for key in _MOMENTS])
            )
        # A loop of its own: on a CPU each kernel empties the caches, which makes the Python above slow.
        for index, (parameter, (weights, gradient, kept)) in enumerate(
            zip(parameters, operands, strict=True)
        ):
            moments = [to_device(own, device) for own in kept] if _moments_on_host(parameter) else kept
            parameter.cut.kernels.adamw(weights, gradient, *moments, scalars, index)
            for own, place in zip(moments, kept, strict=True) if moments is not kept else ():
                to_host(own, place)
        if _moments_on_host(parameters[0]) and device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()  # the host may read them, as to save them
        increment_version([parameter.local for parameter in parameters])

    def _start_moments(self, parameters: Sequence[Any]) -> None:
        sizes, dtypes = [len(part.local) for part in parameters], [part.dtype for part in parameters]
        device = torch.device("cpu") if _moments_on_host(parameters[0]) else parameters[0].device
        means, square_means = (lasting_zeros(sizes, dtypes, device) for _ in range(2))
        for parameter, *shards in zip(parameters, means, square_means, strict=True):
            mean, square_mean = (ShardedTensor(shard, parameter.cut) for shard in shards)
            self.state[parameter].update(step=0, exp_avg=mean, exp_avg_sq=square_mean)

    def _report_skips(self, wait: bool) -> None:
        while self._unread and (wait or self._unread[0].has_arrived()):
            norm = self._unread.popleft()
            if math.isfinite(norm.read()):
                continue
            self._skipped, self._skipped_steps = norm is self._latest, self._skipped_steps + 1
            # The count makes each text differ, or Python would show only the first.
            warnings.warn(
                f"All ranks skipped this update, because {norm.culprit()}. Weights and optimizer state are "
                f"unchanged; {self._skipped_steps} skipped so far. If this repeats, check the data or lower "
                "`lr`.",
                RuntimeWarning,
                stacklevel=2,
            )


def _moments_on_host(parameter: Any) -> bool:
    return bool(parameter.cut.moments.on_host)


def _placed(parameter: Any, moment: Any) -> ShardedTensor:
    """Cut as the parameter is, and in the memory that the budget has chosen."""
    if not _moments_on_host(parameter):
        return shard_like(parameter, moment)
    if not (isinstance(moment, ShardedTensor) and moment.cut is parameter.cut and moment.local.is_cpu):
        moment = ShardedTensor(shard_like(parameter, moment).local.cpu(), parameter.cut)
    pins = parameter.is_cuda and not moment.local.is_pinned()
    return ShardedTensor(moment.local.pin_memory(), parameter.cut) if pins else moment


def _count(step: Tensor | int, device: torch.device) -> Tensor:
    """Steps are counted on the device, which alone knows whether one is skipped."""
    if isinstance(step, Tensor) and step.device == device:
        return step.float()
    return torch.full((), int(step), dtype=torch.float32, device=device)


def _check_group(group: dict[str, Any]) -> None:
    if not all(isinstance(each, ShardedTensor) and each.is_full for each in group["params"]):
        raise RudaError(
            "AdamW was given a tensor that is no parameter of a compiled program. Give it the program, "
            "program.parameters() or groups of them, and use torch.optim for other tensors."
        )
    for name in ("lr", "eps", "weight_decay"):
        if not 0 <= group[name] < math.inf:
            raise RudaError(f"AdamW's {name} is {group[name]}, but it must be finite and not negative.")
    if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
        raise RudaError(f"AdamW's betas are {group['betas']}, but they must be two numbers from 0 up to 1.")
    if group["amsgrad"]:
        raise RudaError("AdamW's fused update has no amsgrad. Use torch.optim.AdamW for that.")
