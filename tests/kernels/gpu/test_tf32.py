"""Triton's float32 products use TF32 exactly when torch's own do."""

import pytest
import torch

from ruda_compile.kernels.gpu.triton_attention import masked_attention
from ruda_compile.kernels.gpu.triton_library import TritonLibrary
from tests.kernels.gpu.test_machine_code import compiled, run_attention, run_grouped

# TF32 keeps 10 bits after the point. This rounds up to the next such number, and would be cut to 1.
FINE, ROUNDED = 1 + 2**-11 + 2**-12, 1 + 2**-10
MATMUL = torch.backends.cuda.matmul
SWITCHES = {
    "allow_tf32": lambda: setattr(MATMUL, "allow_tf32", True),
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "of matmul": lambda: setattr(MATMUL, "fp32_precision", "tf32"),
    "of all back ends": lambda: setattr(torch.backends, "fp32_precision", "tf32"),
}


@pytest.fixture(autouse=True)
def default_precision():
    yield
    torch.set_float32_matmul_precision("highest")
    for owner in (torch.backends, MATMUL, torch.backends.mkldnn.matmul):
        owner.fp32_precision = "none"


def grouped_matmul(value):
    rows, offsets = value.expand(1, 1), torch.tensor([0, 1], device=value.device)
    return TritonLibrary().grouped_matmul(rows, torch.ones_like(rows)[None], offsets)


def grouped_outer(value):
    rows, offsets = value.expand(1, 1), torch.tensor([0, 1], device=value.device)
    return TritonLibrary().grouped_outer(torch.ones_like(rows), rows, offsets)


def attention(value):
    zeros = value.new_zeros(1, 1, 1, 32)
    return masked_attention(zeros, zeros, zeros + value, None, True, 1.0)[0][..., 0]


def chosen_dots(value):
    chosen = value.new_zeros((1, 1, 1), dtype=torch.int64)
    return TritonLibrary().chosen_dots(value.view(1, 1, 1, 1), value.new_ones(1, 1, 1), chosen)


@pytest.mark.parametrize("times_one", [grouped_matmul, grouped_outer, attention, chosen_dots])
def test_each_product_follows_the_setting_from_call_to_call(device, times_one):
    results = []
    for precision in ("ieee", "tf32", "ieee"):
        MATMUL.fp32_precision = precision
        results.append(times_one(torch.tensor(-FINE, device=device)).item())

    assert results == [-FINE, -ROUNDED, -FINE]


@pytest.mark.parametrize("switch", SWITCHES)
def test_each_switch_counts_unless_overruled(device, switch, monkeypatch):
    value = torch.tensor(FINE, device=device)
    SWITCHES[switch]()
    assert grouped_matmul(value).item() == ROUNDED
    with monkeypatch.context() as patch:
        patch.setenv("NVIDIA_TF32_OVERRIDE", "0")
        assert grouped_matmul(value).item() == FINE
    MATMUL.fp32_precision = "ieee"
    assert grouped_matmul(value).item() == FINE


def test_rounding_keeps_nan_and_infinity(device):
    MATMUL.fp32_precision = "tf32"
    gpus_nan = torch.tensor(0x7FFFFFFF, dtype=torch.int32, device=device).view(torch.float32)

    assert grouped_matmul(gpus_nan).isnan()
    assert grouped_matmul(torch.tensor(-torch.inf, device=device)).item() == -torch.inf


@pytest.mark.slow
def test_tf32_matmuls_use_hoppers_tensor_cores():
    MATMUL.fp32_precision = "tf32"
    codes = compiled(90, run_grouped, TritonLibrary(), torch.float32, 3)[1:]
    for width in (64, 128, 256):
        codes += compiled(90, run_attention, 3, width, torch.float32, True)[1:]

    assert len(codes) == 12 and all(code.uses_tensor_cores and "TF32" in code.sass for code in codes)
