"""The ways in which a batch is traced, from the most general to one with its numbers of samples fixed."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ruda_compile.capture.outside import Knowledge
from ruda_compile.capture.repetition import Traced
from ruda_compile.hf.media import media_keys, rows_in_a_group
from ruda_compile.ir.batch import COUNTED, BatchForm, is_batch_symbol
from ruda_compile.ir.facts import Facts
from ruda_compile.ir.graph import map_sizes, symbols_of
from ruda_compile.ir.sizes import evaluate, substitute, symbols_in
from ruda_compile.ir.specs import TensorSpec
from ruda_compile.tracing.shapes import GENERIC_SIZE
from ruda_compile.tracing.values import Given, Style, ValueReader

# Sizes that add up over samples keep their ratios in a batch of so many copies. A loop over those is short.
_COPIES = 7


class Attempt(NamedTuple):
    form: BatchForm
    hints: dict[str, int]
    actual: dict[str, int]
    style: Style


class Attempts:
    """Which attempt is worth making depends on what the `latest` trace has read, even if it then failed."""

    def __init__(
        self, model: nn.Module, batch: Mapping[str, Any], facts: Facts | None, known: Knowledge
    ) -> None:
        media = media_keys(model, batch)
        self.form, self.sizes = BatchForm.of(
            batch, {key: rows_in_a_group(model, batch, key) for key in media}
        )
        self._actual, self._known = {name: size or 2 for name, size in self.sizes.items()}, known
        tensors = [value for value in batch.values() if isinstance(value, Tensor)]
        is_stand_in = any(own.is_meta for own in tensors) or self._actual != self.sizes
        values = self._stand_in(batch) if is_stand_in else batch
        self.given = Given(values, dict(model.named_buffers()), facts, media, is_stand_in)
        specs = [self.form.entries[key] for key in media]
        self._of_media = symbols_of(specs) - {"batch"}
        self.latest: ValueReader | None = None
        self._even, self._stays_symbolic, self._why = False, False, ""

    def __iter__(self) -> Iterator[Attempt]:
        copies = {name: size * _COPIES for name, size in self._actual.items() if is_batch_symbol(name)}
        # The true batch size might equal a width by chance, so a generic one is tried first.
        generic = {"batch": GENERIC_SIZE}
        if self._of_media:
            if not self._known.fixes_media:
                yield self._attempt(copies, Style(scale=_COPIES))
            if self._stays_symbolic:
                yield self._attempt({}, Style(scale=1))
            for hints in (generic, {}):
                yield self._attempt(hints, Style(constants=True, scale=1), self._of_media)
        else:
            yield self._attempt(generic, Style())
            if self._even:
                yield self._attempt(generic, Style(even=True))
            has_read = self.latest is not None and bool(self.latest.symbols)
            if has_read and len(copies) > 1:
                yield self._attempt(copies, Style(scale=_COPIES))
            if has_read:
                yield self._attempt(generic, Style(constants=True))
            self._even = False
            yield self._attempt({}, Style())
        yield self._attempt({}, Style(constants=True, alone=True, scale=1), {*copies, *self._of_media})

    def accepts(self, attempt: Attempt, traced: Traced) -> bool:
        """Whether the trace holds for the batch, and no later attempt could split what it cannot."""
        step, reader = traced.step, traced.session.reader
        sizes = {**step.hints, **reader.sizes.actual}
        self._why = step.join.why if step.join else self._why
        shapes = [
            zip(own.shape, attempt.form.entries[key].shape, strict=True)
            for key, own in traced.form.entries.items()
            if isinstance(own, TensorSpec)
        ]
        gaps = (evaluate(settled - given, sizes.__getitem__) for pairs in shapes for settled, given in pairs)
        shared_out = any(
            guard.relation == "=="
            and "batch" in (names := symbols_in(guard.size))
            and any(map(_is_count, names))
            for guard in step.guards
        )
        if shared_out and attempt.hints.get("batch") == GENERIC_SIZE and attempt.style == Style():
            self._even = True
            return False
        is_fixed = any(gaps)
        self._stays_symbolic |= not (is_fixed or attempt.style.constants or step.join)
        if is_fixed or not all(guard.holds(sizes) for guard in step.guards):
            return False
        if step.results is None and "batch" not in attempt.actual:
            step.run_unsplit(self._why or "the model needs its number of samples as a constant")
        elif step.join and self._of_media and not attempt.style.constants:
            return False
        self._known.fixes_media |= bool(self._of_media) and not self._stays_symbolic
        return True

    def _attempt(self, hints: Mapping[str, int], style: Style, fixed: Any = ()) -> Attempt:
        actual = {name: size for name, size in self._actual.items() if name not in fixed}
        constants = {name: self._actual[name] for name in fixed}
        entries = {
            key: map_sizes(entry, lambda size: substitute(size, constants))
            for key, entry in self.form.entries.items()
        }
        hints = {name: max(hints.get(name, size), 2) for name, size in actual.items()}
        return Attempt(replace(self.form, entries=entries), hints, actual, style)

    def _stand_in(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """For a batch that has no values. The plan that it gives still checks each real one."""

        def filled(key: str, spec: TensorSpec) -> Tensor:
            shape = [evaluate(size, self._actual.__getitem__) for size in spec.shape]
            return torch.full((), int("mask" in key), dtype=spec.dtype, device="cpu").expand(shape)

        entries = self.form.entries.items()
        return {key: filled(key, own) if isinstance(own, TensorSpec) else batch[key] for key, own in entries}


def _is_count(name: str) -> bool:
    return name.startswith(COUNTED)
