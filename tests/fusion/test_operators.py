"""Each lowered operator against ATen. A test's operators share a graph, so that few kernels are built."""

import math
import operator
from functools import partial

import pytest
import torch
from torch.nn import functional

from ruda_compile import ops
from tests.fusion.support import B, T, TargetInterpreter, assert_matches, example, fused, left_to_torch, spec

SPECIAL = [
    0.0,
    1.0,
    -1.0,
    0.5,
    -0.5,
    1.5,
    2.5,
    -3.0,
    1e-6,
    -1e-6,
    0.3,
    30.0,
    -30.0,
    math.inf,
    -math.inf,
    math.nan,
]


def run(runner, code, specs, inputs):
    function = fused(code, specs)
    assert left_to_torch(function) == []
    return runner(function).results(function, inputs)


def float_functions(x, y):
    unary = "exp expm1 log log1p log2 log10 tanh sigmoid erf sin cos rsqrt sqrt reciprocal relu"
    exact = "floor ceil round trunc abs neg sign isnan isinf"
    return (
        *(getattr(torch, name)(x) for name in f"{unary} {exact}".split()),
        *(x**2, x**3, x**-1, x**0, x**1.5, 2.5**x, x**y),
        *(torch.maximum(x, y), torch.minimum(x, y), x.clamp(-1, 2), x.clamp(min=y), x.clamp(max=0.1)),
        *(x < y, x >= y, x == y, x != 0.3, torch.logical_and(x, y), torch.logical_not(x), x.bool()),
        *(torch.add(x, y, alpha=2), 1 - x, x / y, torch.where(x > 0, y, -math.inf)),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_float_functions_match_on_special_values(runner, dtype):
    x, y = torch.cartesian_prod(*[torch.tensor(SPECIAL, dtype=dtype)] * 2).T.contiguous()
    actual = run(runner, float_functions, [spec(T, dtype=dtype)] * 2, [x, y])
    tolerance = 1e-5 if dtype == torch.float32 else 1e-12
    for number, (got, wanted) in enumerate(zip(actual, float_functions(x, y), strict=True)):
        tiny = torch.finfo(dtype).tiny
        torch.testing.assert_close({number: got}, {number: wanted}, rtol=tolerance, atol=tiny, equal_nan=True)


DIVISIONS = [operator.floordiv, operator.mod, torch.fmod, partial(torch.div, rounding_mode="trunc")]


def integer_functions(x, y):
    return (
        *(x + y, x - y, x * y * y, -x, x.abs(), x**2, x.sign(), x / y, x * 0.5, x.sum(), x.amax(), x.amin()),
        *(divide(x, n) for divide in DIVISIONS for n in ((3, 4, -1, -7) if x.is_signed() else (3, 4))),
        *(x & y, x | y, x ^ y, ~x, x << 2, x >> 1, torch.maximum(x, y), x.clamp(1, 5), x < y, x == 7),
        *((x > 2) ^ (y > 2), ~(x > 2), (x > 2) + (y > 2), (x > 2).float(), (x * 0.3).to(x.dtype)),
    )


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8, torch.uint8])
def test_integer_functions_match(runner, dtype):
    numbers = torch.tensor([0, 1, 2, 7, 100, 127, -1, -3, -7, -100, 5]).to(dtype)
    x, y = torch.cartesian_prod(numbers, numbers[1:]).T.contiguous()
    actual = run(runner, integer_functions, [spec(T, dtype=dtype)] * 2, [x, y])
    assert_matches(actual, integer_functions(x, y))


@pytest.mark.parametrize("divide", DIVISIONS)
@pytest.mark.parametrize("divisor", [lambda y: y - 1, lambda y: y.shape[0] - 2], ids=["tensor", "size"])
def test_an_integer_divided_by_zero_raises_as_in_eager(divide, divisor):
    def code(x):
        return divide(x * -3, divisor(x)) + 1

    function, x = fused(code, [spec(T, dtype=torch.int64)]), torch.tensor([7, -2, 5, 3])
    interpreter = partial(TargetInterpreter, "description", torch.device("cpu"), function)
    assert_matches(interpreter().results(function, [x]), code(x))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        interpreter().results(function, [torch.tensor([7, 1])])


def reductions(x):
    over_dims = [(2,), (1,), (0,), (0, 1), (0, 2), (1, 2), (0, 1, 2)]
    return (
        *(x.sum(dims) for dims in over_dims),
        *(x.mean(1, keepdim=True), x.amax(2), x.amin(2), x.amax(1), x.amin((0, 1)), x.max()),
        *((x > 2).any(2), (x > -2).all(2), (x > 2).any(1), (x > 0).sum(0)),
    )


@pytest.mark.parametrize("poisoned", [False, True])
def test_reductions_over_any_dimensions(runner, poisoned):
    x = torch.randn(3, 13, 20)
    if poisoned:
        x[1, 5, 17], x[2, 0, 3] = math.nan, -math.inf
    assert_matches(run(runner, reductions, [spec(B, T, 20)], [x]), reductions(x))


def movement(x, keys):
    return (
        x.repeat(2, 1, 2),
        x.flip(0, 1),
        torch.slice_scatter(x, -x[:, 1::2], 1, 1, None, 2),
        x.index_select(1, keys[0]),
        x[:, keys - 3],
        x.view(-1, 2, 5)[keys % 2, :, keys],
        x.gather(1, keys),
        x.t().reshape(-1),
        torch.arange(2, 3, 0.25) + x[:1, :4],
        torch.full_like(x, x.shape[0]),
    )


def test_movement_and_indexing(runner):
    specs = [spec(T, 10), spec(T, 3, dtype=torch.int64)]
    inputs = [example(part, {"length": 7}) for part in specs]
    assert_matches(run(runner, movement, specs, inputs), movement(*inputs))


def test_padding_grows_and_crops(runner):
    def pad(x):
        return functional.pad(x, (3, -2, 1, 2), value=1.5), functional.pad(x.long(), (0, 1), value=-100)

    x = torch.randn(5, 12)
    assert_matches(run(runner, pad, [spec(5, 12)], [x]), pad(x))


def test_indices_outside_a_table_are_clamped(runner):
    table, ids = torch.randn(5, 16), torch.tensor([-(2**40), -1, 2, 5, 2**40])
    specs = [spec(B, 16), spec(T, dtype=torch.int64)]
    function = fused(lambda table, ids: functional.embedding(ids, table), specs)
    interpreter = runner(function)
    assert_matches(interpreter.results(function, [table, ids]), table[ids.clamp(0, 4)])
    assert_matches(interpreter.results(function, [table[:0], ids]), torch.zeros(5, 16))


def test_uniform_is_bit_identical(runner):
    def draw(x, seed):
        return ops.uniform(seed, x.shape).transpose(0, 1) + x.transpose(0, 1) * 0

    x, seed = torch.zeros(7, 3, 21), torch.tensor(2**61 + 123456789012345)
    (actual,) = run(runner, draw, [spec(B, T, 21), spec(dtype=torch.int64)], [x, seed])
    assert torch.equal(actual, draw(x, seed))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_arithmetic_on_short_floats_is_rounded_only_when_stored(runner, dtype):
    def chain(x, y):
        return (x * y + x) * y, x * y == (x * y).amax(-1, keepdim=True), x.sum(0).float()

    x, y = torch.randn(2, 40, 24).to(dtype)
    result, is_largest, total = run(runner, chain, [spec(T, 24, dtype=dtype)] * 2, [x, y])
    assert torch.equal(result, chain(x.float(), y.float())[0].to(dtype))
    assert torch.equal(is_largest, chain(x, y)[1])
    assert_matches([total], x.float().sum(0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_cast_to_a_short_float_rounds(runner, dtype):
    def error(x):
        return (x.to(dtype).float() - x,)

    x = torch.randn(40, 24)
    assert torch.equal(*run(runner, error, [spec(T, 24)], [x]), *error(x))


def test_buffers_need_no_alignment(runner):
    function = fused(lambda x, weight: (x * weight).softmax(-1), [spec(T, 64), spec(64)])
    interpreter = runner(function)
    space = torch.randn(1 + 6 * 64, device=interpreter.device)
    x, weight = space[1:-64].view(5, 64), space[-64:]
    assert_matches(interpreter.results(function, [x, weight]), (x * weight).softmax(-1).cpu())


@pytest.mark.parametrize("length", [2048, 2051, 4100])
def test_rows_of_symbolic_length_may_be_long(runner, length):
    def normalise(x):
        return x.log_softmax(-1), x[:, :1] * x.flip(1)

    x = torch.randn(3, length)
    assert_matches(run(runner, normalise, [spec(B, T)], [x]), normalise(x))


def test_offsets_pass_two_to_the_31(runner):
    last, width = 131073, 16384
    specs = [spec(last + 1, width, dtype=torch.uint8), spec(T, dtype=torch.int32)]
    function = fused(lambda table, ids: (table[ids, :32], table[-1, -32:] + 1), specs)
    interpreter = runner(function)
    # Only the pages that are touched take memory.
    table = torch.empty(last + 1, width, dtype=torch.uint8, device=interpreter.device)
    table[last] = 7
    gathered, sliced = interpreter.results(function, [table, torch.tensor([last], dtype=torch.int32)])
    assert (gathered == 7).all() and (sliced == 8).all()


def test_scalars_and_empty_tensors(runner):
    def code(x, scalar, nothing):
        sums = (
            nothing.sum(0),
            nothing.t().sum(1) + 1,
            nothing.sum(1),
            nothing.sum(),
            scalar.sum(),
            x[:1, :1].amax(),
        )
        return (
            *sums,
            nothing.exp().t(),
            torch.cat([nothing, x]) * scalar,
            scalar / x.shape[0],
            x[:, :1].sum(0),
        )

    inputs = [torch.randn(3, 4), torch.tensor(2.5), torch.randn(0, 4)]
    assert_matches(run(runner, code, [spec(3, 4), spec(), spec(0, 4)], inputs), code(*inputs))


def test_a_single_column_is_summed_beside_wide_ones(runner):
    def code(x):
        return x.sum(0), x.double().mean(0), x.amax(1, keepdim=True).sum(0), x[:, 1:].sum(0)

    x = torch.randn(70, 33)
    assert_matches(run(runner, code, [spec(T, 33)], [x]), code(x))
