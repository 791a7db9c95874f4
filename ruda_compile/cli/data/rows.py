"""Groups sequences into rows, and deals each step's rows to the ranks."""

import bisect
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from ruda_compile.cli.data.store import TokenStore
from ruda_compile.cli.tasks import CAUSAL, CLASSIFICATION, DPO, SEQ2SEQ
from ruda_compile.ir.batch import IGNORED_LABEL

Batch = dict[str, torch.Tensor]


@dataclass
class Rows:
    """Sequence `i` is the tokens of `store` in `spans[i]`. A row is one sequence, or if there are `packs`,
    the sequences `packs[0][packs[1][row] : packs[1][row + 1]]`. The longest row has `length` tokens at most.

    A model that takes `token_types` gets each token's mark, or for the tokens in that table, its entry.
    """

    task: str
    store: TokenStore
    spans: np.ndarray
    length: int
    padding: int
    pads_left: bool
    classes: np.ndarray
    token_types: dict[int, int] | None
    packs: tuple[np.ndarray, np.ndarray] | None
    _order: tuple[tuple[int, int], np.ndarray] | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.spans) if self.packs is None else len(self.packs[1]) - 1

    def digest(self) -> str:
        """Equal for rows that give equal batches, however their file was saved."""
        parts = [part.astype("<i8").tobytes() for part in (self.spans, self.classes, *(self.packs or ()))]
        return hashlib.sha256(b"".join([self.store.digest.encode(), *parts])).hexdigest()

    def drawn(self, seed: int, first: int, size: int) -> np.ndarray:
        """`size` rows from place `first` on, in an endless list that shuffles each epoch anew."""
        parts, end = [], first + size
        while first < end:
            epoch, offset = divmod(first, len(self))
            if self._order is None or self._order[0] != (seed, epoch):
                self._order = (seed, epoch), np.random.default_rng([seed, epoch]).permutation(len(self))
            parts.append(self._order[1][offset : offset + end - first])
            first += len(parts[-1])
        return np.concatenate(parts)

    def longest(self, size: int) -> np.ndarray:
        """Rows that make the largest batch of this size. It has padding if any batch has."""
        lengths = self.spans[:, 1] - self.spans[:, 0]
        if self.packs is not None:
            return np.full(size, np.add.reduceat(lengths[self.packs[0]], self.packs[1][:-1]).argmax())
        return np.array([lengths.argmax(), *[lengths.argmin()] * (size - 1)])

    def token_count(self, rows: np.ndarray) -> int:
        """Prompts and answers alike, without padding."""
        return int(np.diff(self.spans[self._sequences_of(rows)]).sum())

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        """[sequences, 2]: the tokens that an encoder reads, and those that a decoder does."""
        spans = self.spans[self._sequences_of(rows)]
        whole = np.diff(spans)[:, 0]
        if self.task == SEQ2SEQ:
            decoded = np.array([self.store.read(*span)[1].sum() for span in spans.tolist()])
        else:
            decoded = whole * (self.task != CLASSIFICATION)
        return np.stack([whole - decoded, decoded], 1)

    def in_order(self, size: int) -> Iterator[np.ndarray]:
        """Every row once."""
        return (np.arange(first, min(first + size, len(self))) for first in range(0, len(self), size))

    def window(self, rows: np.ndarray, rank: int, ranks: int, at_once: int | None = None) -> list[Batch]:
        """This rank's share of `rows`, in micro-batches of `at_once`. A rank with no rows has none."""
        return [self.batch(own) for own in dealt(rows, rank, ranks, at_once)]

    def batch(self, rows: np.ndarray) -> Batch:
        rows = self._sequences_of(rows)
        sequences = [self._sequence(*self.spans[index].tolist()) for index in rows]
        columns = {key: [torch.from_numpy(each[key]) for each in sequences] for key in sequences[0]}
        batch = self._padded(columns) if self.packs is None else self._packed(columns)
        return batch if "labels" in batch else batch | {"labels": torch.from_numpy(self.classes[rows])}

    def _sequences_of(self, rows: np.ndarray) -> np.ndarray:
        if self.packs is None:
            return rows
        members, starts = self.packs
        return np.concatenate([members[starts[row] : starts[row + 1]] for row in rows])

    def _sequence(self, start: int, end: int) -> dict[str, np.ndarray]:
        tokens, marks = self.store.read(start, end)
        if self.task in (CAUSAL, DPO):
            return {"input_ids": tokens, "labels": np.where(marks, tokens, IGNORED_LABEL)}
        if self.task == SEQ2SEQ:
            return {"input_ids": tokens[~marks], "labels": tokens[marks]}
        if self.token_types is None:
            return {"input_ids": tokens}
        types = marks.astype(np.int64)
        for token, kind in self.token_types.items():
            types[tokens == token] = kind
        return {"input_ids": tokens, "token_type_ids": types}

    def _padded(self, columns: dict[str, list[torch.Tensor]]) -> Batch:
        fills = {"input_ids": self.padding, "labels": IGNORED_LABEL}
        side = "left" if self.pads_left else "right"
        batch = {key: pad_sequence(parts, True, fills.get(key, 0), side) for key, parts in columns.items()}
        mask = pad_sequence([torch.ones_like(part) for part in columns["input_ids"]], True, 0, side)
        return batch if self.task == CAUSAL and mask.all() else batch | {"attention_mask": mask}

    def _packed(self, columns: dict[str, list[torch.Tensor]]) -> Batch:
        batch = {key: torch.cat(parts)[None] for key, parts in columns.items()}
        sides = {"cu_seqlens": "input_ids"} | (
            {"decoder_cu_seqlens": "labels"} if self.task == SEQ2SEQ else {}
        )
        return batch | {key: torch.tensor([0, *map(len, columns[of])]).cumsum(0) for key, of in sides.items()}


def dealt(rows: np.ndarray, rank: int, ranks: int, at_once: int | None) -> list[np.ndarray]:
    own, size = np.array_split(rows, ranks)[rank], at_once or len(rows)
    return [own[first : first + size] for first in range(0, len(own), size)]


def pack(sizes: Sequence[int], capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """The sequences in the order of their rows, and where each row starts among them.

    The longest go first, each into the row that it fills best.
    """
    row_of = np.empty(len(sizes), dtype=np.int64)
    rows_with_room: dict[int, list[int]] = {}
    rooms: list[int] = []
    count = 0
    for index in np.argsort(-np.asarray(sizes), kind="stable"):
        at = bisect.bisect_left(rooms, sizes[index])
        if at == len(rooms):
            row, room, count = count, capacity, count + 1
        else:
            row, room = rows_with_room[rooms[at]].pop(), rooms[at]
            if not rows_with_room[room]:
                del rows_with_room[room], rooms[at]
        row_of[index] = row
        if room := room - sizes[index]:
            if room not in rows_with_room:
                bisect.insort(rooms, room)
            rows_with_room.setdefault(room, []).append(row)
    return np.argsort(row_of, kind="stable"), np.concatenate([[0], np.bincount(row_of).cumsum()])
