"""Runs inference calls and generation, which save nothing for a backward."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ruda_compile.compiler.compiler import Compiler
from ruda_compile.compiler.inference_calls import PlannedCall
from ruda_compile.compiler.plan import Planned
from ruda_compile.runtime.coordinator import Coordinator
from ruda_compile.runtime.jobs import Job


class Inference:
    def __init__(self, compiler: Compiler, coordinator: Coordinator) -> None:
        self._compiler, self._coordinator = compiler, coordinator
        self._device = coordinator.shards.ranks.device

    def call(self, action: str, plan: Callable[..., PlannedCall | None], *request: Any) -> Any:
        """Collective. A rank for whose `request` the `plan` is None only serves the others."""
        return self._call(action, plan, lambda: request)[0]

    def generate(self, input_ids: Any, options: Mapping[str, Any]) -> Any:
        """Collective. Each rank runs the model's own loop, then serves the others until all have finished."""
        with self._coordinator.keeping_weights():
            return self._generate(input_ids, options)

    def _generate(self, input_ids: Any, options: Mapping[str, Any]) -> Any:
        calls, shared_errors = self._compiler.calls, []

        def compiled(module: str, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            try:
                return self.call("generate", calls.plan, module, method, args, kwargs)
            except Exception as error:
                shared_errors.append(error)
                raise

        self._compiler.copy.follow()
        result = failure = None
        try:
            with torch.no_grad():
                result = calls.generate(compiled, self._device, input_ids, options)
        except Exception as error:
            if shared_errors:
                raise
            failure = error

        def nothing() -> None:
            if failure is not None:
                raise failure

        while self._call("generate", calls.plan, nothing)[1]:
            pass
        return result

    def _call(
        self,
        action: str,
        plan: Callable[..., PlannedCall | None],
        request: Callable[[], tuple[Any, ...] | None],
    ) -> tuple[Any, bool]:
        """The result, and whether any rank had something to run."""
        rank, made = self._coordinator.control.rank, dict[int, PlannedCall | None]()

        def checked() -> tuple[int, tuple[Any, ...] | None]:
            self._compiler.copy.check()
            return rank, request()

        def planned(given: tuple[int, tuple[Any, ...] | None], _: object) -> list[Planned]:
            owner, arguments = given
            call = made[owner] = None if arguments is None else plan(*arguments)
            return call.pieces if call else []

        opened = self._coordinator.open(action, checked, planned, gradients=False, loss=False)
        control = self._coordinator.control
        with control.guarding(), torch.no_grad(), torch.autocast(self._device.type, enabled=False):
            opened.run_jobs([Job(each, each.forward(opened.buffers, None)) for each in opened.micro_batches])
            opened.buffers.commit([current.updates for current in opened.micro_batches])
            opened.communication.finish()
            control.settle(self._device)
        own = [current.results for current in opened.micro_batches if current.is_own]
        with torch.no_grad():
            return (call := made[rank]) and call.result(own, self._device), bool(opened.micro_batches)
