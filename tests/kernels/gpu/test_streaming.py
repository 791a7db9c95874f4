"""The kernels of the loss and the optimizer, against their references."""

import pytest
import torch

from ruda_compile import ops
from ruda_compile.errors import GraphError
from ruda_compile.kernels.library import AdamWStep
from ruda_compile.ops.loss import LossRule
from ruda_compile.toolchain.cuda_kernel import CudaKernel
from ruda_compile.toolchain.triton_kernel import TritonKernel
from tests.kernels.gpu.checks import assert_matches, random

SIZES = [(0, True), (22, True), (9001, True), (9001, False)]


def test_adamw_follows_torch_with_each_parameters_own_count_of_steps(library, device, monkeypatch):
    monkeypatch.setattr("ruda_compile.kernels.gpu.tensor_lists._MOST_ROWS", 2)
    sizes = [*SIZES, (3, True)]
    parameters = [random(count, dtype=torch.float32, device=device, aligned=own) for count, own in sizes]
    moments = [(torch.zeros_like(own), torch.zeros_like(own)) for own in parameters]
    references = [own.clone() for own in parameters]
    optimizer = torch.optim.AdamW(references, lr=0.1, betas=(0.8, 0.95), eps=1e-3, weight_decay=0.2)
    for first in (3, 2, 0):
        for own in references[first:]:
            own.grad = torch.randn_like(own)
        optimizer.step()
        steps = torch.tensor([float(optimizer.state[own].get("step", 0)) for own in references]).to(device)
        updates = [(parameters[at], references[at].grad * 4, *moments[at]) for at in range(first, len(sizes))]
        library.adamw(updates, AdamWStep(steps, 0.1, 0.8, 0.95, 1e-3, 0.2, 0.25), first)

    for parameter, (_, square_mean), reference in zip(parameters, moments, references, strict=True):
        assert_matches(parameter, reference)
        assert_matches(square_mean, optimizer.state[reference]["exp_avg_sq"])


def test_many_tensors_take_one_launch(library, device, monkeypatch):
    grids, tensors = [], [torch.ones(count, device=device) for count in range(1, 40)]
    for kind in (CudaKernel, TritonKernel):
        monkeypatch.setattr(kind, "launch", lambda _, grid, *args, **constants: grids.append(grid))
    library.sums_of_squares(tensors)
    steps = torch.ones(39, device=device)
    library.adamw([[own] * 4 for own in tensors], AdamWStep(steps, 0.1, 0.8, 0.95, 1e-3, 0.2))
    assert grids == [(1, 39)] * 2


def test_an_update_of_tensors_that_differ_is_refused(library, device):
    tensors = [torch.ones(count, device=device) for count in (8, 8, 8, 7)]
    with pytest.raises(GraphError, match="alike"):
        library.adamw([tensors], AdamWStep(1, 0.1, 0.8, 0.95, 1e-3, 0.2))


@pytest.mark.parametrize(("count", "aligned"), SIZES)
@pytest.mark.parametrize("parts", [1, 2, 9])
def test_sum_into_adds_in_order_and_rounds_once(library, device, dtype, count, aligned, parts):
    addends = [random(count, dtype=torch.float32, device=device, aligned=aligned) for _ in range(parts)]
    expected = sum(addends).to(dtype)
    out = addends[-1] if dtype == torch.float32 else torch.full_like(expected, torch.nan)

    library.sum_into(out, addends)

    assert torch.equal(out, expected)


def test_sum_into_keeps_integers_exact(library, device):
    out = torch.tensor([2**40 + 1], device=device)
    library.sum_into(out, [out, out.clone()])
    assert out.item() == 2**41 + 2


@pytest.mark.parametrize(("count", "aligned"), SIZES)
@pytest.mark.parametrize("ratio", [1.0, 0.3])
def test_rescale(library, device, dtype, count, aligned, ratio):
    values, ratio = (
        random(count, dtype=dtype, device=device, aligned=aligned),
        torch.tensor(ratio, device=device),
    )
    expected = ops.rescale(values.float(), ratio).to(dtype)

    assert library.rescale(values, ratio) is values
    assert torch.equal(values, expected)


def test_sum_squares_does_not_overflow_float32(library, device, dtype):
    tensors = [
        random(count, dtype=dtype, device=device, aligned=aligned).mul_(1e25) for count, aligned in SIZES
    ]
    expected = torch.stack([part.double().square().sum() for part in tensors])
    assert_matches(library.sums_of_squares(tensors), expected)


@pytest.mark.parametrize(
    ("width", "aligned", "options", "weighted"),
    [
        (3, True, (), False),
        (22, False, (0.1,), False),
        (1024, True, (), False),
        (80_003, True, (0.1,), False),
        (22, False, (0.0, 0.5), True),
        (20_003, False, (0.1, 1.5, 5.0), True),
    ],
)
def test_cross_entropy_rows(library, device, dtype, width, aligned, options, weighted):
    logits, rule = (
        random(4, width, dtype=dtype, device=device, aligned=aligned).mul_(4),
        LossRule(-100, *options),
    )
    labels = torch.tensor([0, width - 1, -100, width // 2], device=device)
    class_weights = torch.rand(width, device=device) + 0.5 if weighted else None
    if not rule.smoothing:
        logits[1, : width // 2] = -torch.inf
    reference, seeds = logits.float().clone().requires_grad_(), torch.tensor([0.25, 2, 1, -1], device=device)
    expected = rule.losses(reference, labels, class_weights)
    expected.backward(seeds)

    for seed, after in [(None, logits.clone()), (seeds, reference.grad.to(dtype))]:
        losses = torch.full((4,), torch.nan, device=device)
        library.cross_entropy_rows(logits, labels, class_weights, rule, seed, losses)
        assert_matches(losses, expected.detach())
        torch.testing.assert_close(logits, after, rtol=2**-7 if dtype == torch.bfloat16 else 1e-4, atol=1e-9)


def test_a_label_outside_the_vocabulary_gives_nan_and_touches_nothing_else(library, device):
    around = torch.ones(4, 22, device=device)
    losses, labels = torch.zeros(2, device=device), torch.tensor([-3, 2**40], device=device)

    library.cross_entropy_rows(around[1:3], labels, around[0], LossRule(-100), around[0, :2], losses)

    assert losses.isnan().all() and (around[[0, 3]] == 1).all()


@pytest.mark.parametrize("rows", [0, 37])
def test_linear_cross_entropy_in_chunks(library, device, dtype, rows):
    library.logit_chunk_bytes = 1
    hidden, weight, bias = (
        random(*shape, dtype=dtype, device=device) / 4 for shape in [(rows, 22), (22, 22), (22,)]
    )
    labels_on_host = torch.arange(rows, device="cpu") % 7
    head = hidden, weight, bias, labels_on_host, None, (5,)
    args = *head, torch.arange(rows, device=device) % 9 / 8, torch.tensor(0.1, device=device), (True,) * 3

    found = library.linear_row_losses(*head), *library.linear_cross_entropy(*args)
    for actual, expected in zip(
        found, (ops.linear_row_losses(*head), *ops.linear_cross_entropy(*args)), strict=True
    ):
        assert_matches(actual, expected, 2**-7 if dtype == torch.bfloat16 else None)


@pytest.mark.parametrize("width", [22, 1032])
def test_embedding_gradient_skips_wrong_ids(library, device, dtype, width):
    ids = torch.tensor([3, 0, 3, 2, -1, 5, 2**40, 4, 3], device=device)
    gradient = random(width, len(ids), dtype=dtype, device=device).T
    addend = random(5, width, dtype=torch.float32, device=device)
    expected = ops.embedding_gradient(gradient, ids, 5, 2, addend)

    assert_matches(library.embedding_gradient(gradient, ids, 5, 2, None), expected - addend)
    assert_matches(library.embedding_gradient(gradient, ids, 5, 2, addend), expected)
    assert library.embedding_gradient(gradient, ids, 5, 2, addend, out=addend) is addend
    assert_matches(addend, expected)
