"""Whether Triton's float32 matmuls round their operands to TF32, as torch's own then do."""

import os

import torch


def uses_tf32(dtype: torch.dtype = torch.float32) -> bool:
    """Each of torch's switches shows in `fp32_precision`; reading `allow_tf32` raises after some of them."""
    if dtype != torch.float32 or torch.backends.cuda.matmul.fp32_precision != "tf32":
        return False
    return os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"  # with which cuBLAS overrules torch
