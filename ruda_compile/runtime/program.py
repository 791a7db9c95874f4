"""The compiled model, as one rank holds it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor, fx, nn

from ruda_compile.errors import RudaError, UnsupportedError
from ruda_compile.runtime.loss import Loss
from ruda_compile.runtime.round import Round
from ruda_compile.runtime.shards import Shards
from ruda_compile.runtime.window import Coordinator, Window
from ruda_compile.torch_private import own_buffers, own_modules, own_parameters

if TYPE_CHECKING:
    from ruda_compile.driver import Compiler
    from ruda_compile.report import Report

Batch = Mapping[str, Any]


class Program(nn.Module):
    """One flat shard for each of the model's parameters, under the model's own names.

    Every method that runs the model or gathers tensors is collective: all ranks call it, in the same order.
    """

    def __init__(self, compiler: Compiler, shards: Shards, memory_budget: int | None) -> None:
        super().__init__()
        self._compiler, self._shards = compiler, shards
        self._control = shards.ranks.control
        self._coordinator = Coordinator(shards, compiler, memory_budget)
        self._buffer_table = _BufferTable(self)
        for name, parameter in shards.parameters.items():
            own_parameters(_holder(self, name))[name.rpartition(".")[2]] = parameter
        for name, buffer in compiler.model.named_buffers():
            self._buffer_table[name] = buffer.to(shards.ranks.device, copy=True)
        super().train(compiler.model.training)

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

    def full_state_dict(self) -> dict[str, Tensor]:
        """Whole tensors on every rank's host, named as in `model.state_dict()`, with rank 0's buffers."""
        self._meet("full_state_dict")
        with self._running():
            wholes = {
                name: self._shards.whole(name, shard.data) for name, shard in self._shards.parameters.items()
            }
        wholes |= {name: self._control.broadcast(buffer) for name, buffer in self._buffer_table.items()}
        model = self._compiler.model
        names = {id(value): name for name, value in (*model.named_parameters(), *model.named_buffers())}
        entries = model.state_dict(keep_vars=True)
        return {
            key: wholes[names[id(value)]] if id(value) in names else value for key, value in entries.items()
        }

    def full_gradients(self) -> dict[str, Tensor | None]:
        """Whole gradients on the host of every rank; None for a frozen or unused parameter."""
        shards = self._shards.parameters
        present = self._meet("full_gradients", [shard.grad is not None for shard in shards.values()])
        gradients: dict[str, Tensor | None] = dict.fromkeys(shards)
        with self._running():
            for (name, shard), by_rank in zip(shards.items(), zip(*present, strict=True), strict=True):
                if any(by_rank):
                    piece = torch.zeros_like(shard.data) if shard.grad is None else shard.grad
                    gradients[name] = self._shards.whole(name, piece)
        return gradients

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Scale the gradients so that their norm over all ranks is at most `max_norm`; returns that norm."""
        self._meet("clip_grad_norm_")
        kernels, ranks = self._shards.kernels, self._shards.ranks
        gradients = [shard.grad for shard in self._shards.parameters.values() if shard.grad is not None]
        squares = kernels.sum_squares(gradients) if gradients else self._scalar(0).double()
        with self._running():
            norm = ranks.groups["all"].all_reduce(squares.reshape(1))[0].sqrt().to(self._compiler.loss_dtype)
        ratio = (max_norm / (norm + 1e-6)).clamp(max=1.0)
        for gradient in gradients:
            kernels.rescale(gradient, ratio)
        return norm

    def save_pretrained(self, path: str | os.PathLike[str]) -> None:
        """Rank 0 writes the weights and the configuration as a folder that transformers loads."""
        state = self.full_state_dict()

        def write() -> tuple[None, None]:
            self._compiler.save_pretrained(state if self._control.rank == 0 else None, Path(path))
            return None, None

        self._control.agree("save_pretrained", write)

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

    def save(self, *args: Any, **kwargs: Any) -> NoReturn:
        _not_yet("save", "Use save_pretrained or full_state_dict.")

    def load(self, *args: Any, **kwargs: Any) -> NoReturn:
        _not_yet("load", "Load the weights into the model before compiling it.")

    def _scalar(self, value: float) -> Tensor:
        return torch.full((), value, dtype=self._compiler.loss_dtype, device=self._shards.ranks.device)

    def _expected_gradient(self, opened: Window) -> Tensor:
        return self._scalar(opened.totals[0].scale() or 1.0)

    def _loss(self, opened: Window, parts: Iterable[Tensor], sums: Tensor) -> Loss:
        global_sums = self._shards.ranks.groups["all"].all_reduce(sums.clone()).to(self._compiler.loss_dtype)
        main, *others = zip(parts, global_sums.unbind(), opened.totals, strict=True)
        return Loss(*main, tuple(Loss(*other) for other in others))

    def _meet(self, action: str, message: Any = None) -> list[Any]:
        return self._control.agree(action, lambda: (None, message))[1]

    def _running(self) -> Any:
        # A caller's autocast must not reach the ATen calls of a program whose dtypes are already fixed.
        return torch.autocast(self._shards.ranks.device.type, enabled=False)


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


class _BufferTable(MutableMapping[str, Tensor]):
    """The program's buffers by their full names, read from its modules so that a user's changes count."""

    def __init__(self, program: Program) -> None:
        self._program = program

    def __getitem__(self, name: str) -> Tensor:
        return own_buffers(_holder(self._program, name))[name.rpartition(".")[2]]

    def __setitem__(self, name: str, value: Tensor) -> None:
        own_buffers(_holder(self._program, name))[name.rpartition(".")[2]] = value

    def __delitem__(self, name: str) -> None:
        del own_buffers(_holder(self._program, name))[name.rpartition(".")[2]]

    def __iter__(self) -> Iterator[str]:
        return (name for name, _ in self._program.named_buffers(remove_duplicate=False))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _holder(root: nn.Module, name: str) -> nn.Module:
    """The empty module that stands where the owner of `name` does in the model."""
    for part in name.split(".")[:-1]:
        if part not in own_modules(root):
            own_modules(root)[part] = nn.Module()
        root = own_modules(root)[part]
    return root


def _not_yet(method: str, way_out: str) -> NoReturn:
    raise UnsupportedError(f"Program.{method} is not supported yet. {way_out}")
