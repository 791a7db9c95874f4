"""What a query that sees nothing gives under a mask of the lowest finite number."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ruda_compile.ops.attention import attention
from ruda_compile.ops.base import composite

# Scores that are scaled by this have no effect on a softmax, but keep their gradient.
VANISHING = 2.0**-50


@composite
def average_where_blind(
    result: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_mask: Tensor,
    causal: bool,
    scale: float,
    starts: Tensor | None,
    stops: Tensor | None,
    cap: float | None,
    dropout: float | None,
    seeds: Tensor | None,
) -> Tensor:
    """`result` of `attention`, in which those queries take the mean of all values.

    Adding such a mask rounds all their scores to one number, though autograd still differentiates the sum.
    Left padding has such queries, and the last of them predicts the first token.
    """
    keys, before = key.shape[1], pad(key_mask.cumsum(1), (1, 0))

    def seen_before(edges: Tensor) -> Tensor:
        return before.gather(1, edges.long().clamp(0, keys))

    seen = seen_before(stops) if stops is not None else before[:, 1:] if causal else before[:, -1:]
    blind = (seen <= (0 if starts is None else seen_before(starts))).expand(query.shape[:2])
    # Only the queries from the first of them to the last get any keys.
    so_far, total = blind.cumsum(1), blind.sum(1, keepdim=True)
    spans = ((keys * edge).int() for edge in ((so_far == total) & ~blind, so_far > 0))
    query, key = (part.detach() + (part - part.detach()) / VANISHING for part in (query, key))
    mean, _ = attention(
        query,
        key,
        value,
        None,
        None,
        False,
        scale * VANISHING,
        *spans,
        cap and cap * VANISHING,
        dropout,
        seeds,
    )
    return torch.where(blind[:, :, None, None], mean, result)


@average_where_blind.shape
def _(result: Tensor, *_: object) -> Tensor:
    return result.new_empty(result.shape)
