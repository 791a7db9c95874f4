"""Tokens and batches of preference pairs."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch

from ruda_compile.cli.data.encoders import Block, CausalEncoder, shared_length
from ruda_compile.cli.data.examples import Preference
from ruda_compile.cli.data.rows import Batch, Rows, dealt
from ruda_compile.errors import UsageError
from ruda_compile.objectives.preferences import REFERENCE_LOG_PROBS, SIDES

# The batch's key for where each pair stands among those of its step.
PLACES = "places"


class PreferenceEncoder(CausalEncoder):
    """A pair gives two sequences, the chosen and then the rejected, or none."""

    def _add_all(self, items: list[Preference], block: Block) -> None:
        for item in items:
            both = Block()
            for answer in (item.chosen, item.rejected):
                before = len(both.parts)
                super()._add_all([answer], both)
                if len(both.parts) > before + 1:
                    raise UsageError(
                        f"{item.place}: the chat template rewrites an answer once another follows, so "
                        "several answers have no single probability. Let the two differ in the last only."
                    )
            if len(both.parts) == len(SIDES):
                _mark_from_one_place(both.parts)
                block.parts += both.parts
                block.lengths += both.lengths
                block.sizes += both.sizes
            else:
                del both.findings.counts["cut"]
                both.findings.first_places.pop("cut", None)
            both.findings.counts = Counter(both.findings.counts.keys())  # once a record
            block.findings.add(both.findings)


def _mark_from_one_place(parts: list[np.ndarray]) -> None:
    """Only one answer may have merged with the prompt's last token. The other then has to pay for it too."""
    starts = [int((part & 1).argmax()) for part in parts]
    if shared_length(*((part >> 1).tolist() for part in parts)) >= min(starts):
        for part, start in zip(parts, starts, strict=True):
            part[min(starts) : start] |= 1


@dataclass
class PreferenceRows(Rows):
    """Row `i` is a pair: the sequences `2 * i` and `2 * i + 1`. `reference[i]` are their log-probabilities
    under the reference, once those are known."""

    def __post_init__(self) -> None:
        count = len(self.spans)
        self.packs = np.arange(count), np.arange(0, count + 1, len(SIDES))
        self.reference = np.zeros((len(self), len(SIDES)), np.float32)

    def window(self, rows: np.ndarray, rank: int, ranks: int, at_once: int | None = None) -> list[Batch]:
        places = dealt(np.arange(len(rows)), rank, ranks, at_once)
        return [self.batch(rows[own]) | {PLACES: torch.from_numpy(own)} for own in places]

    def longest(self, size: int) -> np.ndarray:
        """Each side is padded to its own longest, which may be in another pair."""
        lengths = np.diff(self.spans).reshape(-1, len(SIDES))
        return np.resize(lengths.argmax(0), size) if size > 1 else lengths.sum(1).argmax(keepdims=True)

    def batch(self, rows: np.ndarray) -> Batch:
        batch: Batch = {}
        for side, spans in zip(
            SIDES, self.spans.reshape(-1, len(SIDES), 2)[rows].swapaxes(0, 1), strict=True
        ):
            sequences = [self._sequence(*span) for span in spans.tolist()]
            padded = self._padded(
                {key: [torch.from_numpy(own[key]) for own in sequences] for key in sequences[0]}
            )
            batch |= {f"{side}_ids": padded["input_ids"], f"{side}_labels": padded["labels"]}
        return batch | {
            REFERENCE_LOG_PROBS: torch.from_numpy(self.reference[rows]),
            PLACES: torch.arange(len(rows)),
        }
