"""Tiny models of images and text, and batches for them in the forms that their processors give."""

import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.zoo.image_layouts import layouts
from benchmarks.zoo.image_settings import FIRST_CODE, IMAGE_TOKEN, START_TOKEN

Batch = dict[str, Any]
Size = tuple[int, int]
# Each sample's images, as their heights and widths in relation to each other.
EXAMPLE: list[list[Size]] = [[(1, 2)], [(2, 2), (1, 1)], [(1, 2)]]
SAMPLES: list[list[Size]] = [[(2, 1), (2, 3)], [], [(2, 2)], []]
# Rank 0 has two micro-batches, so that images meet in eager that do not on the ranks. Rank 1 has none.
SHARES = ([[0, 1], [2]], [[3]])
_MOST_TOKENS = 100
_TEXT = 9


class Batches(NamedTuple):
    example: Batch
    shares: list[Any]
    whole: Batch


def image_batches(model: nn.Module) -> Batches:
    """In the first layout that the model takes. Raises what it says to the likeliest if it takes none."""
    failures = []
    for layout in layouts(model):
        try:
            return _Maker(model, layout).batches()
        except Exception as error:
            failures.append(error)
    raise failures[0] if failures else ValueError("it takes no images")


class _Maker:
    def __init__(self, model: nn.Module, layout: Any) -> None:
        self._model, self._layout = model, layout
        self._takes = inspect.signature(model.forward).parameters
        self._tokens: dict[Size, int] = {}

    def batches(self) -> Batches:
        samples, example = ([own or [(1, 1)] for own in each] for each in (SAMPLES, EXAMPLE))
        if self._layout.is_paired:
            samples, example = ([own[:1] for own in each] for each in (samples, example))
        else:
            samples = SAMPLES
        for size in sorted({size for own in (*samples, *example) for size in own}):
            self._tokens[size] = self._count_tokens(size)
        length = _TEXT + max(sum(self._tokens[size] + 1 for size in own) for own in (*samples, *example))

        def batch(chosen: Sequence[int]) -> Batch:
            return self._batch([(at, samples[at]) for at in chosen], length)

        shares = [list(map(batch, own)) for own in SHARES]
        whole = batch(range(len(samples)))
        self._model(**whole)
        return Batches(self._batch(list(enumerate(example)), length + 2), shares, whole)

    def _count_tokens(self, size: Size) -> int:
        """The most placeholders that the model fills from one such image."""
        if not self._layout.has_placeholders:
            return 0
        failure = None
        fitting: list[int] = []
        for count in range(1, _MOST_TOKENS + 1):
            self._tokens[size] = count
            try:
                with torch.no_grad():
                    self._model(**self._batch([(0, [size])], _TEXT + count + 1))
                fitting.append(count)
            except Exception as error:
                if fitting:
                    break
                if "match" not in str(error) and "number of" not in str(error).lower():
                    raise
                failure = error
        if not fitting or fitting[-1] == _MOST_TOKENS:
            raise failure or ValueError("it takes any number of placeholders for an image")
        return fitting[-1]

    def _batch(self, samples: Sequence[tuple[int, list[Size]]], length: int) -> Batch:
        rows = [self._row(number, sizes, length) for number, sizes in samples]
        tokens = torch.stack(rows)
        visible = torch.arange(length) < length - torch.tensor([[number % 3] for number, _ in samples])
        is_image = tokens == IMAGE_TOKEN
        batch = {"input_ids": tokens, "attention_mask": visible.long()}
        batch["labels"] = tokens.masked_fill(is_image | ~visible, -100)
        for key in (
            "token_type_ids",
            "mm_token_type_ids",
            "moe_mm_token_type_ids",
            "image_embeds_position_mask",
        ):
            batch |= {key: is_image.long()} if key in self._takes else {}
        images = [
            [self._layout.image(size, _noise(number, at)) for at, size in enumerate(sizes)]
            for number, sizes in samples
        ]
        return self._layout.collated(batch, images)

    def _row(self, number: int, sizes: list[Size], length: int) -> Tensor:
        row = torch.randint(4, FIRST_CODE, (length,), generator=torch.Generator().manual_seed(number))
        starts = itertools.accumulate((self._tokens[size] + 2 for size in sizes), initial=1 + number % 2)
        for start, size in zip(starts, sizes if self._layout.has_placeholders else (), strict=False):
            row[start], row[start + 1 : start + 1 + self._tokens[size]] = START_TOKEN, IMAGE_TOKEN
        return row


def _noise(sample: int, image: int) -> Callable[..., Tensor]:
    generator = torch.Generator().manual_seed(100 * sample + image)
    return lambda *shape: torch.randn(shape, generator=generator)
