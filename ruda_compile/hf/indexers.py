"""Keeps the samples apart in transformers' sparse attention, as DeepSeek-V3.2 has it.

Its indexer adds `mask[0, 0]` to every sample's indices. That mask's first column is the same in all samples,
so each sample can read its own.
"""

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ruda_compile.support.patches import patched

_SELECTIONS = {"select_indexer_tokens", "select_compression_indices"}


@contextmanager
def indexers_sample_by_sample(models: Iterable[nn.Module]) -> Iterator[None]:
    names = {kind.__module__ for model in models for kind in type(model).__mro__}
    with ExitStack() as stack:
        for file in (sys.modules[name] for name in names if name.startswith("transformers.models.")):
            for name in _SELECTIONS & vars(file).keys():
                stack.enter_context(patched(file.__name__, **{name: partial(_select, getattr(file, name))}))
        yield


def _select(select: Any, *args: Any, **kwargs: Any) -> Any:
    with _OwnCorner():
        return select(*args, **kwargs)


class _OwnCorner(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ and args[0].dim() == 2 and repr(args[1]) == "(0, 0)":
            return args[0][:, :1, None]
        return func(*args, **(kwargs or {}))
