"""The kernels that route tokens, against their references."""

import pytest
import torch

from ruda_compile import ops
from tests.kernels.gpu.checks import assert_matches, random


@pytest.mark.parametrize(("rows", "width", "k"), [(0, 8, 2), (11, 5, 5), (9, 128, 8), (2, 1100, 35)])
def test_topk_gives_ties_to_the_lower_index(library, device, dtype, rows, width, k):
    values = random(rows, width, dtype=dtype, device=device).round()  # many ties, and zeros of both signs
    values[:1, 1], values[:1, 3], values[1:2] = torch.inf, torch.nan, -torch.inf
    expected = values.cpu().sort(descending=True, stable=True)

    best, positions = library.topk(values, k)

    assert torch.equal(positions.cpu(), expected.indices[:, :k])
    torch.testing.assert_close(best.cpu(), expected.values[:, :k], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("tokens", "groups"), [(0, 4), (5, 0), (7, 4), (300, 5), (300, 1500)])
def test_sort_pairs_is_stable_and_skips_holes(library, device, tokens, groups):
    keys = torch.randint(-1, groups + 2, (3, tokens), device=device).T
    pairs = int(((keys >= 0) & (keys < groups)).sum())

    for actual, expected in zip(
        library.sort_pairs(keys, groups, pairs), ops.sort_pairs(keys, groups, pairs), strict=True
    ):
        assert_matches(actual, expected)


@pytest.mark.parametrize(
    ("tokens", "width", "aligned"),
    [(0, 22, True), (70, 1, True), (9, 22, True), (5, 1032, True), (5, 1032, False)],
)
def test_permute_and_combine(library, device, dtype, tokens, width, aligned):
    keys = torch.randint(5, (tokens, 5), device=device)
    source, place, _ = ops.sort_pairs(keys, 4, int((keys < 4).sum()))
    values = random(tokens, width, dtype=dtype, device=device, aligned=aligned)
    rows = random(len(source), width, dtype=dtype, device=device, aligned=aligned)

    assert torch.equal(library.permute_rows(values, source, place), ops.permute_rows(values, source, place))
    assert_matches(library.combine_rows(rows, source, place), ops.combine_rows(rows, source, place))


@pytest.mark.parametrize("kind", [torch.bool, torch.int64])
def test_permute_takes_any_dtype(library, device, kind):
    values = torch.randint(-(2**40), 2**40, (6, 16), device=device).relu().to(kind)
    source, place, _ = ops.sort_pairs(torch.randint(3, (6, 2), device=device), 3, 12)

    assert torch.equal(library.permute_rows(values, source, place), ops.permute_rows(values, source, place))


def test_wrong_indices_read_nothing(library, device):
    values = torch.ones(4, 22, device=device)[1:3]
    wrong = torch.tensor([[-2], [2], [2**40]], device=device)

    assert not library.permute_rows(values, wrong[:, 0], wrong).any()
    assert not library.combine_rows(values, wrong[:, 0], wrong).any()
