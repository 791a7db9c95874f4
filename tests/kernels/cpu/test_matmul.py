"""Dense and grouped matmuls."""

import itertools

import pytest
import torch

from ruda_compile import ops
from ruda_compile.errors import GraphError
from ruda_compile.kernels.cpu.matmul import Matmuls
from tests.kernels.cpu.reference import assert_matches, exact, matrix

pytestmark = pytest.mark.usefixtures("threads")
LAYOUTS = ["rows", "columns", "scattered"]


@pytest.fixture(autouse=True)
def template_wins(monkeypatch):
    monkeypatch.setattr(Matmuls, "template_wins", lambda self, dtype: True)


@pytest.mark.parametrize(
    "shape",
    [
        *[(1, 1, 1), (7, 22, 22), (101, 700, 333), (5, 9, 2200), (203, 301, 23)],
        *[(50, 1400, 70), (49, 1301, 130), (2, 300, 100), (0, 5, 3), (4, 0, 3), (4, 5, 0)],
    ],
    ids=str,
)
def test_matmul_in_every_layout(library, dtype, shape):
    rows, depth, columns = shape
    for first, second in itertools.product(LAYOUTS, LAYOUTS):
        args = matrix(rows, depth, dtype, first), matrix(depth, columns, dtype, second), None
        assert_matches(library.matmul(*args, dtype), exact(ops.matmul, *args, torch.float64), dtype)


def test_a_deep_bf16_product_of_many_rows_is_rounded_once(library):
    args = matrix(1500, 1400, torch.bfloat16), matrix(1400, 300, torch.bfloat16), torch.randn(300)
    expected = exact(ops.matmul, *args, torch.float64)
    assert_matches(library.matmul(*args, torch.bfloat16), expected, torch.bfloat16)


def test_a_thin_product_adds_to_its_own_result(library, dtype):
    work = ops.accumulation_dtype(dtype)
    args = matrix(9, 300, dtype), matrix(300, 4, dtype, "columns"), matrix(9, 4, work).contiguous()
    expected = exact(ops.matmul, *args, torch.float64)
    assert_matches(library.matmul(*args, work, out=args[2]), expected, work)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_matmul_at_every_tile_edge_writes_only_its_result(library, dtype):
    for rows, columns in itertools.product(
        [*range(1, 8), 47, 48, 49, 50], [3, 8, 16, 31, 32, 33, 64, 96, 97]
    ):
        args = matrix(rows, 19, dtype, "columns"), matrix(19, columns, dtype), None
        padded = torch.full((rows + 2, columns), 7.0, dtype=dtype)
        library.matmul(*args, dtype, out=padded[1:-1])
        assert_matches(padded[1:-1], exact(ops.matmul, *args, torch.float64), dtype)
        assert (padded[[0, -1]] == 7).all()


@pytest.mark.parametrize("template", [True, False])
@pytest.mark.parametrize("depth", [0, 22, 700])
@pytest.mark.parametrize("kind", ["bias", "strided bias", "transposed", "out"])
def test_matmul_adds_its_addend(library, monkeypatch, dtype, template, depth, kind):
    monkeypatch.setattr(Matmuls, "template_wins", lambda self, dtype: template)
    work = ops.accumulation_dtype(dtype)
    addend = {
        "bias": matrix(1, 86, dtype)[0],
        "strided bias": matrix(1, 86, dtype, "scattered")[0],
        "transposed": matrix(53, 86, work, "columns"),
        "out": matrix(53, 86, work).contiguous(),
    }[kind]
    args = matrix(53, depth, dtype), matrix(depth, 86, dtype), addend
    expected = exact(ops.matmul, *args, torch.float64)
    assert_matches(library.matmul(*args, work, out=addend if kind == "out" else None), expected, work)


@pytest.mark.parametrize("depth", [21, 22])
def test_what_lies_beside_an_operand_is_not_multiplied(library, dtype, depth):
    """Pairs of bf16 must not take in a neighbour, even to multiply it by 0."""

    def amid_nans(rows, columns, transposed, offset):
        shape = (columns, rows) if transposed else (rows, columns)
        inner = torch.full((shape[0] + 2, 100), torch.nan, dtype=dtype)[1:-1, offset : offset + shape[1]]
        return inner.normal_().T if transposed else inner.normal_()

    for first, second, offset in itertools.product((False, True), (False, True), (1, 2)):
        args = amid_nans(51, depth, first, offset), amid_nans(depth, 70, second, offset), None
        assert_matches(library.matmul(*args, dtype), exact(ops.matmul, *args, torch.float64), dtype)


@pytest.mark.parametrize("shape", [(5, 33, 70, 41), (1, 40, 40, 40), (3, 2, 5, 7), (0, 40, 40, 40)], ids=str)
def test_bmm(library, dtype, shape):
    batches, rows, depth, columns = shape
    left, right = torch.randn(batches, rows, depth).to(dtype), torch.randn(batches, depth, columns).to(dtype)
    for args in (left, right), (left.mT.contiguous().mT, right.mT.contiguous().mT[:1].expand_as(right)):
        assert_matches(library.bmm(*args), torch.bmm(*(own.double() for own in args)), dtype)


def test_matmul_does_not_depend_on_the_threads(library):
    left, right = torch.randn(200, 900), torch.randn(900, 150)
    result = library.matmul(left, right, None, torch.float32)
    torch.set_num_threads(2)
    assert torch.equal(result, library.matmul(left, right, None, torch.float32))


def test_matmul_reads_rows_beyond_32_bit_offsets(library):
    # Untouched pages cost no memory.
    left = torch.empty(2**31 + 64).as_strided((3, 22), (2**30, 1)).normal_()
    for args in (left, torch.randn(22, 5), None), (left.T, left, None):
        expected = exact(ops.matmul, *args, torch.float64)
        assert_matches(library.matmul(*args, torch.float32), expected, torch.float32)


def test_operands_that_do_not_fit_are_refused(library):
    with pytest.raises(GraphError, match="matmul"):
        library.matmul(torch.ones(2, 3), torch.ones(4, 2), None, torch.float32)
    with pytest.raises(GraphError, match="grouped_matmul"):
        library.grouped_matmul(torch.ones(2, 3), torch.ones(4, 3, 2), torch.tensor([0, 2]))


@pytest.mark.parametrize("sizes", [[], [0, 0], [3, 0, 1, 7], [0, 301, 5, 0, 140]], ids=str)
@pytest.mark.parametrize(("depth", "columns"), [(22, 22), (130, 200), (0, 4), (4, 0)])
def test_grouped_matmuls(library, dtype, sizes, depth, columns):
    offsets = torch.tensor([0, *itertools.accumulate(sizes)])
    weights = torch.randn(len(sizes), depth, columns).to(dtype)
    for layout, view in ("rows", weights), ("columns", weights.mT.contiguous().mT):
        rows, gradient = matrix(sum(sizes), depth, dtype, layout), matrix(sum(sizes), columns, dtype, layout)
        expected = exact(ops.grouped_matmul, rows, view, offsets)
        assert_matches(library.grouped_matmul(rows, view, offsets), expected, dtype)
        expected = exact(ops.grouped_outer, rows, gradient, offsets)
        assert_matches(
            library.grouped_outer(rows, gradient, offsets), expected, ops.accumulation_dtype(dtype)
        )


def test_wrong_offsets_are_clamped_to_the_rows(library):
    rows, weights = matrix(9, 22, torch.float32), torch.randn(3, 22, 5)
    wrong, clamped = torch.tensor([-(2**62), 6, 2, 2**62]), torch.tensor([0, 6, 6, 9])
    for product, other in (library.grouped_matmul, weights), (library.grouped_outer, rows):
        assert torch.equal(product(rows, other, wrong), product(rows, other, clamped))
    partly_covered = library.grouped_matmul(rows, weights, torch.tensor([2, 3, 4, 5]))
    assert partly_covered.any(1).tolist() == [row in (2, 3, 4) for row in range(9)]
