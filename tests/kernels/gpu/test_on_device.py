"""What only a real GPU shows: streams, threads, waiting, and offsets past 32 bits."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ruda_compile import ops
from ruda_compile.kernels.library import AdamWStep
from ruda_compile.ops.loss import LossRule
from tests.kernels.gpu.checks import assert_matches

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_kernels_follow_the_current_stream_on_any_thread(library, device):
    values, out = torch.zeros(2, 1 << 20, device=device)
    square = torch.ones(4096, 4096, device=device)
    library.sum_into(out, [values])
    torch.cuda.synchronize()

    def work():
        library.sum_into(out, [values])
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            values.add_((square @ square)[0, 0])
            library.sum_into(out, [values])

    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()
    torch.cuda.synchronize()
    assert (out == 4096).all()


def test_no_kernel_waits_for_the_device(library, device):
    def step(count):
        tokens = torch.randn(count, 64, dtype=torch.bfloat16, device=device)
        weights = torch.randn(8, 64, 64, dtype=torch.bfloat16, device=device)
        _, keys = library.topk(tokens[:, :8], 2)
        source, place, offsets = library.sort_pairs(keys, 8, 2 * count)
        rows = library.grouped_matmul(library.permute_rows(tokens, source, place), weights, offsets)
        gradient = library.grouped_outer(rows, rows, offsets)
        hidden, scale = (
            library.combine_rows(rows, source, place),
            library.sums_of_squares([gradient]).sum().float(),
        )
        library.linear_cross_entropy(
            hidden, weights[0], None, keys[:, 0], None, (-100,), None, scale, (True, True, False)
        )
        on_host = torch.arange(count, device="cpu") % 3
        library.linear_cross_entropy(hidden, weights[0], None, on_host, None, (0,), None, scale, (True,) * 3)
        library.adamw([gradient[:4].unbind()], AdamWStep(1, 0.1, 0.9, 0.99, 1e-8, 0.0))
        query = tokens[None, :, None]
        for key_mask in (None, keys[None, :, 0] > 0):
            args = query, query, query, None, key_mask, True, 1.0
            library.attention_backward(query, *library.attention(*args), *args)

    step(40)
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(57)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_offsets_pass_32_bits(library, device):
    rows, width = 131_075, 16_384
    large = torch.zeros(rows, width, dtype=torch.bfloat16, device=device)
    last, scale = torch.tensor([rows - 1], device=device), torch.tensor(2.0, device=device)
    row = large[-1:].normal_().clone()

    assert_matches(library.sums_of_squares([large]).sum(), row.double().square().sum())
    assert torch.equal(library.rescale(large, scale)[-1:], row * 2)
    assert torch.equal(library.permute_rows(large, last, last.expand(rows, 1)), row * 2)
    assert torch.equal(library.combine_rows(large, last, last[None]), row * 2)
    offsets, weights = torch.tensor([0, rows], device=device), row.expand(8, width).T[None] / 64
    assert_matches(library.grouped_matmul(large, weights, offsets)[-1:], row * 2 @ weights[0])
    labels, losses = last.new_zeros(rows), scale.new_empty(rows)
    library.cross_entropy_rows(large, labels, None, LossRule(-100), scale.repeat(rows), losses)
    assert_matches(losses[-1:], ops.cross_entropy(row * 2, labels[:1], -100, 0.0))
