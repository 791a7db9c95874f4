from contextlib import nullcontext

import pytest
import torch

from tests.fusion.support import TargetInterpreter
from tests.gpu.cuda_emulator import emulated_cuda


@pytest.fixture(params=["description", "cpu", "triton", "cuda"])
def runner(request, monkeypatch):
    """Makes an interpreter for a fused function. GPU targets use the GPU, or else stand-ins on the CPU."""
    on_gpu = request.param in ("triton", "cuda") and torch.cuda.is_available()
    device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
    monkeypatch.setenv("TRITON_INTERPRET", "0" if on_gpu else "1")
    torch.manual_seed(0)
    with emulated_cuda() if request.param == "cuda" and not on_gpu else nullcontext():
        yield lambda function: TargetInterpreter(request.param, device, function)
