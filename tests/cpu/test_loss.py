"""Cross-entropy, alone and behind a linear head."""

import itertools

import pytest
import torch

from ruda_compile import ops
from tests.cpu.reference import assert_matches, exact, matrix

pytestmark = pytest.mark.usefixtures("threads")
IGNORED = -100


def labels_for(rows, classes, ignored_share=0.25):
    return torch.randint(classes, (rows,)).masked_fill(torch.rand(rows) < ignored_share, IGNORED)


def check_rows(library, logits, labels, smoothing):
    dtype, work = logits.dtype, ops.work_dtype(logits.dtype)
    leaf = logits.detach().double().requires_grad_()
    expected = ops.cross_entropy(leaf, labels, IGNORED, smoothing)
    (gradient,) = torch.autograd.grad(expected.sum() * 0.25, leaf)
    losses, before = torch.empty(len(logits), dtype=work), logits.clone()

    library.cross_entropy_rows(logits, labels, None, IGNORED, smoothing, losses)
    assert_matches(losses, expected.detach(), work)
    assert torch.equal(logits, before)

    logits = before.contiguous()
    library.cross_entropy_rows(logits, labels, torch.tensor(0.25), IGNORED, smoothing, losses.zero_())
    assert_matches(losses, expected.detach(), work)
    assert_matches(logits, gradient, dtype)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize(("rows", "classes"), [(0, 22), (9, 3), (9, 22), (12, 50257)])
def test_rows(library, dtype, rows, classes, smoothing):
    for layout in "rows", "scattered":
        check_rows(
            library, matrix(rows, classes, dtype, layout).mul_(4), labels_for(rows, classes), smoothing
        )


def test_extreme_logits(library):
    logits = torch.randn(4, 22)
    logits[0] += 1e4
    logits[1] -= 1e4
    logits[2] *= 100
    logits[3, 5:] = -torch.inf
    check_rows(library, logits, torch.arange(4), 0.0)


def test_wrong_labels_and_nan_logits_give_nan(library):
    logits, losses = torch.randn(5, 22), torch.empty(5)
    logits[3, 7] = torch.nan
    library.cross_entropy_rows(
        logits, torch.tensor([-1, 22, 2**62, 0, 0]), torch.tensor(1.0), IGNORED, 0.0, losses
    )
    assert losses.isnan().tolist() == logits.isnan().all(1).tolist() == [True, True, True, True, False]


@pytest.mark.parametrize(("rows", "ignored_share"), [(0, 0), (5, 1), (70, 0), (70, 0.5)])
def test_linear_head_in_chunks(library, monkeypatch, dtype, rows, ignored_share):
    monkeypatch.setattr(library, "logit_chunk_bytes", 1)
    hidden, weight = matrix(rows, 22, dtype), matrix(301, 22, dtype).mul_(0.2)
    labels, work = labels_for(rows, 301, ignored_share), ops.work_dtype(dtype)
    # In bfloat16 the logits and their gradients are rounded before the results are.
    tolerance = 2**-6 if dtype == torch.bfloat16 else None
    for wanted in itertools.product([True, False], repeat=3):
        bias = torch.randn(301).to(dtype) if wanted[2] else None
        args = hidden, weight, bias, labels, torch.tensor(0.25), IGNORED, 0.1, wanted
        results = library.linear_cross_entropy(*args), exact(ops.linear_cross_entropy, *args)
        for found, expected, found_dtype in zip(*results, [work, dtype, work, work], strict=True):
            assert (found is None) == (expected is None)
            if expected is not None:
                assert_matches(found, expected, found_dtype, tolerance)
