"""Runs a step's generated backward, and passes gradients to autograd's hooks and inputs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ruda_compile.errors import RudaError
from ruda_compile.runtime.jobs import Job, run_jobs
from ruda_compile.runtime.micro_batch import MicroBatch
from ruda_compile.runtime.settings import digest_of, require_equal_states, training_states
from ruda_compile.runtime.shards import Shards
from ruda_compile.support.torch_private import accumulates_gradients, has_gradient_hooks, version_of


@contextmanager
def through_autograd(shards: Shards, micro_batches: Sequence[MicroBatch]) -> Iterator[None]:
    """Around the backwards. Hooks then run, and the batch's gradients flow on to what made it."""
    with shards.apart(_hooked(shards)) as gained:
        yield
    pairs = [(shards.parameters[name], gradient) for name, gradient in gained.items()]
    pairs += [
        pair for each in micro_batches for pair in zip(each.differentiated, each.input_gradients, strict=True)
    ]
    if pairs := [pair for pair in pairs if pair[1] is not None]:
        torch.autograd.backward(*zip(*pairs, strict=True))


class Pending:
    """The micro-batches of a forward that has run."""

    def __init__(
        self,
        shards: Shards,
        micro_batches: Sequence[MicroBatch],
        running: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._shards, self._running = shards, running
        self._micro_batches: Sequence[MicroBatch] | None = micro_batches
        self._trained = [name for name, each in shards.parameters.items() if each.requires_grad]
        self._versions = [(name, tensor, version_of(tensor)) for name, tensor in self._read()]

    def attach(self, sums: Sequence[Tensor]) -> Sequence[Tensor]:
        """The loss sums, as autograd's results."""
        inputs = [self._shards.parameters[name] for name in self._trained]
        inputs += [tensor for each in self._micro_batches or () for tensor in each.differentiated]
        # The anchor gives a rank with nothing to train a backward too, in which it serves the others.
        attached: Sequence[Tensor] = _Backward.apply(self, sums, torch.empty(0, requires_grad=True), *inputs)
        return attached

    def run(self, term_gradients: Sequence[Tensor]) -> list[Tensor | None]:
        """The gradients of `attach`'s inputs. Those that no hook has to see go straight to the shards."""
        shards, control = self._shards, self._shards.ranks.control
        action = "backward" if accumulates_gradients() else "torch.autograd.grad"
        _, states = control.agree(action, self._check)
        require_equal_states(control, shards.parameters, states)
        micro_batches, self._micro_batches, self._versions = self._micro_batches or (), None, []
        with (
            shards.apart(_hooked(shards) if accumulates_gradients() else self._trained) as gained,
            self._running(),
        ):
            # Each rank may have scaled its own loss.
            every = shards.ranks.in_model_group(torch.stack(list(term_gradients)))
            members = shards.ranks.mesh.model_group(shards.ranks.rank)
            seeds = {rank: [seed.clone() for seed in own] for rank, own in zip(members, every, strict=True)}
            jobs = [
                Job(own, None, own.backward(partial(seeds.__getitem__, own.owner))) for own in micro_batches
            ]
            if micro_batches:
                run_jobs(jobs, micro_batches[0].communication)
                micro_batches[0].communication.finish()
        return [
            *map(gained.get, self._trained),
            *(part for each in micro_batches for part in each.input_gradients),
        ]

    def _check(self) -> tuple[None, int]:
        if self._micro_batches is None:
            raise RudaError("This loss has been differentiated already. Run the forward again first.")
        if torch.is_grad_enabled():
            raise RudaError("A compiled backward has no graph of its own. Leave create_graph=True out.")
        for (name, tensor, version), (_, now) in zip(self._versions, self._read(), strict=True):
            if now is not tensor or version_of(now) != version:
                raise RudaError(
                    f"{name} was changed in place between the forward and its backward, which needs the "
                    "earlier values. Call backward first."
                )
        return None, digest_of(training_states(self._shards.parameters))

    def _read(self) -> Iterator[tuple[str, Tensor]]:
        yield from ((name, each.local) for name, each in self._shards.parameters.items())
        for each in self._micro_batches or ():
            read: Mapping[str, Tensor] = each.read
            yield from read.items()


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pending: Pending, sums: Sequence[Tensor], *inputs: Tensor) -> Any:
        ctx.pending = pending
        return tuple(part.clone() for part in sums)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return None, None, None, *ctx.pending.run(gradients)


def _hooked(shards: Shards) -> list[str]:
    return [
        name for name, each in shards.parameters.items() if each.requires_grad and has_gradient_hooks(each)
    ]
