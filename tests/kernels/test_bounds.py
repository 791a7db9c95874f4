"""Kernels stay inside their tensors, whatever the indices and strides.

Every operand and result touches a page that faults, so a stray read or write ends the process.
"""

import ctypes
import math
import mmap

import pytest
import torch
from torch.nn import functional

from ruda_compile.codegen.targets import target_named
from ruda_compile.kernels.cpu.matmul import Matmuls
from ruda_compile.kernels.library import AdamWStep
from ruda_compile.ops.packed import dequantize_awq, dequantize_nf4
from tests.fusion.support import B, T, TargetInterpreter, fused, left_to_torch, spec
from tests.kernels.gpu.conftest import device

__all__ = ["device"]
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the fences are in the host's memory")

TARGETS = ["cpu", "triton", "cuda"]
WILD = torch.tensor([-(2**63), -(2**31), -1, 0, 1, 2, 4, 5, 23, 2**31, 2**32 + 1, 2**63 - 1])


class Fences:
    def __init__(self, side):
        self.side = side

    def empty(self, shape, dtype=torch.float32):
        size, page = math.prod(shape) * dtype.itemsize, mmap.PAGESIZE
        inner = -(-size // page) * page
        pages = mmap.mmap(-1, inner + 2 * page)
        whole = torch.frombuffer(pages, dtype=torch.uint8)
        for offset in 0, page + inner:
            assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(whole.data_ptr() + offset), page, 0)
        start = page if self.side == "start" else page + inner - size
        return torch.frombuffer(pages, dtype=dtype, count=math.prod(shape), offset=start).view(shape)

    def floats(self, *shape):
        return self.empty(shape).normal_()

    def indices(self, *shape):
        return self.empty(shape, torch.int64).copy_(WILD[torch.randint(len(WILD), shape)])

    def layouts(self, rows, columns):
        yield self.floats(rows, columns)
        yield self.floats(columns, rows).T
        yield self.floats(2 * rows * columns - 1)[::2].view(rows, columns)
        yield self.floats(1, columns).expand(rows, columns)
        yield self.floats(rows, 1).expand(rows, columns)


@pytest.fixture(params=["start", "end"])
def fences(request, device, monkeypatch):
    made = Fences(request.param)

    def fenced(allocate):
        def call(*args, **options):
            tensor = allocate(*args, **options)
            is_real = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.numel()
            return made.empty(tensor.shape, tensor.dtype) if is_real else tensor

        return call

    monkeypatch.setattr(torch, "empty", fenced(torch.empty))
    monkeypatch.setattr(torch.Tensor, "new_empty", fenced(torch.Tensor.new_empty))
    monkeypatch.setattr("ruda_compile.support.allocator._SMALLEST_POOLED_BYTES", math.inf)
    monkeypatch.setattr(Matmuls, "template_wins", lambda *_: True)
    return made


@pytest.mark.parametrize("target", TARGETS)
def test_kernels_that_move_rows(fences, target):
    library = target_named(target).library
    for rows in fences.layouts(5, 22):
        source, place = fences.indices(19), fences.indices(5, 3)
        assert library.permute_rows(rows, source, place).isfinite().all()
        assert library.combine_rows(rows, source, place).isfinite().all()
        table = fences.floats(4, 22)
        assert library.embedding_gradient(rows, fences.indices(5), 4, 1, table, out=table).isfinite().all()
    for pairs in 1, 7, 90:
        assert library.sort_pairs(fences.indices(11, 3), 5, pairs)[0].shape == (pairs,)


@pytest.mark.parametrize("target", TARGETS[:2])
def test_matmuls(fences, target):
    library = target_named(target).library
    for left, right in zip(fences.layouts(53, 22), fences.layouts(22, 19), strict=True):
        torch.testing.assert_close(library.matmul(left, right, None, torch.float32), left @ right)
        assert library.grouped_matmul(left, right.expand(4, 22, 19), fences.indices(5)).shape == (53, 19)
        assert library.grouped_outer(left, left, fences.indices(5)).shape == (4, 22, 22)


@pytest.mark.parametrize("target", TARGETS)
def test_the_head_and_loss(fences, target):
    library = target_named(target).library
    for hidden, weight in zip(fences.layouts(16, 7), fences.layouts(23, 7), strict=True):
        labels = fences.indices(16)
        head = hidden, weight, fences.floats(23), labels, fences.floats(23), (1, 0.1, 2.0, 5.0)
        assert torch.equal(library.linear_row_losses(*head).isnan(), (labels < 0) | (labels >= 23))
        assert library.linear_cross_entropy(*head, fences.floats(16), None, (True,) * 3)[1].shape == (16, 7)
    logits, statistics = fences.floats(16, 23), fences.floats(16, 2)
    for seeds in (None, fences.floats(16)):
        library.split_cross_entropy_rows(logits, labels, head[4], (0.9, 0.01, 2.0, 5.0), seeds, statistics)
    assert logits.isfinite().all()


@pytest.mark.parametrize("target", TARGETS[:2])
def test_attention(fences, target):
    library = target_named(target).library
    for rows in fences.layouts(37, 22):
        starts = fences.empty((1, 37), torch.int32).copy_(fences.indices(1, 37).clamp(-(2**31), 2**31 - 1))
        args = (
            *[rows[None, :, None]] * 3,
            None,
            fences.empty((1, 37), torch.bool).fill_(True),
            True,
            0.2,
            starts,
        )
        gradients = library.attention_backward(args[0], *library.attention(*args), *args)
        assert [part.shape for part in gradients] == [args[0].shape] * 3


@pytest.mark.parametrize("target", TARGETS)
def test_top_k_of_rows_with_nan_and_infinity(fences, target):
    library = target_named(target).library
    for rows in fences.layouts(5, 23):
        torch.testing.assert_close(library.topk(rows, 3)[0], rows.topk(3).values)
    for value in torch.nan, torch.inf, -torch.inf:
        positions = library.topk(fences.floats(5, 23).fill_(value), 23)[1]
        assert positions.sort().values.tolist() == [list(range(23))] * 5


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("size", [1, 37, 4099])
def test_sums_and_updates_of_shards(fences, target, size):
    library = target_named(target).library
    first, second, narrow = fences.floats(size), fences.floats(size), fences.empty((size,), torch.bfloat16)
    library.sum_into(narrow, [first, second])
    assert torch.equal(narrow, (first + second).bfloat16())
    assert float(library.sums_of_squares([first, second]).sum()) == pytest.approx(
        float(first @ first + second @ second)
    )
    assert library.rescale(narrow, fences.floats(1)[0]).isfinite().all()
    moments = fences.floats(size), fences.floats(size).abs_()
    library.adamw([(first, second, *moments)], AdamWStep(1, 0.1, 0.9, 0.99, 1e-8, 0.1))
    assert first.isfinite().all()


@pytest.mark.parametrize("target", TARGETS[:2])
def test_sinkhorn(fences, target):
    library = target_named(target).library
    for shape in (1, 1, 1), (7, 3, 5), (37, 4, 4):
        args = fences.floats(*shape), 5, -2, 0.0, True
        assert library.sinkhorn_backward(library.sinkhorn(*args), *args).isfinite().all()


@pytest.mark.parametrize("target", TARGETS[:2])
def test_attention_over_chosen_rows(fences, target):
    library, chosen = target_named(target).library, fences.indices(2, 3, 11)
    queries, table = fences.floats(2, 3, 5, 22), fences.floats(2, 5, 22)
    weights = library.chosen_dots(queries, table, chosen)
    assert library.chosen_sum(weights, table, chosen).isfinite().all()
    assert library.chosen_outer(weights, queries, chosen, 5).isfinite().all()
    filled = fences.empty((2, 5), torch.bool).fill_(True)
    for k in 2, 9:
        best = library.choose_rows(queries, fences.floats(2, 3, 5), table, filled, fences.indices(3), k)
        assert best.min() >= -1 and best.max() < 5


@pytest.mark.parametrize("target", TARGETS)
def test_unpacking_4_bit_weights(fences, device, target):
    """The NF4 matrix ends within a byte and within a block."""

    def unpack(codes, scales, words, zeros, group_scales):
        nf4 = dequantize_nf4.reference(codes, scales, (7, 9), 6, torch.float32)
        return nf4, dequantize_awq.reference(words, zeros, group_scales, torch.float32)

    def bits(dtype, *shape):
        return fences.empty(shape, dtype).random_(torch.iinfo(dtype).min, torch.iinfo(dtype).max)

    parts = [bits(torch.uint8, 2, 32), fences.floats(2, 11)]
    parts += [bits(torch.int32, 2, 12, 3), bits(torch.int32, 2, 3, 3), fences.floats(2, 3, 24)]
    function = fused(unpack, [spec(B, *part.shape[1:], dtype=part.dtype) for part in parts])
    assert not left_to_torch(function)
    results = TargetInterpreter(target, device, function).results(function, parts)
    torch.testing.assert_close(list(results), list(unpack(*parts)), rtol=0, atol=0)


@pytest.mark.parametrize("target", TARGETS)
def test_rows_that_lie_past_32_bit_offsets(device, target):
    """Only the pages that are touched take memory."""
    library = target_named(target).library
    rows = torch.empty(2**31 + 2**30 + 64).as_strided((4, 32), (2**30, 1)).normal_()
    near, place = rows.contiguous(), torch.tensor([[3], [2], [1], [0]])
    for kernel in (
        lambda rows: library.permute_rows(rows, place[:, 0], place),
        lambda rows: library.combine_rows(rows, place[:, 0], place),
        lambda rows: library.embedding_gradient(rows, place[:, 0], 4, -1, None),
        lambda rows: library.topk(rows, 2),
        lambda rows: library.grouped_matmul(rows, near.T[None], torch.tensor([0, 4])),
        lambda rows: library.grouped_outer(rows, rows, torch.tensor([0, 4])),
    ):
        torch.testing.assert_close(kernel(rows), kernel(near))


def look_up(table, ids):
    picked = table.gather(1, ids[:1, None].expand(table.shape[0], 3))
    return functional.embedding(ids, table) * 2, table[ids].sum(1), table.index_select(1, ids) + 1, picked + 1


@pytest.mark.parametrize("target", TARGETS)
def test_fused_look_ups(fences, device, target):
    function = fused(look_up, [spec(B, 22), spec(T, dtype=torch.int64)])
    assert not left_to_torch(function)
    interpreter = TargetInterpreter(target, device, function)
    for rows in 1, 5:
        results = interpreter.results(function, [fences.floats(rows, 22), fences.indices(29)])
        assert all(result.isfinite().all() for result in results)
