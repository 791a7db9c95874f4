"""AdamW on a program's shards, in one generated pass over each."""

from collections.abc import Callable
from typing import Any

import torch

from ruda_compile.codegen.library import AdamWStep
from ruda_compile.errors import RudaError
from ruda_compile.runtime.program import Program


class AdamW(torch.optim.Optimizer):
    """The update and the defaults of `torch.optim.AdamW`. Learning-rate schedulers work on it."""

    def __init__(
        self,
        program: Program,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        if not isinstance(program, Program):
            raise RudaError(
                "AdamW takes the compiled program itself. For parameter groups, use torch.optim.AdamW."
            )
        for name, value in (("lr", lr), ("eps", eps), ("weight_decay", weight_decay)):
            if not 0 <= value < float("inf"):
                raise RudaError(f"AdamW's {name} is {value}, but it must be finite and not negative.")
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise RudaError(f"AdamW's betas are {betas}, but they must be two numbers from 0 up to 1.")
        super().__init__(
            program.parameters(), {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        )
        self._kernels = program._shards.kernels

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        for group in self.param_groups:
            settings = (float(group["lr"]), *group["betas"], group["eps"], group["weight_decay"])
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                state = self.state[parameter]
                if not state:
                    state.update(
                        step=0, exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter)
                    )
                state["step"] += 1
                moments = state["exp_avg"], state["exp_avg_sq"]
                scalars = AdamWStep(int(state["step"]), *settings)
                self._kernels.adamw(parameter.data, parameter.grad.contiguous(), *moments, scalars)
        return loss
