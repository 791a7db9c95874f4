"""Keeps transformers' masks recognisable, so that attention can apply them by itself."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ruda_compile import ops
from ruda_compile.ir.batch import DOCUMENT_STARTS
from ruda_compile.support.patches import patched

# Given the numbers of rows and of positions: whether a mask is causal, and each query's first key and stop.
Spans = Callable[[int, int], tuple[bool, Tensor | None, Tensor | None]]


@contextmanager
def whole_masks(batch: Mapping[str, Any]) -> Iterator[None]:
    masking = sys.modules.get("transformers.masking_utils")
    if masking is None:
        yield
        return
    registry, documents = masking.ALL_MASK_ATTENTION_FUNCTIONS, batch.get(DOCUMENT_STARTS)
    known: dict[Any, Spans] = {masking.causal_mask_function: lambda *_: (True, documents, None)}

    def noting(make: Callable[..., Any], spans: Callable[..., Any], *settings: Any) -> Any:
        function = make(*settings)
        known[function] = partial(spans, documents, *settings)
        return function

    def mask(name: str, *args: Any, **options: Any) -> Any:
        function, key_mask = options.get("mask_function"), options.get("attention_mask")
        rows, queries, keys = (options.get(key) for key in ("batch_size", "q_length", "kv_length"))
        pads_only = function is masking.bidirectional_mask_function and key_mask is not None
        plain = (
            (pads_only or function in known)
            and all(isinstance(options.get(key, 0), int) and not options.get(key) for key in _OFFSETS)
            and (pads_only or keys == queries)
            and (key_mask is None or key_mask.shape[1] == keys)
        )
        if not plain:
            return registry[name](*args, **options)
        causal, *edges = (False, None, None) if pads_only else known[function](rows, queries)  # type: ignore[arg-type]
        dtype = torch.bool if name == "sdpa" else options.get("dtype", torch.float32)
        padding = None if key_mask is None else ops.padding_mask(key_mask)
        return ops.attention_mask([rows, 1, queries, keys], dtype, causal, key_mask, padding, *edges)

    own = type(registry)()  # an instance's entries hide those of its class
    own.update({**registry, **{name: partial(mask, name) for name in ("sdpa", "eager")}})
    makers: dict[str, Any] = {
        "sliding_window_causal_mask_function": _window,
        "sliding_window_bidirectional_mask_function": _window_both_ways,
    } | ({"chunked_causal_mask_function": _chunks} if documents is None else {})
    patches: dict[str, Any] = {
        name: partial(noting, getattr(masking, name), spans) for name, spans in makers.items()
    }
    if documents is not None or batch.get("position_ids") is None:
        # The documents are known, or the positions are the model's own, which never restart.
        patches["find_packed_sequence_indices"] = lambda _: None
    with patched(masking.__name__, ALL_MASK_ATTENTION_FUNCTIONS=own, **patches):
        yield


_OFFSETS = ("q_offset", "kv_offset")


def _window(documents: Tensor | None, width: int, rows: int, length: int) -> Any:
    if (
        documents is None and length <= width
    ):  # the plain causal kernels are faster, which repays a second plan
        return True, None, None
    return True, ops.window_edges(rows, length, 1 - width, documents), None


def _window_both_ways(_: Tensor | None, reach: int, rows: int, length: int) -> Any:
    return False, *(ops.window_edges(rows, length, offset, None) for offset in (-reach, reach + 1))


def _chunks(_: None, size: int, left_padding: Tensor, rows: int, length: int) -> Any:
    position = torch.arange(length)
    return True, (position - (position - left_padding[:, None]) % size).clamp(min=0).int(), None
