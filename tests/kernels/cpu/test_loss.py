"""Cross-entropy, alone and behind a linear head."""

import itertools

import pytest
import torch
from torch.nn import functional

from ruda_compile import ops
from ruda_compile.errors import GraphError
from ruda_compile.ops.loss import LossRule
from tests.kernels.cpu.reference import assert_matches, exact, matrix

pytestmark = pytest.mark.usefixtures("threads")
IGNORED = -100


def labels_for(rows, classes, ignored_share=0.25):
    return torch.randint(classes, (rows,)).masked_fill(torch.rand(rows) < ignored_share, IGNORED)


def check_rows(library, logits, labels, rule, class_weights=None):
    dtype, work = logits.dtype, ops.accumulation_dtype(logits.dtype)
    leaf, seeds = logits.detach().double().requires_grad_(), torch.randn(len(logits), dtype=work)
    scaled = leaf * rule.logit_scale
    scaled = rule.cap * torch.tanh(scaled / rule.cap) if rule.cap else scaled
    # `log_softmax` sums its gradient in one long run, which is too coarse a reference for float64.
    weighted = (scaled - scaled.logsumexp(1, keepdim=True)) * (1 if class_weights is None else class_weights)
    expected = (1 - rule.smoothing) * functional.nll_loss(weighted, labels, reduction="none")
    if rule.smoothing:
        expected = expected - rule.smoothing * weighted.mean(1) * (labels != IGNORED)
    (gradient,) = torch.autograd.grad(expected, leaf, seeds.double())
    losses, before = torch.empty(len(logits), dtype=work), logits.clone()

    library.cross_entropy_rows(logits, labels, class_weights, rule, None, losses)
    assert_matches(losses, expected.detach(), work)
    assert torch.equal(logits, before)

    logits = before.contiguous()
    library.cross_entropy_rows(logits, labels, class_weights, rule, seeds, losses.zero_())
    assert_matches(losses, expected.detach(), work)
    assert_matches(logits, gradient, dtype)


@pytest.mark.parametrize("options", [(), (0.1,), (0.0, 0.5), (0.1, 1.5, 5.0)])
@pytest.mark.parametrize(("rows", "classes"), [(0, 22), (9, 3), (9, 22), (6, 50257)])
def test_rows(library, dtype, rows, classes, options):
    for layout, weights in (
        ("rows", None),
        ("scattered", torch.rand(classes, dtype=ops.accumulation_dtype(dtype))),
    ):
        logits = matrix(rows, classes, dtype, layout).mul_(4)
        check_rows(library, logits, labels_for(rows, classes), LossRule(IGNORED, *options), weights)


def test_extreme_logits(library):
    logits = torch.randn(5, 22)
    logits[0] += 1e4
    logits[1] -= 1e4
    logits[2] *= 100
    logits[3, 5:] = -torch.inf
    for cap in 0.0, 30.0:
        check_rows(library, logits, torch.arange(5), LossRule(IGNORED, cap=cap))


@pytest.mark.parametrize("cap", [0.0, 30.0])
def test_wrong_labels_and_nan_logits_give_nan(library, cap):
    logits, losses, labels = torch.randn(5, 22), torch.empty(5), torch.tensor([-1, 22, 2**62, 0, 0])
    logits[3, 7] = torch.nan
    library.cross_entropy_rows(
        logits, labels, torch.ones(22), LossRule(IGNORED, cap=cap), torch.ones(5), losses
    )
    assert losses.isnan().tolist() == logits.isnan().all(1).tolist() == [True, True, True, True, False]


def test_too_few_class_weights_are_refused(library):
    with pytest.raises(GraphError, match="cross_entropy_rows"):
        args = torch.ones(2, 5), torch.arange(2), torch.ones(4), LossRule(IGNORED), None, torch.empty(2)
        library.cross_entropy_rows(*args)


@pytest.mark.parametrize(("rows", "ignored_share"), [(0, 0), (5, 1), (70, 0), (70, 0.5)])
def test_linear_head_in_chunks(library, monkeypatch, dtype, rows, ignored_share):
    monkeypatch.setattr(library, "logit_chunk_bytes", 1)
    hidden, weight = matrix(rows, 22, dtype), matrix(301, 22, dtype).mul_(0.2)
    labels, work = labels_for(rows, 301, ignored_share), ops.accumulation_dtype(dtype)
    # In bfloat16 the logits and their gradients are rounded before the results are.
    tolerance = 2**-6 if dtype == torch.bfloat16 else None
    for wanted in itertools.product([True, False], repeat=3):
        bias = torch.randn(301).to(dtype) if wanted[2] else None
        head = hidden, weight, bias, labels, None, (IGNORED, 0.1)
        assert_matches(library.linear_row_losses(*head), exact(ops.linear_row_losses, *head), work, tolerance)
        row_weights = torch.randn(rows, dtype=work).relu() if wanted[1] else None
        args = *head, row_weights, torch.tensor(0.25), wanted
        results = library.linear_cross_entropy(*args), exact(ops.linear_cross_entropy, *args)
        for found, expected, found_dtype in zip(*results, [work, dtype, work, work], strict=True):
            assert (found is None) == (expected is None)
            if expected is not None:
                assert_matches(found, expected, found_dtype, tolerance)


def test_ignored_rows_and_rows_of_no_weight_never_reach_the_head(library, monkeypatch):
    heights, matmul = [], library.matmul
    monkeypatch.setattr(
        library, "matmul", lambda left, *args, **out: heights.append(len(left)) or matmul(left, *args, **out)
    )
    labels, row_weights = torch.tensor([1, IGNORED, 2, 3, IGNORED]), torch.tensor([1.0, 1, 0, 2, 0])
    head = torch.randn(5, 8), torch.randn(11, 8), None, labels, None, (IGNORED,)
    library.linear_cross_entropy(*head, row_weights, None, (True, False, False))
    assert heights == [2, 2]
