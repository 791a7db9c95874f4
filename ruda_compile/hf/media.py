"""Traces transformers' models of images and sound so that one graph serves any number and sizes of those.

Their Python loops over the images. What only computes positions from the images' sizes runs on the host for
each batch, attention takes all images in one call, and a split that is joined again never happens.
"""

import inspect
import math
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from ruda_compile import ops
from ruda_compile.analysis.sample_order import OF_LIBRARY
from ruda_compile.hf import models
from ruda_compile.hf.bare import is_pretrained
from ruda_compile.ir.batch import MEDIA_KEY
from ruda_compile.ir.sizes import Size, symbol
from ruda_compile.support.patches import patched, replaced
from ruda_compile.support.torch_private import FakeTensor, pytree
from ruda_compile.tracing.host_calls import Shapes, call_on_host
from ruda_compile.tracing.host_graph import on_host
from ruda_compile.tracing.pieces import lazy_pieces
from ruda_compile.tracing.source import model_line
from ruda_compile.tracing.values import ValueReader

_PLACEHOLDER = re.compile(r"(image|video|audio)(_placeholder)?_token_(id|index)")


def media_keys(model: nn.Module, batch: Mapping[str, Any]) -> frozenset[str]:
    """The entries whose rows are images or sounds, if the model puts those in the place of some tokens."""
    named = [
        key for key, own in batch.items() if isinstance(own, Tensor) and own.dim() and MEDIA_KEY.search(key)
    ]
    tokens = [own for key, own in batch.items() if key.endswith("input_ids") and isinstance(own, Tensor)]
    # Tokens that attend to their sample's images are not replaced by them.
    attends = "cross_attention_mask" in batch or "image_attention_mask" in batch
    if (
        attends
        or not named
        or not tokens
        or not any(map(_has_placeholders, filter(is_pretrained, model.modules())))
    ):
        return frozenset()
    # Such as a mask of the tokens that stand for an image.
    by_token = [
        key for key in named if re.search("mask|indices", key) and batch[key].shape[:2] == tokens[0].shape
    ]
    return frozenset(named).difference(by_token)


def rows_in_a_group(model: nn.Module, batch: Mapping[str, Any], key: str) -> int:
    """Where a row is a patch, a square of them is merged into one token."""
    parts = (getattr(own.config, "vision_config", None) for own in model.modules() if is_pretrained(own))
    sides = (
        getattr(part, name, None)
        for part in parts
        for name in ("spatial_merge_size", "merge_kernel_size", "merge_size")
    )
    side = next(filter(None, sides), 1)
    rows = math.prod(side) if isinstance(side, Sequence) else side**2
    is_patches = key.startswith("pixel_values") and any(name.endswith("grid_thw") for name in batch)
    return rows if is_patches and len(batch[key]) % rows == 0 else 1


def _has_placeholders(model: Any) -> bool:
    return hasattr(type(model), "get_placeholder_mask") or any(
        map(_PLACEHOLDER.fullmatch, vars(model.config))
    )


def with_its_media(model: nn.Module, batch: Mapping[str, Any]) -> Mapping[str, Any]:
    """Without those that have no rows, which the model's own code seldom takes."""
    empty = [key for key, own in batch.items() if isinstance(own, Tensor) and own.dim() and not len(own)]
    dropped = media_keys(model, batch).intersection(empty) if empty else ()
    return {key: own for key, own in batch.items() if key not in dropped} if dropped else batch


@contextmanager
def images_of_any_size(model: nn.Module, reader: ValueReader) -> Iterator[None]:
    if not reader.given.media:
        yield
        return
    owners: list[Any] = [module for module in model.modules() if hasattr(type(module), "get_rope_index")]
    wrappers = {own: partial(_rope_index, reader, own.get_rope_index) for own in owners}
    with ExitStack() as stack:
        for owner, wrapper in wrappers.items():
            stack.enter_context(replaced(owner, "get_rope_index", wrapper))
        for file in models.files_of(model):
            if stand_ins := _stand_ins(file, reader):
                stack.enter_context(patched(file["__name__"], **stand_ins))
        if not reader.style.constants:
            stack.enter_context(lazy_pieces(reader, models.files_of(model)))
        yield


def _stand_ins(file: Mapping[str, Any], reader: ValueReader) -> dict[str, Any]:
    found: dict[str, Any] = {
        name: partial(_from_sizes, reader, own)
        for name, own in file.items()
        if name.startswith("get_") and isinstance(own, FunctionType) and _takes_sizes(own)
    }
    if "is_flash_attention_requested" in file and "ALL_ATTENTION_FUNCTIONS" in file:
        is_flash = file["is_flash_attention_requested"]
        found["is_flash_attention_requested"] = lambda *args, **kwargs: (
            _attends_to_images(sys._getframe(1)) or is_flash(*args, **kwargs)
        )
        found["ALL_ATTENTION_FUNCTIONS"] = _Registry(file["ALL_ATTENTION_FUNCTIONS"], reader)
    return found


def _takes_sizes(function: FunctionType) -> bool:
    return next(iter(inspect.signature(function).parameters), None) in ("grid_thw", "target_sizes")


def _from_sizes(reader: ValueReader, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Each result has a row for each patch, or for each group of patches, of all images."""
    # They take from the forward's keywords what a collator has computed.
    given = kwargs.get("kwargs") or {}
    if any(isinstance(own, Tensor) and own.dim() for own in given.values()):
        return function(*args, **kwargs)
    kwargs.pop("kwargs", None)

    def shape(value: Tensor, own_size: Callable[[], Size]) -> list[Size]:
        reader.is_ragged = True
        if reader.style.constants or not value.dim():
            return list(value.shape)
        sizes = (
            size
            for name, (key, _, factor) in reader.host.symbols.items()
            if key.startswith("pixel_values") and key in reader.given.media
            for size in (factor * symbol(name), symbol(name))
        )
        known = next((size for size in sizes if reader.reading.size(size) == len(value)), None)
        return [known or own_size(), *value.shape[1:]]

    return _on_host(reader, function, args, kwargs, shape)


def _rope_index(reader: ValueReader, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Gives positions of [axes, batch, length], and an offset for each sample."""
    tokens = args[0] if args else kwargs.get("input_ids")
    if not isinstance(tokens, FakeTensor):
        return method(*args, **kwargs)
    rows, length = reader.sizes.spec(tokens).shape

    def shape(value: Tensor, _: Any) -> list[Size]:
        return [len(value), rows, length] if value.dim() == 3 else [rows, *value.shape[1:]]

    if reader.given.facts is not None and not _places_each_alone(reader, method, args, kwargs):
        reader.unsplit = f"a sample's positions depend on the samples before it, at {model_line()}"
    return _on_host(reader, method, args, kwargs, shape)


def _places_each_alone(reader: ValueReader, method: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    """Whether a second copy of the batch, put behind it, gets the same positions."""
    leaves, outline = pytree.tree_flatten((args, kwargs))
    nodes = {at: reader.local(leaf) for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
    with on_host():
        for at, node in nodes.items():
            if node is None:
                return True  # it is traced, and so analysed
            leaves[at] = torch.cat([value] * 2) if (value := reader.value(node)).dim() else value
        args, kwargs = pytree.tree_unflatten(leaves, outline)
        return torch.equal(*method(*args, **kwargs)[0].chunk(2, -2))


def _on_host(reader: ValueReader, function: Callable[..., Any], args: Any, kwargs: Any, shape: Shapes) -> Any:
    traced = any(isinstance(leaf, FakeTensor) for leaf in pytree.tree_leaves((args, kwargs)))
    found = (
        call_on_host(reader, function, args, kwargs, shape, {OF_LIBRARY: True}) if traced else NotImplemented
    )
    return function(*args, **kwargs) if found is NotImplemented else found


def _attends_to_images(frame: Any) -> bool:
    """Such a forward loops over the images, unless it can give flash attention their bounds."""
    is_attention = {"ALL_ATTENTION_FUNCTIONS", "is_flash_attention_requested", "zip"} <= {
        *frame.f_code.co_names
    }
    return is_attention and isinstance(frame.f_locals.get("cu_seqlens"), Tensor)


class _Registry(Mapping[str, Any]):
    def __init__(self, registry: Any, reader: ValueReader) -> None:
        self._registry, self._reader = registry, reader

    def get_interface(self, *args: Any, **kwargs: Any) -> Any:
        usual = self._registry.get_interface(*args, **kwargs)
        return partial(_within_images, self._reader, usual) if _attends_to_images(sys._getframe(1)) else usual

    def __getitem__(self, name: str) -> Any:
        return self._registry[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._registry)

    def __len__(self) -> int:
        return len(self._registry)


def _edges(bounds: Tensor, side: int) -> Tensor:
    """[1, patches]: where each patch's image starts, or with `side` 1 where it stops."""
    return bounds[side : len(bounds) - 1 + side].repeat_interleave(bounds.diff().long()).int()[None]


def _within_images(
    reader: ValueReader,
    usual: Any,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    **options: Any,
) -> tuple[Tensor, None]:
    bounds = reader.local(options.pop("cu_seq_lens_q"))
    if bounds is None or options.get("attention_mask") is not None or options.get("is_causal"):
        raise NotImplementedError("this attention is more than one over each image")
    reader.is_ragged = True
    shape: Sequence[Size] = [1, reader.sizes.size(query.shape[2])]
    starts, stops = (reader.feed(reader.add(_edges, (bounds, side)), shape) for side in (0, 1))
    if options.get("dropout") or options.get("softcap") or options.get("s_aux") is not None:
        places = torch.arange(query.shape[2])
        hidden = (places < starts[..., None]) | (places >= stops[..., None])
        bias = query.new_zeros(hidden.shape).masked_fill(hidden, torch.finfo(query.dtype).min)[None]
        return usual(module, query, key, value, **options | {"attention_mask": bias})[0], None
    scale = float(options.get("scaling") or query.shape[-1] ** -0.5)
    parts = [part.transpose(1, 2) for part in (query, key, value)]
    if torch.is_autocast_enabled("cpu"):
        parts = [part.to(torch.get_autocast_dtype("cpu")) for part in parts]
    return ops.attention(*parts, None, None, False, scale, starts, stops)[0], None
