"""The compiled model, as one rank holds it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor, fx

from ruda_compile.errors import RudaError
from ruda_compile.runtime.loss import Loss
from ruda_compile.runtime.round import Round
from ruda_compile.runtime.shards import Shards
from ruda_compile.runtime.state import ShardedState, _not_yet
from ruda_compile.runtime.window import Coordinator, Window

if TYPE_CHECKING:
    from ruda_compile.driver import Compiler
    from ruda_compile.report import Report

Batch = Mapping[str, Any]


class Program(ShardedState):
    """One flat shard for each of the model's parameters, under the model's own names.

    Every method that runs the model or gathers tensors is collective: all ranks call it, in the same order.
    """

    def __init__(self, compiler: Compiler, shards: Shards, memory_budget: int | None) -> None:
        super().__init__(compiler, shards)
        self._coordinator = Coordinator(shards, compiler, memory_budget)

    def train(self, mode: bool = True) -> Program:
        self._compiler.set_training(mode)
        return super().train(mode)

    def step(self, window: Batch | Iterable[Batch]) -> Loss:
        """Forward and backward of one batch, or of a list of micro-batches.

        Adds to each shard's `.grad` the gradient of the mean over all ranks and all micro-batches.
        """
        opened = self._coordinator.open("step", window, True, self._buffer_table)
        scales = [self._scalar(totals.scale()) for totals in opened.totals]
        sums = torch.zeros(len(scales), dtype=torch.float64, device=self._shards.ranks.device)
        with torch.no_grad(), self._running():
            while opened.rounds:
                current = opened.rounds.pop(0)
                if parts := current.forward(self._buffer_table, self._expected_gradient(opened)):
                    sums += torch.stack(parts)
                current.backward(scales)
            opened.traffic.finish()
            return self._loss(opened, sums.to(self._compiler.loss_dtype).unbind(), sums)

    def forward(self, batch: Batch) -> Loss:
        """The forward alone. `loss.mean().backward()` then adds to `.grad`; under `no_grad` it evaluates."""
        training = torch.is_grad_enabled()
        action = "forward" if training else "forward under no_grad"
        opened = self._coordinator.open(action, [batch], training, self._buffer_table)
        current = opened.rounds[0] if opened.rounds else None
        with torch.no_grad(), self._running():
            parts = current.forward(self._buffer_table, self._expected_gradient(opened)) if current else []
            parts = parts or [self._scalar(0) for _ in opened.totals]
            sums = torch.stack(parts).double()
        if training:
            parts = _Backward.apply(torch.empty(0, requires_grad=True), self, current, parts)
        with self._running():
            return self._loss(opened, parts, sums)

    def graph(self, after: str | None = None) -> fx.Graph:
        """The example's whole step as one FX graph, after the named pass or after all of them."""
        return self._compiler.first_plan.at_level(self._coordinator.level).graph(after)

    def source(self) -> dict[str, str]:
        """The programs and kernels compiled so far, as `{file name: text}`."""
        return self._compiler.sources()

    def report(self) -> Report:
        """The predicted collectives, bytes, FLOPs and peak memory of a step at the example's sizes.

        Under a memory budget, it reflects what was chosen for the latest step.
        """
        chosen = self._coordinator
        return self._compiler.first_plan.at_level(chosen.level).report(chosen.residency.gathered_once)

    def infer(self, *args: Any, **kwargs: Any) -> NoReturn:
        _not_yet("infer", "Call program(batch) under torch.no_grad() for the loss.")

    def generate(self, *args: Any, **kwargs: Any) -> NoReturn:
        _not_yet("generate", "Write the model with save_pretrained, and generate with transformers.")

    def _expected_gradient(self, opened: Window) -> Tensor:
        return self._scalar(opened.totals[0].scale() or 1.0)

    def _loss(self, opened: Window, parts: Iterable[Tensor], sums: Tensor) -> Loss:
        global_sums = self._shards.ranks.groups["all"].all_reduce(sums.clone()).to(self._compiler.loss_dtype)
        main, *others = zip(parts, global_sums.unbind(), opened.totals, strict=True)
        return Loss(*main, tuple(Loss(*other) for other in others))


class _Backward(torch.autograd.Function):
    """Ties a round's generated backward to its loss sums. The gradients go straight to the shards."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, program: Program, current: Round | None, sums: list[Tensor]) -> Any:
        ctx.program, ctx.pending = program, [current]
        return tuple(part.clone() for part in sums)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        if not ctx.pending:
            raise RudaError("This loss has been differentiated already. Run the forward again first.")
        ctx.program._meet("backward")
        if current := ctx.pending.pop():
            with torch.no_grad(), ctx.program._running():
                current.backward([gradient.contiguous() for gradient in gradients])
                current.traffic.finish()
        return None, None, None, None
