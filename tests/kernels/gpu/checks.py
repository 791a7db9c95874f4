"""Inputs and comparisons that the kernel tests share."""

import math

import torch

# Of the largest value. A bfloat16 result may round the other way than the reference's, by one part in 128.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.bfloat16: 2**-7}


def random(*shape, dtype, device, aligned=True):
    """Unless `aligned`, the tensor starts one element past a multiple of 16 bytes."""
    skipped = 0 if aligned else 1
    return torch.randn(math.prod(shape) + skipped, device=device).to(dtype)[skipped:].view(shape)


def assert_matches(actual, expected, tolerance=None):
    assert actual.is_contiguous()
    largest = expected.abs().max().item() if expected.numel() else 0
    allowed = largest * (TOLERANCE.get(expected.dtype, 0) if tolerance is None else tolerance)
    torch.testing.assert_close(actual, expected, rtol=0, atol=allowed)
