from contextlib import nullcontext

import pytest
import torch

from ruda_compile.kernels.gpu.cuda_library import CudaLibrary
from ruda_compile.kernels.gpu.triton_library import TritonLibrary
from tests.kernels.gpu.cuda_emulator import emulated_cuda


@pytest.fixture
def device(monkeypatch):
    """The GPU if there is one. Otherwise the CPU, with Triton's interpreter and the CUDA emulator on."""
    real = torch.cuda.is_available()
    monkeypatch.setenv("TRITON_INTERPRET", "0" if real else "1")
    torch.manual_seed(0)
    with nullcontext() if real else emulated_cuda():
        yield torch.device("cuda", 0) if real else torch.device("cpu")


@pytest.fixture(params=[TritonLibrary, CudaLibrary], ids=["triton", "cuda"])
def library(request):
    return request.param()


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def dtype(request):
    return request.param
