"""The quick shape rules of tracing give eager's shapes, strides and dtypes, or no answer."""

import random

import pytest
import torch

from ruda_compile.ir.sizes import evaluate, product, symbol
from ruda_compile.tracing.layouts import Strided, dense, result_of

aten = torch.ops.aten
VALUES = {"batch": 5, "length": 7}
SIZES = [1, 2, 3, 4, 6, symbol("batch"), symbol("length")]


def concrete(value):
    if isinstance(value, Strided):
        return torch.ones(20_000, dtype=value.dtype).as_strided(
            concrete(value.shape), concrete(value.strides)
        )
    return list(map(concrete, value)) if isinstance(value, list | tuple) else evaluate(value, VALUES.get)


def random_layout(shape, draw):
    dtype = draw.choice([torch.float32, torch.bfloat16, torch.int64, torch.bool])
    return dense(shape, dtype, draw.sample(range(len(shape)), len(shape)))


def random_call(source, draw):
    shape, rank = list(source.shape), len(source.shape)
    dim, other = draw.randint(-rank, rank), draw.randint(-rank, rank)
    cut = draw.randint(0, rank)
    partner = random_layout([draw.choice([1, size]) for size in shape[cut:]], draw)
    return draw.choice(
        [
            (aten.view.default, [*shape[:cut], -1]),
            (aten.view.default, [product(shape[:cut]), 1, *shape[cut:]]),
            (aten.view.default, [*shape[:-1], 2, -1]),
            (aten.view.default, draw.sample(shape, rank)),
            (aten.permute.default, draw.sample(range(rank), rank)),
            (aten.transpose.int, dim, other),
            (aten.unsqueeze.default, dim),
            (aten.expand.default, [draw.choice([-1, size, 3]) for size in shape]),
            (aten.slice.Tensor, dim, draw.randint(-2, 1), draw.choice([None, 5, -1]), draw.randint(1, 2)),
            (aten.sum.dim_IntList, [dim], bool(cut % 2)),
            (aten.mul.Tensor, partner),
            (aten.div.Tensor, draw.choice([2, 2.0, symbol("length")])),
            (aten.lt.Tensor, partner),
            (aten.clone.default,),
            (aten.amax.default, [dim]),
            (aten._softmax.default, dim, False),
            (aten.new_empty.default, shape[:cut]),
            (aten.mm.default, dense([*shape[-1:], 3], source.dtype)),
        ]
    )


@pytest.mark.parametrize("seed", range(4))
def test_chains_of_operators_are_laid_out_as_in_eager(seed):
    draw, answered = random.Random(seed), 0
    for _ in range(150):
        source = random_layout(draw.choices(SIZES, k=draw.randint(1, 3)), draw)
        for _ in range(4):
            op, *args = random_call(source, draw)
            if (found := result_of(op, (source, *args), {})) is None:
                continue
            ours, eager = concrete(found), op(concrete(source), *concrete(args))
            assert (ours.shape, ours.dtype) == (eager.shape, eager.dtype), (op, source, args)
            wide = [dim for dim, size in enumerate(ours.shape) if size > 1 and ours.numel()]
            assert [ours.stride(dim) for dim in wide] == [eager.stride(dim) for dim in wide], (
                op,
                source,
                args,
            )
            source, answered = found, answered + 1
    assert answered > 300


def test_sizes_that_may_differ_are_left_to_torch():
    rows, columns = (dense([symbol(name)], torch.float32) for name in VALUES)
    assert result_of(aten.add.Tensor, (rows, columns), {}) is None
    assert result_of(aten.view.default, (rows, [2, -1]), {}) is None
    assert result_of(aten.slice.Tensor, (rows, 0, 1), {}) is None
