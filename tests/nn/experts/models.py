"""A small model built on the routed layer, and uneven windows for it."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from ruda_compile.nn import RoutedExperts, Routing, balancing_loss

WIDTH, EXPERTS = 6, 8
SOFTMAX = Routing(2, "softmax", "softmax", renormalize=False)
GROUPED = Routing(3, "sigmoid", "sigmoid", True, 2.5, groups=4, selected_groups=2, group_score="best_two")


class Block(nn.Module):
    def __init__(self, routing):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.mlp = RoutedExperts(WIDTH, 5, EXPERTS, routing, correction_bias=routing.selection == "sigmoid")

    def forward(self, x):
        details = self.mlp.detailed(self.norm(x))
        return x + details.output, details


class Stack(nn.Module):
    """Without `y`, it returns each layer's routing details."""

    def __init__(self, routing, balancing=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.balancing, self.scores = balancing, routing.selection
        self.blocks = nn.ModuleList([Block(routing), Block(routing)])
        self.head = nn.Linear(WIDTH, 3)
        for name, parameter in self.named_parameters():
            if name.endswith("correction_bias"):
                nn.init.normal_(parameter, std=0.05)

    def forward(self, x, y=None):
        details = []
        for block in self.blocks:
            x, own = block(x)
            details.append(own)
        if y is None:
            return details
        loss = functional.mse_loss(self.head(x), y)
        for own in details if self.balancing else ():
            loss = loss + self.balancing * balancing_loss(*own[1:3], scores=self.scores)
        return loss


def rows(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {key: torch.randn(count, 4, width, generator=generator) for key, width in (("x", WIDTH), ("y", 3))}


def own_share(batches, empty):
    """Rank `empty` gets nothing, and the others unequal numbers of micro-batches."""
    busy = [rank for rank in range(dist.get_world_size()) if rank != empty]
    return batches[busy.index(dist.get_rank()) :: len(busy)] if dist.get_rank() in busy else []
