"""Divides `--data` into a part to learn and a part to evaluate, by content alone."""

import hashlib
import json
from array import array
from collections.abc import Iterable, Iterator

import numpy as np

from ruda_compile.cli.data.chats import answers_of
from ruda_compile.cli.data.examples import Chat, Example, Labelled, Pair, Preference, Text
from ruda_compile.cli.data.images import content_of
from ruda_compile.cli.progress import say
from ruda_compile.errors import UsageError


class HeldOut:
    """Records with one prompt or one text stay together, so that no evaluated record has been learned. Of a
    file of plain text, which has no records, the end is held out.

    `labels` says where each label first stands.
    """

    def __init__(self, share: float, examples: Iterable[Example]) -> None:
        self._share, self._sizes, keys = share, dict[str, int](), array("q")
        self.labels: dict[str, str] = {}
        for example in examples:
            if isinstance(example, Text) and example.is_file:
                self._sizes[example.place] = sum(map(len, example.pieces))
                continue
            keys.append(_key(example))
            if isinstance(example, Labelled):
                self.labels.setdefault(example.label, example.place)
        self._held = self._choose(np.asarray(keys)) if keys else set()
        if self._sizes:
            say(f"The last {share * 100:g}% of each file of plain text is held out for evaluation.")

    def part(self, examples: Iterable[Example], held: bool) -> Iterator[Example]:
        for example in examples:
            if isinstance(example, Text) and example.is_file:
                cut = round(self._sizes[example.place] * (1 - self._share))
                yield Text(example.place, _side(example.pieces, cut, held), is_file=True)
            elif (_key(example) in self._held) == held:
                yield example

    def _choose(self, keys: np.ndarray) -> set[int]:
        """Groups in the order of their hashes, but for those that would overshoot the share."""
        groups, sizes = np.unique(keys, return_counts=True)
        if len(groups) < 2:
            raise UsageError(
                f"--eval-split cannot divide the data, whose {len(keys):,} record{'s' * (len(keys) > 1)} "
                "have one prompt or text. Give more records, or give --eval-data."
            )
        wanted = room = min(max(round(self._share * len(keys)), int(sizes.min())), len(keys) - 1)
        held = set()
        for group, size in zip(groups.tolist(), sizes.tolist(), strict=True):
            if size <= room:
                held.add(group)
                room -= size
        say(f"{wanted - room:,} of {len(keys):,} records are held out for evaluation.")
        return held


def _key(example: Example) -> int:
    words = " ".join(_subject(example).casefold().split())
    return int.from_bytes(hashlib.sha256(words.encode()).digest()[:8], signed=True)


def _subject(example: Example) -> str:
    """What a record is about: its prompt, or if it has none, all of it."""
    if isinstance(example, Preference):
        return _subject(example.chosen)
    if isinstance(example, Pair):
        return example.source.strip() or example.target
    if isinstance(example, Chat):
        prompt = example.messages[: min(answers_of(example.messages), default=None)]
        images = (hashlib.sha256(content_of(image, example.place)).hexdigest() for image in example.images)
        words = json.dumps([message["content"].split() for message in prompt], ensure_ascii=False)
        return words + next(images, "")
    if isinstance(example, Labelled):
        return f"{example.text} {example.text_pair or ''}"
    return "".join(example.pieces)


def _side(pieces: Iterable[str], cut: int, after: bool) -> Iterator[str]:
    for piece in pieces:
        at = max(cut, 0)
        yield piece[at:] if after else piece[:at]
        cut -= len(piece)
