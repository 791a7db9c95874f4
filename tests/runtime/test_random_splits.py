"""Seeded random meshes, splits into micro-batches, and routings all give the answer of one process."""

import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from transformers import MixtralConfig
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

import ruda_compile as rc
from tests.eager import assert_matches_eager

EXPERTS, WIDTH, CLASSES = 5, 6, 7


class Steered(nn.Module):
    """The batch says which experts each row goes to."""

    def __init__(self):
        super().__init__()
        config = MixtralConfig(hidden_size=WIDTH, intermediate_size=3, num_local_experts=EXPERTS, head_dim=2)
        self.experts, self.router = MixtralExperts(config), nn.Linear(WIDTH, 2)
        self.first, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, CLASSES)
        torch.manual_seed(0)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.5)

    def forward(self, x, chosen, labels):
        hidden = self.first(x)
        hidden = hidden + self.experts(hidden, chosen, self.router(hidden).softmax(1))
        return functional.cross_entropy(self.head(hidden), labels) + 0.1 * hidden.square().mean()


def random_batch(draw, rows):
    """A batch favours a few experts, so that others get nothing."""
    favoured = draw.sample(range(EXPERTS), draw.randint(2, EXPERTS))
    labels = draw.choice([[-100], range(CLASSES), [-100, *range(CLASSES)]])
    return {
        "x": torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(draw.getrandbits(32))),
        "chosen": torch.tensor([draw.sample(favoured, 2) for _ in range(rows)], dtype=torch.int64).view(
            rows, 2
        ),
        "labels": torch.tensor(draw.choices(labels, k=rows), dtype=torch.int64),
    }


def train_on_random_windows(seed):
    draw, world, model = random.Random(seed), dist.get_world_size(), Steered()
    degree = draw.choice([degree for degree in range(1, world + 1) if world % degree == 0])
    boundaries = [0, *sorted(draw.choices(range(EXPERTS + 1), k=degree - 1)), EXPERTS]
    mesh = rc.Mesh(layers={"experts": rc.ExpertLayout(degree, boundaries)})
    program = rc.compile(model, random_batch(draw, 3), mesh=mesh, memory_budget=draw.choice([None, 2**30]))
    for _ in range(12):
        windows = [
            [random_batch(draw, draw.choice([0, 1, 2, 9])) for _ in range(draw.randint(0, 3))]
            for _ in range(world)
        ]
        draw.choice(windows).append({**random_batch(draw, 1), "labels": torch.tensor([1])})
        batches = [batch for window in windows for batch in window]
        loss = program.step(windows[dist.get_rank()])
        assert loss.global_count == sum(int((batch["labels"] != -100).sum()) for batch in batches)
        assert_matches_eager(program, loss, model, batches)
        program.zero_grad()


@pytest.mark.parametrize("world", [2, 3, 4])
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 4))])
def test_random_steps_match_eager(ranks, world, seed):
    ranks.run(world, train_on_random_windows, 10 * seed + world)
