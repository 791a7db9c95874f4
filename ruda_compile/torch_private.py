"""Every private torch API that the project uses, so that a torch upgrade is checked in one place."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = ["FakeTensor", "FakeTensorMode", "OpOverload", "TorchDispatchMode", "pytree"]


@contextmanager
def real_tensors() -> Iterator[None]:
    """Leave every tracing mode for a while."""
    with _disable_current_modes():
        yield


def schema_of(op: OpOverload) -> Any:
    return op._schema


def core_decompositions() -> dict[Any, Callable[..., Any]]:
    return dict(torch._decomp.core_aten_decompositions())


def current_raw_stream(device_index: int) -> int:
    """The CUDA handle of torch's current stream, without the cost of making a `Stream`."""
    return torch._C._cuda_getCurrentRawStream(device_index)
