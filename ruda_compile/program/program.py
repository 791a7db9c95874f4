"""The compiled model, as one rank holds it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ruda_compile.batches.validation import checked_batch, micro_batches
from ruda_compile.compiler.compiler import Compiler
from ruda_compile.compiler.plan import Planned
from ruda_compile.compiler.report import Report
from ruda_compile.errors import BatchError, RudaError, UnsupportedError
from ruda_compile.ir.facts import Facts
from ruda_compile.program.inference import Inference
from ruda_compile.program.module import IN_DDP
from ruda_compile.program.state import ShardedState
from ruda_compile.runtime.accumulation import Accumulation
from ruda_compile.runtime.backward import Pending, through_autograd
from ruda_compile.runtime.budget import Budget
from ruda_compile.runtime.buffers import Buffers
from ruda_compile.runtime.coordinator import Coordinator
from ruda_compile.runtime.loss import Loss
from ruda_compile.runtime.shards import Shards
from ruda_compile.support.torch_private import has_backward_hooks, has_forward_hooks, inside_ddp

Batch = Mapping[str, Any]


class Forecast(NamedTuple):
    """`peak_bytes` is counted as for a memory budget. `targets` is the count of the loss's first term."""

    peak_bytes: int
    targets: int


class Program(ShardedState):
    """The model's modules, with a `ShardedTensor` for each parameter.

    Every method that runs the model or gathers tensors is collective: all ranks call it, in the same order.
    """

    _coordinator: Coordinator
    _inference: Inference

    def __init__(self, compiler: Compiler, shards: Shards, budget: Budget | None) -> None:
        super().__init__(compiler, shards)
        coordinator = Coordinator(shards, compiler, Buffers(compiler.model), budget)
        vars(self).update(_coordinator=coordinator, _inference=Inference(compiler, coordinator))

    def step(self, window: Batch | Iterable[Batch]) -> Loss:
        """Forward and backward of one batch, or of a list of micro-batches.

        Adds to each parameter's `.grad` the gradient of the mean over all ranks and all micro-batches.
        """
        opened = self._open("step", window, True)
        with through_autograd(self._shards, opened.micro_batches), torch.no_grad(), self._running():
            return opened.step()

    def forward(self, batch: Batch | Iterable[Batch] = (), **inputs: Any) -> Loss:
        """The forward alone, of a batch or of the model's own keyword arguments.

        `.loss.backward()` on the result then adds to `.grad`; under `no_grad` it evaluates.
        """
        training = torch.is_grad_enabled()
        opened = self._open("forward" if training else "forward under no_grad", batch, training, inputs)
        with torch.no_grad(), self._running():
            sums = opened.run(backward=False)
        own: Sequence[Tensor] = sums.to(self._compiler.loss_dtype).unbind()
        if training:
            own = Pending(self._shards, opened.micro_batches, self._running).attach(own)
        with self._running():
            return opened.loss(own, sums)

    def infer(self, batch: Batch | None, **options: Any) -> Any:
        """What `model(**batch, **options)` returns for this rank's samples, with nothing kept for a backward.

        A batch with no samples gives tensors with no samples, and no batch gives None.
        """
        return self._infer("infer", batch, options)

    def infer_with(self, function: Callable[..., Any], batch: Batch | None, **options: Any) -> Any:
        """As `infer`, for what `function(model, **batch, **options)` returns. It is traced with the model."""
        return self._inference.call("infer_with", self._compiler.calls.plan_batch, function, batch, options)

    def encode(self, batch: Batch | None, **options: Any) -> Any:
        """As `infer`, for the encoder of an encoder-decoder model."""
        return self._infer("encode", batch, options)

    def decode(self, batch: Batch | None, **options: Any) -> Any:
        """As `infer`, for the decoder. A transformers model takes `encode`'s result as `encoder_outputs`."""
        return self._infer("decode", batch, options)

    def generate(
        self,
        input_ids: Tensor | None,
        attention_mask: Tensor | None = None,
        max_new_tokens: int | None = None,
        **options: Any,
    ) -> Any:
        """The model's own `generate`, greedy by default, with each of its calls of the model compiled.

        Every argument may differ by rank. A rank with no prompts passes None or a tensor with no samples.
        """
        options |= {"attention_mask": attention_mask, "max_new_tokens": max_new_tokens}
        return self._inference.generate(input_ids, options)

    def graph(self, after: str | None = None) -> fx.Graph:
        """The example's whole step as one FX graph, after the named pass or after all of them."""
        return self._compiler.example_plan.at_level(self._coordinator.level).graph(after)

    def source(self) -> dict[str, str]:
        """The programs and kernels compiled so far, as `{file name: text}`."""
        return self._compiler.sources()

    def report(self) -> Report:
        """The predicted collectives, bytes, FLOPs and peak memory of a step at the example's sizes.

        Under a memory budget, it reflects what was chosen for the latest step.
        """
        chosen = self._coordinator
        return self._compiler.example_plan.at_level(chosen.level).report(chosen.residency.gathered_once)

    def forecast(self, batch: Batch, smallest: bool = False) -> Forecast:
        """What this micro-batch would take on this rank, as one of several. Nothing runs; not collective.

        The `smallest` is with all that a memory budget can save.
        """
        self._compiler.copy.check()
        peak = count = 0
        for own in self._compiler.plan_loss(checked_batch(batch), self._compiler.trainable):
            prepared = own.plan.executable.prepare(own.batch, own.sizes, Buffers(self), own.outside.inputs)
            plans = (own.plan.at_level(level) for level in range(self._compiler.levels if smallest else 1))
            peak = max(peak, min(plan.memory.peak(own.sizes, accumulating=True) for plan in plans))
            count += sum(total for total, _ in prepared.totals[:1])
        return Forecast(peak, count)

    def _open(self, action: str, given: Any, gradients: bool, keywords: Batch | None = None) -> Accumulation:
        def checked() -> list[dict[str, Any]]:
            self._compiler.copy.check()
            if inside_ddp():
                raise RudaError(IN_DDP)
            if has_backward_hooks(self) or (action == "step" and has_forward_hooks(self)):
                raise UnsupportedError(
                    f"The program itself has a hook, which {action} would never run. Register it on one of "
                    "the program's modules or parameters."
                )
            if not keywords:
                return micro_batches(given, gradients)
            if isinstance(given, tuple) and not given:
                return micro_batches(keywords, gradients)
            raise BatchError(
                "The program was given both a positional argument and keywords. Call program(**batch), with "
                "every input named, or program(batch)."
            )

        def plan(batches: list[dict[str, Any]], facts: Facts) -> list[Planned]:
            trainable = self._compiler.trainable if gradients else frozenset()
            return [own for batch in batches for own in self._compiler.plan_loss(batch, trainable, facts)]

        return self._coordinator.open(action, checked, plan, gradients)

    def _infer(self, role: str, batch: Batch | None, options: Mapping[str, Any]) -> Any:
        return self._inference.call(role, partial(self._compiler.calls.plan_batch, role), batch, options)
