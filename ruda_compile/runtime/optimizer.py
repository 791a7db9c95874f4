"""AdamW on a program's shards, in one generated pass over each."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ruda_compile.codegen.library import AdamWStep
from ruda_compile.errors import RudaError
from ruda_compile.memory import lasting_zeros
from ruda_compile.runtime.program import Program


class AdamW(torch.optim.Optimizer):
    """The update and the defaults of `torch.optim.AdamW`. Learning-rate schedulers work on it.

    `step` is collective. It first finds `grad_norm`, the norm of all ranks' gradients. If that is not finite,
    no rank updates anything, `skipped` is true, and a `RuntimeWarning` names a parameter. A norm above
    `max_grad_norm` scales the gradients down as the update reads them; `.grad` itself does not change.

    With `skip_nonfinite=False` and no `max_grad_norm`, no norm is taken and the host never waits for a GPU.
    """

    def __init__(
        self,
        program: Program,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = True,
    ) -> None:
        if not isinstance(program, Program):
            raise RudaError(
                "AdamW takes the compiled program itself. For parameter groups, use torch.optim.AdamW."
            )
        for name, value in (("lr", lr), ("eps", eps), ("weight_decay", weight_decay)):
            if not 0 <= value < math.inf:
                raise RudaError(f"AdamW's {name} is {value}, but it must be finite and not negative.")
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise RudaError(f"AdamW's betas are {betas}, but they must be two numbers from 0 up to 1.")
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise RudaError(
                f"AdamW's max_grad_norm is {max_grad_norm}, but it must be positive, or None for no clipping."
            )
        super().__init__(
            program.parameters(), {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        )
        self.max_grad_norm, self.skip_nonfinite = max_grad_norm, skip_nonfinite
        self.grad_norm: float | None = None
        self.skipped, self.skipped_steps = False, 0
        self._shards = program._shards

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        self.grad_norm, self.skipped, clipping = None, False, 1.0
        if self.skip_nonfinite or self.max_grad_norm is not None:
            self.grad_norm, culprit = self._global_norm()
            if self.skip_nonfinite and not math.isfinite(self.grad_norm):
                self._skip(culprit)
                return loss
            if self.max_grad_norm is not None:
                clipping = min(self.max_grad_norm / (self.grad_norm + 1e-6), 1.0)
        for group in self.param_groups:
            settings = (float(group["lr"]), *group["betas"], group["eps"], group["weight_decay"], clipping)
            updated = [parameter for parameter in group["params"] if parameter.grad is not None]
            if fresh := [parameter for parameter in updated if not self.state[parameter]]:
                self._start_moments(fresh)
            for parameter in updated:
                self._update(parameter, parameter.grad.contiguous(), settings)
        return loss

    def _start_moments(self, parameters: list[Tensor]) -> None:
        sizes, dtypes = [len(part) for part in parameters], [part.dtype for part in parameters]
        means, square_means = (lasting_zeros(sizes, dtypes, parameters[0].device) for _ in range(2))
        for parameter, mean, square_mean in zip(parameters, means, square_means, strict=True):
            self.state[parameter].update(step=0, exp_avg=mean, exp_avg_sq=square_mean)

    def _update(self, parameter: Tensor, gradient: Tensor, settings: tuple[float, ...]) -> None:
        state = self.state[parameter]
        state["step"] += 1
        moments = state["exp_avg"], state["exp_avg_sq"]
        self._shards.kernels.adamw(
            parameter.data, gradient, *moments, AdamWStep(int(state["step"]), *settings)
        )

    def _global_norm(self) -> tuple[float, str]:
        """The same number on every rank, and where a gradient is not finite, if one is."""
        shards = self._shards

        def own_part() -> tuple[None, tuple[float, str | None]]:
            held = shards.parameters.items()
            gradients = {name: shard.grad.contiguous() for name, shard in held if shard.grad is not None}
            squares = float(shards.kernels.sum_squares(list(gradients.values()))) if gradients else 0.0
            if math.isfinite(squares):
                return None, (squares, None)
            broken = (name for name, gradient in gradients.items() if not gradient.isfinite().all())
            return None, (squares, next(broken, None))

        _, parts = shards.ranks.control.agree("the optimizer's step", own_part)
        culprits = (
            f"the gradient of {name} is not finite (seen in the shard of rank {rank})"
            for rank, (_, name) in enumerate(parts)
            if name is not None
        )
        return math.sqrt(sum(squares for squares, _ in parts)), next(culprits, "the gradient norm overflows")

    def _skip(self, culprit: str) -> None:
        self.skipped = True
        self.skipped_steps += 1
        # The count makes each text differ, or Python would show only the first.
        warnings.warn(
            f"All ranks skipped this update, because {culprit}. Weights and optimizer state are unchanged; "
            f"{self.skipped_steps} skipped so far. If this repeats, check the data or lower `lr`.",
            RuntimeWarning,
            stacklevel=4,
        )
