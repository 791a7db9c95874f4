"""The kernels of Sinkhorn's iterations and sparse attention, against their references in float64."""

from collections import namedtuple

import pytest
import torch

from ruda_compile.errors import GraphError
from ruda_compile.kernels.cpu.library import CpuLibrary
from ruda_compile.kernels.gpu.triton_library import TritonLibrary
from ruda_compile.ops import accumulation_dtype
from ruda_compile.ops.sinkhorn import sinkhorn, sinkhorn_backward
from ruda_compile.ops.sparse import choose_rows, chosen_dots, chosen_outer, chosen_sum
from tests.kernels.cpu.reference import assert_matches, exact
from tests.kernels.gpu.aot import compile_ahead, recorded_launches

Target = namedtuple("Target", "library device dtype")
LIBRARIES = {"cpu": CpuLibrary(), "triton": TritonLibrary()}


@pytest.fixture(params=["cpu-float32", "cpu-float64", "cpu-bfloat16", "triton-float32", "triton-bfloat16"])
def target(request, monkeypatch):
    name, dtype = request.param.split("-")
    on_gpu = name == "triton" and torch.cuda.is_available()
    monkeypatch.setenv("TRITON_INTERPRET", "0" if on_gpu else "1")
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    torch.manual_seed(0)
    yield Target(LIBRARIES[name], "cuda" if on_gpu else "cpu", getattr(torch, dtype))
    torch.set_num_threads(threads)


def run(target, operator, *args):
    moved = (arg.to(target.device) if torch.is_tensor(arg) else arg for arg in args)
    return getattr(target.library, operator.__name__)(*moved).cpu()


@pytest.mark.parametrize(
    ("shape", "steps", "first_dim", "eps", "spread"),
    [
        ((3, 13, 4, 4), 40, -2, 0.0, 2),
        ((37, 4, 4), 39, -2, 1e-3, None),
        ((11, 3, 5), 5, -1, 0.0, None),
        ((11, 5, 2), 6, -2, 0.0, 100),
        ((3, 1, 1), 2, -1, 0.0, 1),
        ((0, 4, 4), 2, -1, 0.0, 1),
    ],
)
def test_sinkhorn_and_its_gradient(target, shape, steps, first_dim, eps, spread):
    """`spread` is that of logarithms. At 100, their exponentials leave the range of float32."""
    dtype = accumulation_dtype(target.dtype)
    matrices = torch.rand(shape, dtype=dtype) if spread is None else spread * torch.randn(shape, dtype=dtype)
    args, gradient = (matrices, steps, first_dim, eps, spread is not None), torch.randn(shape, dtype=dtype).mT
    gradient = gradient.reshape(shape)
    tolerance = 1e-12 if dtype == torch.float64 else 2e-5
    assert_matches(run(target, sinkhorn, *args), exact(sinkhorn, *args), dtype, tolerance)
    expected = exact(sinkhorn_backward, gradient, *args)
    found = run(target, sinkhorn_backward, gradient, *args)
    torch.testing.assert_close(found.double(), expected, rtol=tolerance, atol=tolerance)


# batch, length, heads, slots, rows, width
SPARSE = [
    (2, 3, 4, 11, 9, 16),
    (1, 2, 67, 135, 40, 75),
    (2, 2, 1, 3, 0, 5),
    (2, 2, 3, 0, 4, 8),
    (0, 2, 3, 4, 5, 8),
]


@pytest.mark.parametrize("sizes", SPARSE, ids=str)
def test_matmuls_with_repeated_rows_and_rows_outside_the_table(target, sizes):
    (batch, length, heads, slots, rows, width), dtype = sizes, target.dtype
    queries = torch.randn(batch, heads, length, width).to(dtype).transpose(1, 2)
    table = torch.randn(batch, rows, width).to(dtype)
    weights = torch.randn(batch, length, heads, slots).to(dtype).to(accumulation_dtype(dtype))
    chosen = torch.randint(-2, rows + 2, (batch, length, slots))
    chosen.view(-1)[:2] = torch.tensor([2**62, -(2**62)])[: chosen.numel()]
    for operator, args, result_dtype in [
        (chosen_dots, (queries, table, chosen), weights.dtype),
        (chosen_sum, (weights, table, chosen), dtype),
        (chosen_outer, (weights, queries, chosen, rows), weights.dtype),
    ]:
        assert_matches(run(target, operator, *args), exact(operator, *args), result_dtype)


@pytest.mark.parametrize("sizes", [(2, 5, 3, 4, 41, 5), (1, 3, 67, 6, 3, 70), (1, 2, 1, 2, 0, 4)], ids=str)
def test_the_best_visible_rows_are_chosen_and_ties_go_to_the_lower(target, sizes):
    """Small whole numbers make every score exact, and many equal."""
    batch, length, heads, k, rows, width = sizes
    shapes = (batch, length, heads, width), (batch, length, heads), (batch, rows, width)
    queries, weights, table = (torch.randint(-1, 2, shape).to(target.dtype) for shape in shapes)
    filled, counts = torch.rand(batch, rows) < 0.8, torch.linspace(-1, rows + 5, length).long()
    found = run(target, choose_rows, queries, weights, table, filled, counts, k)
    assert torch.equal(found, choose_rows(queries, weights, table, filled, counts, k))
    for row, token in torch.cartesian_prod(torch.arange(batch), torch.arange(length)).tolist():
        scores = (
            weights[row, token].double() @ (queries[row, token] @ table[row].T).relu().double()
        ).tolist()
        visible = [entry for entry in range(rows) if entry < counts[token] and filled[row, entry]]
        assert (
            found[row, token].tolist() == [*sorted(visible, key=lambda entry: -scores[entry]), *[-1] * k][:k]
        )

    spoilt = run(target, choose_rows, queries * torch.nan, weights, table, filled, counts, k)
    assert spoilt.min() >= -1 and spoilt.max() < rows


def test_cpu_threads_share_one_row_of_the_batch():
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    args = torch.randn(1, 50, 8, 40), torch.randn(1, 50, 8, 64), torch.randint(30, (1, 50, 40)), 30
    found = LIBRARIES["cpu"].chosen_outer(*args)
    torch.set_num_threads(threads)
    assert_matches(found, exact(chosen_outer, *args), torch.float32)


def test_operands_that_do_not_fit_are_refused():
    with pytest.raises(GraphError, match="chosen_dots"):
        LIBRARIES["cpu"].chosen_dots(torch.ones(2, 3, 4, 8), torch.ones(1, 5, 8), torch.ones(2, 3, 6).long())


@pytest.mark.slow
def test_the_triton_kernels_compile_for_hopper_and_a_new_length_builds_nothing():
    library = LIBRARIES["triton"]

    def launch_all(length):
        queries, table = (torch.empty(1, length, *shape).bfloat16() for shape in ((64, 512), (512,)))
        chosen, matrices = torch.empty(1, length, 128 + length, dtype=torch.int64), torch.empty(length, 4, 4)
        weights = library.chosen_dots(queries, table, chosen)
        library.chosen_sum(weights, table, chosen)
        library.chosen_outer(weights, queries, chosen, length)
        library.choose_rows(queries, queries[..., 0], table, table[..., 0] > 0, chosen[0, :, 0].clone(), 512)
        for in_logs in (False, True):
            library.sinkhorn_backward(
                library.sinkhorn(matrices, 40, -2, 0, in_logs), matrices, 40, -2, 0, in_logs
            )

    with recorded_launches() as launches:
        launch_all(3)
        launch_all(16)
    codes = [compile_ahead(launch, 90) for launch in launches]
    assert len(codes) == 8 and not any(code.spill_bytes for code in codes)
    assert all(code.uses_tensor_cores for code in codes[:4])
