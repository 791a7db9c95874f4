"""Compares a kernel with its operator's reference in float64."""

import torch

# As a share of the largest expected value. bfloat16 allows for one rounding of the result.
TOLERANCE = {torch.float64: 1e-13, torch.float32: 3e-6, torch.bfloat16: 2**-8, torch.float16: 2**-11}


def exact(operator, *args):
    widened = (arg.double() if torch.is_tensor(arg) and arg.is_floating_point() else arg for arg in args)
    return operator.reference(*widened)


def assert_matches(result, expected, dtype, tolerance=None):
    assert result.dtype == dtype
    assert result.is_contiguous()
    largest = expected.nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0
    allowed = (tolerance or TOLERANCE[dtype]) * largest
    torch.testing.assert_close(result.double(), expected.double(), rtol=0, atol=allowed, equal_nan=True)


def matrix(rows, columns, dtype, layout="rows"):
    """Random values amid NaNs, which spoil the result if a kernel uses anything beyond them."""
    if layout == "columns":
        return matrix(columns, rows, dtype).T
    step = 2 if layout == "scattered" else 1
    surroundings = torch.full((rows + 2, columns * step + 3), torch.nan, dtype=dtype)
    return surroundings[1:-1, 1 : 1 + columns * step : step].normal_()


def spans(length):
    """Rows of attention's `starts`: documents short and long, windows, and starts outside the keys."""
    position = torch.arange(length)
    documents = [position // size * size for size in (1, 5, 50, 140)]
    windows = [(position - size).clamp(min=0) for size in (2, 130)]
    return torch.stack([*documents, *windows, position * 2 - length // 2]).int()


def wild_starts(rows, length):
    """In no order, and as far outside the keys as int32 goes."""
    choices = torch.tensor([-(2**31), -1, 0, 7, length // 2, length, 2**31 - 1], dtype=torch.int32)
    return choices[torch.randint(len(choices), (rows, length))]
