"""Brings tensors into the forms that the C++ kernels read, and checks what they take on trust."""

import torch
from torch import Tensor

from ruda_compile.errors import GraphError
from ruda_compile.kernels.cpu.units import CPU
from ruda_compile.support.allocator import empty


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else empty(tensor.shape, dtype, CPU).copy_(tensor)


def with_dense_rows(tensor: Tensor) -> Tensor:
    """The same values, with neighbours in the last dimension next to each other in memory."""
    return tensor if tensor.stride(-1) == 1 else empty(tensor.shape, tensor.dtype, CPU).copy_(tensor)


def indices(tensor: Tensor) -> Tensor:
    return cast(tensor, torch.int64).contiguous()


def misfit(kernel: str, *tensors: Tensor | None) -> GraphError:
    """The error for operands with which a kernel would leave its tensors' memory."""
    described = (
        "None" if tensor is None else f"{tensor.dtype}{list(tensor.shape)} with strides {tensor.stride()}"
        for tensor in tensors
    )
    return GraphError(f"The operands of the CPU kernel {kernel} do not fit together: {'; '.join(described)}.")
