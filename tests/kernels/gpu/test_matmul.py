"""Plain and grouped matmuls, against their references."""

import pytest
import torch

from ruda_compile import ops
from ruda_compile.kernels.gpu import grouped_matmul
from ruda_compile.kernels.gpu.cuda_library import CudaLibrary
from ruda_compile.kernels.gpu.triton_library import TritonLibrary
from tests.kernels.gpu.checks import assert_matches, random


@pytest.mark.parametrize("addend_shape", [None, (24,), (5, 24)])
@pytest.mark.parametrize("depth", [0, 22, 64])
def test_matmul_in_either_precision(device, dtype, addend_shape, depth):
    left, right = (
        random(depth, 5, dtype=dtype, device=device).T,
        random(depth, 24, dtype=dtype, device=device),
    )
    for result_dtype in {dtype, torch.float32}:
        for addend_dtype in {dtype, torch.float32}:
            addend = addend_shape and random(*addend_shape, dtype=addend_dtype, device=device)
            expected = ops.matmul(left, right, addend, result_dtype)
            assert_matches(TritonLibrary().matmul(left, right, addend, result_dtype), expected)


def test_matmul_accumulates_in_place_in_float32(device, dtype):
    left, right = random(64, 40, dtype=dtype, device=device).T, random(64, 24, dtype=dtype, device=device)
    total = random(40, 24, dtype=torch.float32, device=device)
    expected = ops.matmul(left, right, total, torch.float32)

    assert TritonLibrary().matmul(left, right, total, torch.float32, out=total) is total
    assert_matches(total, expected)


def check_grouped(library, device, dtype, sizes, depth, width):
    offsets = torch.tensor([0, *sizes], device=device).cumsum(0)
    rows = random(sum(sizes), depth, dtype=dtype, device=device, aligned=False)
    gradient = random(sum(sizes), width, dtype=dtype, device=device)
    weights = random(len(sizes), depth, width, dtype=dtype, device=device)

    for left, right in [(rows, weights), (gradient, weights.transpose(1, 2))]:
        expected = ops.grouped_matmul(left.float(), right.float(), offsets).to(dtype)
        assert_matches(library.grouped_matmul(left, right, offsets), expected)
    assert_matches(library.grouped_outer(rows, gradient, offsets), ops.grouped_outer(rows, gradient, offsets))


@pytest.mark.parametrize(
    ("sizes", "depth", "width"), [([], 8, 8), ([0, 0], 8, 8), ([0, 3, 70, 0], 22, 67), ([130, 0, 1], 72, 264)]
)
def test_grouped_matmuls(device, dtype, sizes, depth, width):
    check_grouped(TritonLibrary(), device, dtype, sizes, depth, width)


def test_grouped_matmuls_without_descriptors(device, monkeypatch):
    monkeypatch.setattr(
        grouped_matmul, "hardware", lambda _: grouped_matmul.Hardware(2, has_descriptors=False)
    )
    check_grouped(TritonLibrary(), device, torch.bfloat16, [130, 0, 1], 72, 136)


def test_beside_collectives_each_tile_has_a_program_of_its_own(device, monkeypatch):
    blocks = grouped_matmul.DESCRIBED["grouped_matmul"][0]
    monkeypatch.setattr("ruda_compile.toolchain.in_flight.drains", [])
    assert grouped_matmul._grid(9000, blocks, device) == (grouped_matmul.hardware(device).multiprocessors,)
    monkeypatch.setattr("ruda_compile.toolchain.in_flight.drains", [lambda: None])
    assert grouped_matmul._grid(9000, blocks, device) == (9000,)
    check_grouped(TritonLibrary(), device, torch.bfloat16, [130, 0, 1], 72, 264)


def test_the_cuda_target_has_grouped_matmuls(device):
    check_grouped(CudaLibrary(), device, torch.float32, [2, 5], 22, 67)


def test_a_nan_stays_in_its_group(device, dtype):
    rows, offsets = torch.ones(6, 72, dtype=dtype, device=device), torch.tensor([0, 3, 6], device=device)
    rows[3:] = torch.nan
    weights = torch.ones(2, 72, 264, dtype=dtype, device=device)
    weights[1] = torch.nan

    product = TritonLibrary().grouped_matmul(rows, weights, offsets)

    assert product[:3].isfinite().all()
    assert TritonLibrary().grouped_outer(rows, product, offsets)[0].isfinite().all()


def test_wrong_offsets_read_nothing_outside(device, dtype):
    around = torch.full((9, 72), torch.nan, dtype=dtype, device=device)
    rows, offsets = around[3:6].fill_(1), torch.tensor([-2, 2**40, 1, 5], device=device)
    weights = torch.ones(3, 72, 264, dtype=dtype, device=device)

    product = TritonLibrary().grouped_matmul(rows, weights, offsets)

    assert (product == 72).all()
    assert TritonLibrary().grouped_outer(rows, product, offsets).isfinite().all()
