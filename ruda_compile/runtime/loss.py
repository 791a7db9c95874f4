"""`Loss`, which a forward or a step returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ruda_compile.errors import UnsupportedError
from ruda_compile.ir.step import Term

_ONLY_THE_LOSS = (
    "A program's forward gives only the loss, and never holds the model's other outputs, such as {!r}. For "
    "those, call program.infer(batch) on every rank; to train on them, give compile an objective."
)


class MissingOutputError(UnsupportedError, AttributeError, KeyError):
    """Also what `getattr` with a default, and `hasattr`, expect."""

    __str__ = Exception.__str__


@dataclass(frozen=True)
class Totals:
    """One term's counts and weights, which are known before the forward runs."""

    term: Term
    local_count: int
    global_count: int
    local_weight: float
    global_weight: float

    def scale(self, total: float | None = None) -> float:
        """What the term's sum is multiplied by, given the global count or weight or another `total`."""
        if self.term.divided_by == "none" and total is None:
            return 1.0
        total = self.global_weight if total is None else total
        if self.term.divided_by != "weight":
            total = total or (0 if self.term.offset else 1)
        divisor = max(total + self.term.offset, self.term.floor)
        return 1 / divisor if divisor else 0.0


@dataclass(frozen=True, repr=False)
class Loss:
    """The loss of all ranks' samples. Nothing is read from the device until a value is asked for.

    `loss_sum` is this rank's undivided sum, and `global_loss_sum` the detached sum over all ranks. When the
    loss has several reductions, `terms` holds each, the means add them, and the fields are the first one's.
    """

    loss_sum: Tensor
    global_loss_sum: Tensor
    _totals: Totals
    _others: tuple[Loss, ...] = field(default=())

    @property
    def terms(self) -> dict[str, Loss]:
        main = Loss(self.loss_sum, self.global_loss_sum, self._totals)
        return {part._totals.term.name: part for part in (main, *self._others)}

    @property
    def local_count(self) -> Tensor:
        return torch.tensor(self._totals.local_count, dtype=torch.int64)

    @property
    def global_count(self) -> int:
        return self._totals.global_count

    @property
    def local_weight(self) -> Tensor:
        return torch.tensor(self._totals.local_weight, dtype=self.loss_sum.dtype)

    @property
    def global_weight(self) -> Tensor:
        return torch.tensor(self._totals.global_weight, dtype=self.loss_sum.dtype)

    def mean(self) -> Tensor:
        """This rank's share of the global mean. Call `backward` on it."""
        return sum((other.mean() for other in self._others), self.loss_sum * self._totals.scale())

    def normalized(self, total: float) -> Tensor:
        """`loss_sum` over a count or weight of the caller's, such as that of a step's micro-batches."""
        if self._others:
            raise UnsupportedError(
                "This loss has several reductions, each with its own count. Normalise each of `loss.terms`, "
                "or let program.step(window) do it."
            )
        return self.loss_sum * self._totals.scale(float(total))

    def global_mean(self) -> Tensor:
        """The loss of one process on the whole batch. It is the same on every rank, and has no gradient."""
        own = self.global_loss_sum * self._totals.scale()
        return sum((other.global_mean() for other in self._others), own)

    @property
    def loss(self) -> Tensor:
        """As a model's: the global mean, whose gradient a `backward` on every rank gives."""
        value: Tensor = _GlobalMean.apply(self.mean(), self.global_mean())
        return value

    def backward(self) -> None:
        self.mean().backward()

    def item(self) -> float:
        return self.global_mean().item()

    __float__ = item

    def __getitem__(self, key: str | int) -> Tensor:
        if key not in ("loss", 0):
            raise MissingOutputError(_ONLY_THE_LOSS.format(key))
        return self.loss

    # Or else Python would iterate by `__getitem__`.
    __iter__ = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or hasattr(Tensor, name):
            raise AttributeError(f"A Loss has no {name}. Its `.loss` is a tensor.")
        raise MissingOutputError(_ONLY_THE_LOSS.format(name))

    def __repr__(self) -> str:
        return f"Loss(global_mean={float(self.global_mean()):.6g}, global_count={self.global_count})"


class _GlobalMean(torch.autograd.Function):
    """The ranks' shares add up to the global mean, and so do their gradients."""

    @staticmethod
    def forward(ctx: Any, share: Tensor, mean: Tensor) -> Tensor:
        return mean.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
