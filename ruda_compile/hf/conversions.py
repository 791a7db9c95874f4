"""Applies transformers' own rules for checkpoint names and layouts to tensors that have not been read."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ruda_compile.errors import CheckpointError
from ruda_compile.quantization.bnb import joined
from ruda_compile.storage.lazy import Lazy, concatenated, made_whole, narrowed, reshaped, stacked


def from_stored(model: Any, stored: Mapping[str, Lazy], known: Mapping[str, Any]) -> dict[str, Lazy]:
    """A checkpoint's tensors as `model` has them. `known` has its names, which settle the base prefix."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import rename_source_key

    def rename(key: str, renamings: list[Any], converters: list[Any]) -> tuple[str, str | None]:
        target, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, known)
        if target in known:
            return target, pattern
        if key in known:
            return key, None
        return rename_source_key(key, renamings, [], model.base_model_prefix, known)[0], None

    return _transformed(model, stored, get_model_conversion_mapping(model), rename)


def to_stored(model: Any, tensors: Mapping[str, Lazy]) -> dict[str, Lazy]:
    """The model's tensors as its own `save_pretrained` would write them."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import PrefixChange, rename_source_key

    rules = getattr(model, "_weight_conversions", None)
    if rules is None:
        rules = get_model_conversion_mapping(model, add_legacy=False)
        rules = [rule for rule in rules if not isinstance(rule, PrefixChange)]
    backwards = [rule.reverse_transform() for rule in reversed(rules)]
    return _transformed(model, tensors, backwards, partial(rename_source_key, reverse=True))


def _transformed(
    model: Any,
    tensors: Mapping[str, Lazy],
    rules: Sequence[Any],
    rename: Callable[..., tuple[str, str | None]],
) -> dict[str, Lazy]:
    from transformers.core_model_loading import WeightConverter, dot_natural_key

    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    results: dict[str, Lazy] = {}
    conversions: dict[str, _Conversion] = {}
    for key in sorted(tensors, key=dot_natural_key):
        target, pattern = rename(key, renamings, converters)
        if pattern is None:
            results[target] = tensors[key]
        else:
            conversion = conversions.setdefault(target, _Conversion(model, by_pattern[pattern], target, []))
            conversion.sources.append((key, pattern, tensors[key]))
    for conversion in conversions.values():
        results |= conversion.results()
    return results


@dataclass
class _Conversion:
    model: Any
    converter: Any
    target: str
    sources: list[tuple[str, str, Lazy]]

    def results(self) -> dict[str, Lazy]:
        self._check_numbering()
        with suppress(Exception):
            return {name: result.lazy for name, result in self._run(_Unread).items()}
        # Anything but joining and splitting, such as a transposition, needs the tensors whole.
        try:
            shapes = self._run(Lazy.meta)
        except Exception as error:
            raise CheckpointError(
                f"{self.target} cannot be made from {self.sources[0][0]} and its like: {error}. "
                "The weights are incomplete, or of another model."
            ) from error
        return made_whole(shapes, lambda: self._run(Lazy.full))

    def _run(self, value_of: Callable[[Lazy], Any]) -> dict[str, Any]:
        converter = copy.deepcopy(self.converter)
        for key, pattern, source in self.sources:
            converter.add_tensor(self.target, key, pattern, value_of(source))
        results = converter.convert(self.target, model=self.model, config=self.model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}

    def _check_numbering(self) -> None:
        """Experts are stacked in the order of their names, so a gap would shift the later ones."""
        numbers: dict[str, set[int]] = {}
        for key, pattern, _ in self.sources:
            parts = key.split(".")
            if "*" in pattern and (places := [at for at, part in enumerate(parts) if part.isdecimal()]):
                number, parts[places[-1]] = int(parts[places[-1]]), "*"
                numbers.setdefault(".".join(parts), set()).add(number)
        for form, found in numbers.items():
            if gaps := set(range(max(map(len, numbers.values())))) - found:
                raise CheckpointError(f"The weights lack {form.replace('*', str(min(gaps)))}.")


@dataclass
class _Unread:
    """As much of a tensor as joining and splitting needs."""

    lazy: Lazy

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.lazy.shape)

    def size(self, dim: int) -> int:
        return self.shape[dim]

    def contiguous(self) -> _Unread:
        return self

    def squeeze(self) -> _Unread:
        return _Unread(reshaped(self.lazy, [size for size in self.shape if size != 1]))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.stack, torch.cat):
            (parts,) = args
            join = stacked if function is torch.stack else concatenated
            return cls(joined(partial(join, **kwargs or {}), [part.lazy for part in parts]))
        if function is torch.chunk:
            (whole, count), dim = args, kwargs["dim"]
            size, step = whole.size(dim), -(-whole.size(dim) // count)
            return [cls(narrowed(whole.lazy, dim, at, min(step, size - at))) for at in range(0, size, step)]
        return NotImplemented
