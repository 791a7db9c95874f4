from functools import partial

import pytest
import torch

from tests.fusion.support import TargetInterpreter
from tests.kernels.gpu.conftest import device

__all__ = ["device"]


@pytest.fixture(params=["description", "cpu", "triton", "cuda"])
def runner(request, device):
    """Makes an interpreter for a fused function. GPU targets use the GPU, or else stand-ins on the CPU."""
    on_host = request.param in ("description", "cpu")
    return partial(TargetInterpreter, request.param, torch.device("cpu") if on_host else device)
