"""A small model, and the ways to compare a program on some ranks with it in one process."""

import copy

import torch
import torch.distributed as dist
from torch import nn

import ruda_compile as rc
from tests.eager import assert_same_gradients


class Small(nn.Module):
    """`between(model, hidden, **extra)` runs between the two layers."""

    def __init__(self, between=None, **attributes):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(5, 7), nn.Linear(7, 3)
        self.between = between
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x, y, **extra):
        hidden = self.first(x).tanh()
        hidden = hidden if self.between is None else self.between(self, hidden, **extra)
        return (self.last(hidden) - y).square().mean()


def rows(count=7, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {"x": torch.randn(count, 5, generator=generator), "y": torch.randn(count, 3, generator=generator)}


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def own(batch):
    world = dist.get_world_size() if dist.is_initialized() else 1
    return {
        key: value.tensor_split(world)[rank()] if isinstance(value, torch.Tensor) else value
        for key, value in batch.items()
    }


def compiled(model, batch=None, **options):
    """The program, and a copy of the model that it knows nothing of."""
    return rc.compile(model, own(batch or rows()), **options), copy.deepcopy(model)


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_same_step(program, eager, batch=None):
    batch = batch or rows()
    program.zero_grad()
    eager.zero_grad()
    loss, expected = program.step(own(batch)).global_mean(), eager(**batch)
    expected.backward()
    torch.testing.assert_close(loss, expected.detach())
    assert_same_gradients(program.full_gradients(), gradients(eager))


def assert_same_weights(program, eager):
    torch.testing.assert_close(program.full_state_dict(), dict(eager.state_dict()), rtol=1e-4, atol=1e-5)


def programs(program):
    return sum(name.startswith("program") for name in program.source())
