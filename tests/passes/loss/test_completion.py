import torch
from torch.nn import functional as F

from ruda_compile.ir.step import Term
from tests.passes.support import Custom, assert_same_meaning, rows, run, step_after


def test_a_mean_becomes_a_sum_and_a_count_from_the_shape():
    model = Custom(lambda a, b, c, x, labels: a(x).square().mean())
    step = step_after("loss", model, rows())
    assert step.terms == [Term("loss", "count")]
    assert run(step, model, rows(7))[0] == (7 * 5 * 4, None)
    assert_same_meaning(step, model, rows(7))


def test_cross_entropy_counts_valid_labels_as_an_integer_without_the_parameters():
    model = Custom(lambda a, b, c, x, labels: F.cross_entropy(a(x).transpose(1, 2), labels, ignore_index=2))
    step = step_after("loss", model, rows())
    count = run(step, model, rows(7))[0][0]
    assert (count.dtype, count) == (torch.int64, (rows(7)["labels"] != 2).sum())
    assert [node.name for node in step.prepare.inputs] == ["labels"]
    assert_same_meaning(step, model, rows(7))


def test_means_with_one_count_share_a_term_and_a_plain_sum_is_left_undivided():
    model = Custom(lambda a, b, c, x, labels: a(x).mean() - 2 * b(x).mean() + c(x).sum())
    assert step_after("loss", model, rows()).terms == [Term("loss", "count"), Term("loss_2", "none")]
