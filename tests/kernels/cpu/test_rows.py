"""Routing and embedding gradients."""

import pytest
import torch

from ruda_compile import ops
from tests.kernels.cpu.reference import assert_matches, exact, matrix

pytestmark = pytest.mark.usefixtures("threads")


def routed(tokens, choices=3, groups=5):
    keys = torch.randint(-1, groups + 1, (choices, tokens)).T
    keys[keys == 2] = 0
    return keys, groups, int(((keys >= 0) & (keys < groups)).sum())


@pytest.mark.parametrize(("tokens", "groups"), [(0, 5), (1, 5), (500, 5), (4, 0)])
def test_sort_pairs(library, tokens, groups):
    args = routed(tokens, groups=groups)
    torch.testing.assert_close(library.sort_pairs(*args), ops.sort_pairs(*args))


@pytest.mark.parametrize("error", [-7, 7])
def test_a_wrong_number_of_pairs_still_gives_indices_in_range(library, error):
    keys, groups, pairs = routed(50)
    source, place, offsets = library.sort_pairs(keys, groups, pairs + error)
    kept = min(pairs, pairs + error)
    assert offsets[-1] == (place >= 0).sum() == kept
    assert (offsets.diff() >= 0).all()
    assert torch.equal(place.flatten()[source[:kept]], torch.arange(kept))


@pytest.mark.parametrize("layout", ["rows", "scattered"])
@pytest.mark.parametrize(("tokens", "columns"), [(0, 22), (9, 0), (9, 1), (9, 22), (600, 130)])
def test_permute_and_combine(library, dtype, layout, tokens, columns):
    source, place, _ = ops.sort_pairs(*routed(tokens))
    args = matrix(tokens, columns, dtype, layout), source, place
    assert torch.equal(library.permute_rows(*args), ops.permute_rows(*args))
    args = matrix(len(source), columns, dtype, layout), source, place
    assert_matches(library.combine_rows(*args), exact(ops.combine_rows, *args), dtype)


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8])
def test_permute_takes_any_dtype(library, dtype):
    args = torch.randint(99, (9, 3), dtype=dtype), *ops.sort_pairs(*routed(9))[:2]
    assert torch.equal(library.permute_rows(*args), ops.permute_rows(*args))


def test_wrong_indices_give_zeros(library):
    rows, wrong = matrix(4, 22, torch.float32), torch.tensor([[-1, 8], [2**62, -(2**63)]])
    assert not library.permute_rows(rows, wrong.flatten(), wrong).any()
    assert not library.combine_rows(rows, wrong.flatten(), wrong).any()


@pytest.mark.parametrize("addend", ["none", "copied", "in place"])
@pytest.mark.parametrize(("count", "columns"), [(0, 22), (40, 22), (900, 130)])
def test_embedding_gradient(library, dtype, addend, count, columns):
    work = ops.accumulation_dtype(dtype)
    table = None if addend == "none" else torch.randn(31, columns, dtype=work)
    args = matrix(count, columns, dtype), torch.randint(-3, 35, (count, 2))[:, 0], 31, 4, table
    expected = exact(ops.embedding_gradient, *args)
    result = library.embedding_gradient(*args, out=table if addend == "in place" else None)
    assert_matches(result, expected, work)
    assert (result is table) == (addend == "in place")


def test_topk_breaks_ties_as_eager(library):
    values = torch.randint(3, (40, 22)).float()
    torch.testing.assert_close(library.topk(values, 4), tuple(values.topk(4)))
