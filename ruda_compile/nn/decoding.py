"""Greedy decoding, for any model that can take a step from a cache."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from ruda_compile.errors import BatchError

Cache = TypeVar("Cache")


def top_tokens(logits: Tensor, k: int = 1) -> Tensor:
    """The `k` best next tokens [rows, k] after `logits` [rows, tokens, classes].

    NaN comes last, and a tie goes to the lower id.
    """
    if logits.shape[1] == 0 or not 1 <= k <= logits.shape[2]:
        raise BatchError(
            f"Cannot take the best {k} tokens from logits of shape {list(logits.shape)}. "
            "Give at least one position, and a k from 1 to the number of classes."
        )
    return torch.sort(-logits[:, -1], stable=True).indices[:, :k]


@torch.no_grad()
def decode_greedily(
    step: Callable[[Tensor, Cache | None], tuple[Tensor, Cache]],
    prompt: Tensor,
    max_new_tokens: int,
    eos_token_id: int | Sequence[int] | None = None,
    pad_token_id: int | None = None,
) -> Tensor:
    """`prompt` [rows, tokens] and its continuation, as transformers' `generate` returns them.

    `step(tokens, cache)` gives the logits of `tokens` and the next cache. It gets the prompt and None first,
    then one token a row. A row that has ended is padded, by default with the first end token, until all have.
    """
    if not isinstance(max_new_tokens, int) or max_new_tokens < 1:
        raise BatchError(f"max_new_tokens is {max_new_tokens!r}. Give a whole number of 1 or more.")
    ends = prompt.new_tensor([] if eos_token_id is None else eos_token_id).flatten()
    padding = ends[:1] if pad_token_id is None else pad_token_id
    ended = prompt.new_zeros((prompt.shape[0], 1), dtype=torch.bool)
    parts, cache = [prompt], None
    while len(parts) <= max_new_tokens and not ended.all():
        logits, cache = step(parts[-1], cache)
        tokens = top_tokens(logits).to(prompt)
        if ends.numel():
            tokens = torch.where(ended, padding, tokens)
            ended = ended | torch.isin(tokens, ends)
        parts.append(tokens)
    return torch.cat(parts, 1)
