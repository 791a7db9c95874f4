"""Cuts documents into rows of tokens, and deals each step's rows to the ranks."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

_IGNORED_LABEL = -100
# A tokenizer needs hundreds of bytes a token while it works, so it gets the text a little at a time.
_PIECE_CHARACTERS = 1 << 14
_PIECES_AT_ONCE = 256


@dataclass(frozen=True)
class Rows:
    """Row `i` is `tokens[spans[i, 0] : spans[i, 1]]`. No row holds parts of two documents."""

    tokens: np.ndarray
    spans: np.ndarray

    def __len__(self) -> int:
        return len(self.spans)

    def batch(
        self, seed: int, step: int, size: int, rank: int = 0, ranks: int = 1
    ) -> dict[str, torch.Tensor]:
        """This rank's part of step `step`'s batch, counting from 0. The whole does not depend on `ranks`."""
        spans = self.spans[self._drawn(seed, step * size, size)]
        lengths = torch.from_numpy(spans[:, 1] - spans[:, 0])
        visible = torch.arange(int(lengths.max())) < lengths[:, None]
        input_ids = torch.zeros(visible.shape, dtype=torch.int64)
        tokens = np.concatenate([self.tokens[start:end] for start, end in spans])
        input_ids[visible] = torch.from_numpy(tokens).long()
        whole = {"input_ids": input_ids, "labels": input_ids.masked_fill(~visible, _IGNORED_LABEL)}
        if not visible.all():
            whole["attention_mask"] = visible.long()
        return {name: tensor.tensor_split(ranks)[rank] for name, tensor in whole.items()}

    def _drawn(self, seed: int, first: int, count: int) -> np.ndarray:
        """Part of an endless list of rows, in which every epoch has its own order."""
        first_epoch, offset = divmod(first, len(self))
        epochs = range(first_epoch, (first + count - 1) // len(self) + 1)
        orders = [np.random.default_rng([seed, epoch]).permutation(len(self)) for epoch in epochs]
        return np.concatenate(orders)[offset : offset + count]


def cut_into_rows(documents: Sequence[str], tokenizer: Any, seq_len: int) -> Rows:
    """A short document is one row. A long one fills several; its last overlaps the one before it."""
    encoded = list(_encode(documents, tokenizer))
    spans = []
    start = 0
    for tokens in encoded:
        end = start + len(tokens)
        if len(tokens) > 1:  # a lone token has nothing to predict
            firsts = [*range(start, end - seq_len, seq_len), max(start, end - seq_len)]
            spans += [(first, min(first + seq_len, end)) for first in firsts]
        start = end
    return Rows(np.concatenate(encoded), np.array(spans, dtype=np.int64).reshape(-1, 2))


def _encode(documents: Sequence[str], tokenizer: Any) -> Iterator[np.ndarray]:
    """Each document's tokens, opened as the tokenizer opens a text, and closed by its end token."""
    opening = [token for token in tokenizer("")["input_ids"][:1] if token == tokenizer.bos_token_id]
    closing = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    for _, pieces in itertools.groupby(_encode_pieces(documents, tokenizer), key=lambda piece: piece[0]):
        parts = [opening, *(tokens for _, tokens in pieces), closing]
        yield np.concatenate([np.asarray(part, dtype=np.int32) for part in parts])


def _encode_pieces(documents: Sequence[str], tokenizer: Any) -> Iterator[tuple[int, np.ndarray]]:
    pieces = ((index, piece) for index, document in enumerate(documents) for piece in _pieces(document))
    while group := list(itertools.islice(pieces, _PIECES_AT_ONCE)):
        encoded = tokenizer([piece for _, piece in group], add_special_tokens=False, verbose=False)
        for (index, _), tokens in zip(group, encoded["input_ids"], strict=True):
            yield index, np.array(tokens, dtype=np.int32)


def _pieces(document: str) -> Iterator[str]:
    start = 0
    while start < len(document):
        end = document.find("\n", start + _PIECE_CHARACTERS) + 1 or len(document)
        yield document[start:end]
        start = end
