"""Manifold-constrained hyper-connections (mHC): several residual streams, mixed around each branch."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ruda_compile.nn.checks import check_positive, check_sizes
from ruda_compile.ops import accumulation_dtype


class Mixing(NamedTuple):
    """For each token, in the accumulation dtype: the weights [..., n] with which a branch reads the streams
    (`pre`) and adds to them (`post`), and the share [..., n, n] of each old stream (column) in each new one
    (row)."""

    pre: Tensor
    post: Tensor
    residual: Tensor

    def read(self, streams: Tensor) -> Tensor:
        return (self.pre.unsqueeze(-1) * streams).sum(-2).to(streams.dtype)

    def write(self, streams: Tensor, update: Tensor) -> Tensor:
        kept = self.residual @ streams.to(self.residual.dtype)
        return (kept + self.post.unsqueeze(-1) * update.unsqueeze(-2)).to(streams.dtype)


class HyperConnection(nn.Module):
    """Takes the place of the residual connection around one branch. It works on [..., streams, width].

    The residual shares of each new stream sum to 1. Those of each old one get closer to 1 with every one of
    Sinkhorn's `iterations`.
    """

    def __init__(self, width: int, streams: int = 4, iterations: int = 20, eps: float = 1e-6) -> None:
        super().__init__()
        check_sizes(width=width, streams=streams, iterations=iterations)
        check_positive(eps=eps)
        self.width, self.streams, self.iterations, self.eps = width, streams, iterations, eps
        self.projection = nn.Parameter(torch.empty(streams * (2 + streams), streams * width))
        self.bias = nn.Parameter(torch.empty(streams * (2 + streams)))
        self.gains = nn.Parameter(torch.empty(3))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """A branch first reads about the mean of the streams, and each stream mostly keeps itself."""
        n = self.streams
        self.projection.normal_(std=(n * self.width) ** -0.5)
        self.gains.fill_(0.01)
        self.bias.zero_()
        self.bias[:n] = -math.log(max(n - 1, 1))
        self.bias[2 * n :: n + 1] = 2

    def forward(self, streams: Tensor, branch: Callable[[Tensor], Tensor]) -> Tensor:
        """`branch` maps [..., width] to the same shape, and adds no residual of its own."""
        mixing = self.mixing(streams)
        return mixing.write(streams, branch(mixing.read(streams)))

    def mixing(self, streams: Tensor) -> Mixing:
        n, flat = self.streams, streams.flatten(-2).to(accumulation_dtype(streams.dtype))
        # Normalising after the projection scales a few numbers for each token, not all its streams.
        inverse_rms = (flat.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        projected = (flat @ self.projection.to(flat.dtype).T * inverse_rms).split([n, n, n * n], -1)
        parts = zip(self.gains.unbind(), projected, self.bias.split([n, n, n * n]), strict=True)
        pre, post, logits = (gain * part + bias for gain, part, bias in parts)
        logits = logits.unflatten(-1, (n, n))
        for _ in range(self.iterations):
            logits = logits.log_softmax(-2).log_softmax(-1)
        return Mixing(pre.sigmoid(), 2 * post.sigmoid(), logits.exp())


def expand_streams(hidden: Tensor, streams: int) -> Tensor:
    """[..., streams, width], each stream equal to `hidden`."""
    return hidden.unsqueeze(-2).expand(*hidden.shape[:-1], streams, hidden.shape[-1])


def merge_streams(streams: Tensor) -> Tensor:
    return streams.mean(-2)
