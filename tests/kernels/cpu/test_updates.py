"""Sums of flat tensors, and AdamW."""

import itertools

import pytest
import torch

from ruda_compile.errors import GraphError
from ruda_compile.kernels.library import AdamWStep
from ruda_compile.ops import accumulation_dtype
from tests.kernels.cpu.reference import assert_matches

pytestmark = pytest.mark.usefixtures("threads")
COUNTS = [0, 22, 100_003]
FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("count", COUNTS)
def test_sum_into_adds_in_order_and_rounds_once(library, count):
    for out_dtype, part_dtype in itertools.product(FLOATS, FLOATS):
        padded = torch.randn(count + 2).to(out_dtype)
        out, ends = padded[1:-1], padded[[0, -1]]
        parts = [torch.randn(count).to(part_dtype), out, torch.randn(count).to(part_dtype)]
        work = accumulation_dtype(torch.promote_types(out_dtype, part_dtype))
        expected = sum(part.to(work) for part in parts)
        library.sum_into(out, parts)
        assert torch.equal(out, (expected if out_dtype == work else expected.float()).to(out_dtype))
        assert torch.equal(padded[[0, -1]], ends)


def test_sum_into_refuses_parts_of_another_size(library):
    with pytest.raises(GraphError, match="sum_into"):
        library.sum_into(torch.ones(4), [torch.ones(3)])


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("ratio", [1.0, 0.375])
def test_rescale(library, dtype, count, ratio):
    values = torch.randn(count).to(dtype)
    expected = values.double() * ratio
    assert library.rescale(values, torch.tensor(ratio)) is values
    assert_matches(values, expected, dtype)


def test_sum_squares_is_formed_in_float64(library, dtype):
    tensors = [torch.randn(count).to(dtype) * 1e25 for count in COUNTS] + [torch.randn(7, 3) * 1e25]
    expected = sum(tensor.double().square().sum() for tensor in tensors)
    assert_matches(library.sums_of_squares(tensors).sum(), expected, torch.float64)
    tensors[2][-1] = torch.nan
    assert library.sums_of_squares(tensors).sum().isnan()


@pytest.mark.parametrize("count", COUNTS)
def test_adamw_follows_torch(library, dtype, count):
    parameter, mean, square_mean = torch.randn(count).to(dtype), *torch.zeros(2, count, dtype=dtype)
    reference = parameter.to(torch.float64, copy=True)
    optimizer = torch.optim.AdamW([reference], lr=0.1, betas=(0.8, 0.95), eps=1e-3, weight_decay=0.2)
    for step in range(1, 5):
        gradient = torch.randn(count).to(dtype)
        reference.grad = gradient.double() / step
        optimizer.step()
        library.adamw(
            [(parameter, gradient, mean, square_mean)], AdamWStep(step, 0.1, 0.8, 0.95, 1e-3, 0.2, 1 / step)
        )
        state = optimizer.state[reference]
        pairs = (parameter, reference), (mean, state["exp_avg"]), (square_mean, state["exp_avg_sq"])
        for found, expected in pairs:
            assert_matches(found, expected, dtype)
            expected.copy_(found)
