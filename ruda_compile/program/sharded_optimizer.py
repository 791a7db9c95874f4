"""What the optimizers share: one global norm, skipped updates, and the place of their state."""

import math
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ruda_compile.errors import RudaError
from ruda_compile.runtime.gradient_norm import GradientNorm
from ruda_compile.runtime.sharded_tensor import ShardedTensor, shard_like
from ruda_compile.support.allocator import lasting_zeros

Group = dict[str, Any]


class ShardedOptimizer(torch.optim.Optimizer):
    """An optimizer of a program, its parameters, or groups of them.

    `step` is collective. It first finds `grad_norm`, the norm of all ranks' gradients. If that is not finite,
    no rank updates anything, `skipped` is true, and a `RuntimeWarning` names a parameter. A norm above
    `max_grad_norm` scales the gradients down as the update reads them; `.grad` itself does not change.

    The device decides all that, so `step` never waits for a GPU. Reading `grad_norm` or `skipped` does.
    """

    def __init__(
        self,
        params: nn.Module | Iterable[Any],
        defaults: dict[str, Any],
        max_grad_norm: float | None,
        skip_nonfinite: bool,
    ) -> None:
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise RudaError(
                f"{type(self).__name__}'s max_grad_norm is {max_grad_norm}, but it must be positive, or None "
                "for no clipping."
            )
        super().__init__(params.parameters() if isinstance(params, nn.Module) else params, defaults)
        self.max_grad_norm, self.skip_nonfinite = max_grad_norm, skip_nonfinite
        self._latest: GradientNorm | None = None
        self._unread: deque[GradientNorm] = deque()
        self._skipped, self._skipped_steps = False, 0

    def add_param_group(self, param_group: Group) -> None:
        given = set(param_group) if isinstance(param_group, dict) else set()
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        if not all(isinstance(each, ShardedTensor) and each.is_full for each in group["params"]):
            raise RudaError(
                f"{type(self).__name__} was given a tensor that is no parameter of a compiled program. Give "
                "it the program, program.parameters() or groups of them, and use torch.optim for other "
                "tensors."
            )
        self.param_groups += self._checked_groups(group, given)
        for parameter in group["params"]:
            parameter.cut.moments.optimizers.add(self)

    def place_moments(self) -> None:
        """Move them into the memory that the program's budget has chosen."""
        for parameter, state in self.state.items():
            moments = [key for key, value in state.items() if isinstance(value, ShardedTensor)]
            state.update({key: _placed(parameter, state[key]) for key in moments})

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
        self._update(clipping, taken)
        if any(map(moments_on_host, parameters)) and (device := parameters[0].device).type == "cuda":
            torch.cuda.current_stream(device).synchronize()  # the host may read them, as to save them
        self._report_skips(wait=False)
        return loss

    def _checked_groups(self, group: Group, given: set[str]) -> list[Group]:
        """What a new group becomes. The user has set its `given` keys, and the others are defaults."""
        raise NotImplementedError

    def _update(self, scale: Tensor | float, taken: Tensor | bool) -> None:
        """With the gradients times `scale`. Nothing changes unless the step is `taken`."""
        raise NotImplementedError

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


def advance_state(
    states: dict[Any, Any], parameters: Sequence[Any], moments: Sequence[str], taken: Tensor | bool
) -> Tensor:
    """Make or place the parameters' `moments`, and count the step. Returns the counts."""
    if fresh := [parameter for parameter in parameters if not states[parameter]]:
        sizes, dtypes = [len(each.local) for each in fresh], [each.dtype for each in fresh]
        place = torch.device("cpu") if moments_on_host(fresh[0]) else fresh[0].device
        for key in moments:
            for parameter, shard in zip(fresh, lasting_zeros(sizes, dtypes, place), strict=True):
                states[parameter].update({"step": 0, key: ShardedTensor(shard, parameter.cut)})
    own, device = [states[parameter] for parameter in parameters], parameters[0].device
    # The state of torch's Muon has no count.
    counts = torch.stack([_count(state.get("step", 0), device) for state in own]) + taken
    for parameter, state, count in zip(parameters, own, counts, strict=True):
        state.update({key: _placed(parameter, state[key]) for key in moments}, step=count)
    return counts


def moments_on_host(parameter: Any) -> bool:
    return bool(parameter.cut.moments.on_host)


def require_not_negative(optimizer: str, group: Group, *names: str) -> None:
    for name in names:
        if not 0 <= group[name] < math.inf:
            raise RudaError(f"{optimizer}'s {name} is {group[name]}, but it must be finite and not negative.")


def _placed(parameter: Any, moment: Any) -> ShardedTensor:
    """Cut as the parameter is, and in the memory that the budget has chosen."""
    if not moments_on_host(parameter):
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
