"""Keeps transformers' causal masks recognisable, so that attention can apply them by itself."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ruda_compile import ops
from ruda_compile.ir.batch import DOCUMENT_STARTS
from ruda_compile.support.patches import patched


@contextmanager
def whole_causal_masks(batch: Mapping[str, Any]) -> Iterator[None]:
    masking = sys.modules.get("transformers.masking_utils")
    if masking is None:
        yield
        return
    registry, starts = masking.ALL_MASK_ATTENTION_FUNCTIONS, batch.get(DOCUMENT_STARTS)
    dense_mask, make_windowed = registry["sdpa"], masking.sliding_window_causal_mask_function
    windows: dict[Any, int | None] = {masking.causal_mask_function: None}

    def windowed(window: int) -> Any:
        function = make_windowed(window)
        windows[function] = window
        return function

    def mask(*args: Any, **options: Any) -> Any:
        key_mask, length = options.get("attention_mask"), options.get("q_length")
        plain = (
            options.get("mask_function") in windows
            and all(isinstance(options.get(key, 0), int) and not options.get(key) for key in _OFFSETS)
            and options["kv_length"] == length
            and (key_mask is None or key_mask.shape[1] == length)
        )
        if not plain:
            return dense_mask(*args, **options)
        rows, window = options["batch_size"], windows[options["mask_function"]]
        first = starts if window is None else ops.window_starts(rows, length, window, starts)
        padding = None if key_mask is None else ops.padding_mask(key_mask)
        return ops.causal_mask(rows, length, key_mask, padding, first)

    own = type(registry)()  # an instance's entries hide those of its class
    own.update({**registry, "sdpa": mask})
    patches = {"ALL_MASK_ATTENTION_FUNCTIONS": own, "sliding_window_causal_mask_function": windowed}
    if starts is not None or batch.get("position_ids") is None:
        # The documents are known, or the positions are the model's own, which never restart.
        patches["find_packed_sequence_indices"] = lambda _: None
    with patched(masking.__name__, **patches):
        yield


_OFFSETS = ("q_offset", "kv_offset")
