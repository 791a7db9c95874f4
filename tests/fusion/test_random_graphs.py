"""Random small graphs against eager. The seed is fixed; RUDA_FUZZ_EXAMPLES asks for more of them."""

import os

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.fusion.support import B, T, example, fused, spec

INPUTS = [spec(B, T, 16), spec(B, T, 16), spec(16), spec(T, 2, 12), spec(B, T, 1), spec(40, 3)]
UNARY = [
    torch.tanh,
    torch.sigmoid,
    torch.neg,
    torch.relu,
    lambda x: x * 0.5 + 1,
    lambda x: x.double().float(),
]
BINARY = [torch.add, torch.sub, torch.mul, torch.maximum, lambda x, y: x / (y.abs() + 1)]


def unary(x, other, n):
    return lambda x, other: UNARY[n % len(UNARY)](x)


def binary(x, other, n):
    pairs = zip(map(str, x.shape[::-1]), map(str, other.shape[::-1]), strict=False)
    if all(a == b or "1" in (a, b) for a, b in pairs):
        return BINARY[n % len(BINARY)]
    return lambda x, other: x * x.tanh()


def reduction(x, other, n):
    dims = [dim for dim in range(x.ndim) if (n // 6 + 1) >> dim & 1] or [-1]
    reduce = [torch.sum, torch.mean, torch.amax][n % 3]
    return lambda x, other: reduce(x, dims, keepdim=n % 2 == 0 or len(dims) == x.ndim)


def normalisation(x, other, n):
    dim = -1 if n % 2 else n // 2 % x.ndim
    return lambda x, other: x.softmax(dim) if n % 3 else x - x.mean(dim, keepdim=True)


def transpose(x, other, n):
    return lambda x, other: x.transpose(n % x.ndim, n // 4 % x.ndim)


def reshape(x, other, n):
    dim = n % x.ndim
    if isinstance(x.shape[dim], int) and x.shape[dim] % 2 == 0 and x.ndim < 4:
        return lambda x, other: x.unflatten(dim, (2, -1) if n & 4 else (-1, 2))
    return lambda x, other: x.flatten(max(dim - 1, 0), dim)


def part(x, other, n):
    dim = n % x.ndim
    if isinstance(x.shape[dim], int) and x.shape[dim] > 1:
        span = [slice(1, None), slice(None, None, 2), slice(x.shape[dim] // 2, None)][n // 4 % 3]
        return lambda x, other: x[(slice(None),) * dim + (span,)]
    return lambda x, other: x.flip(dim)


def join(x, other, n):
    if str(x.shape) == str(other.shape):
        return lambda x, other: torch.cat([x, other], n % x.ndim)
    return lambda x, other: torch.cat([x.flip(-1), x * 2], n % x.ndim)


def expansion(x, other, n):
    dim = n % x.ndim
    return lambda x, other: x.unsqueeze(dim).expand(*x.shape[:dim], 3, *x.shape[dim:]).flatten(dim, dim + 1)


def external(x, other, n):
    return lambda x, other: x.cumsum(n % x.ndim)


KINDS = [
    unary,
    binary,
    binary,
    binary,
    reduction,
    normalisation,
    transpose,
    reshape,
    part,
    join,
    expansion,
    external,
]
STEP = st.tuples(st.sampled_from(KINDS), st.integers(0, 8), st.integers(0, 8), st.integers(0, 47))


class Program:
    """Its first run, on symbolic shapes, decides what each step does."""

    def __init__(self, steps):
        self.steps, self.actions = steps, []

    def __call__(self, *inputs):
        pool = list(inputs)
        for number, (kind, first, second, choice) in enumerate(self.steps):
            operands = pool[-1 - first * first // 8 % len(pool)], pool[-1 - second % len(pool)]
            if number == len(self.actions):
                self.actions.append(kind(*operands, choice))
            pool.append(self.actions[number](*operands))
        return tuple(pool[: len(inputs) - 1 : -3])


@settings(
    max_examples=int(os.environ.get("RUDA_FUZZ_EXAMPLES", "12")),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(steps=st.lists(STEP, min_size=6, max_size=14), batch=st.integers(1, 3), length=st.integers(1, 9))
def test_random_graphs_match_eager(runner, steps, batch, length):
    torch.manual_seed(0)
    program = Program(steps)
    function = fused(program, INPUTS)
    inputs = [example(part, {"batch": batch, "length": length}) for part in INPUTS]
    exact = program(*(tensor.double() for tensor in inputs))
    for got, wanted in zip(runner(function).results(function, inputs), exact, strict=True):
        torch.testing.assert_close(
            got, wanted.float(), rtol=1e-4, atol=1e-4 * max(float(wanted.abs().max()), 1)
        )
