"""Times the hand-written CPU kernels against ATen, in float32 on one thread.

    python benchmarks/cpu_kernels.py [matmul experts attention head memory]

Runs are interleaved and the median of process CPU time is shown. Weights and optimizer state rotate through
a pool that is larger than the caches, as they do in a training step.
"""

import argparse
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from ruda_compile.kernels.cpu.library import CpuLibrary
from ruda_compile.kernels.library import AdamWStep
from ruda_compile.support.allocator import empty

LINEARS = [(512, 576, 576), (512, 576, 192), (512, 576, 960), (512, 576, 3072), (512, 1536, 576)]
LINEARS += [(1024, 256, 256), (1024, 512, 512), (1024, 512, 32), (128, 576, 49152)]
EXPERTS = [(256, 256), (128, 256), (512, 512), (256, 512)]
# batch, length, heads, key heads, channels
ATTENTIONS = [(1, 512, 9, 3, 64), (4, 128, 9, 3, 64), (4, 256, 8, 4, 32), (1, 1024, 4, 2, 128)]
HEADS = [(512, 576, 49152), (1024, 256, 32000), (1024, 512, 4096)]

Run = Callable[[], object]
library = CpuLibrary()
float32 = torch.float32


def random(*shape: int) -> Tensor:
    return empty(shape, float32, torch.device("cpu")).uniform_(0.01, 0.1)


@cache
def _pool() -> Tensor:
    return random(64 << 20)


def cold(*shape: int) -> Iterator[Tensor]:
    count = math.prod(shape)
    return itertools.cycle(_pool()[: len(_pool()) // count * count].view(-1, *shape))


def compare(name: str, work: float, unit: str, ours: Run, aten: Run, seconds: float = 0.25) -> None:
    samples: list[list[float]] = [[], []]
    while len(samples[0]) < 4 or sum(map(sum, samples)) < seconds:
        for run, taken in zip((ours, aten), samples, strict=True):
            start = time.process_time()
            run()
            taken.append(time.process_time() - start)
    own, peer = (statistics.median(taken[1:]) for taken in samples)
    print(
        f"{name:44} {own * 1e3:8.2f} ms {work / own / 1e9:5.0f} {unit:8}"
        f"ATen {peer * 1e3:8.2f} ms {work / peer / 1e9:5.0f} {unit:8}{peer / own:5.1f}x"
    )


def time_linear(tokens: int, inputs: int, outputs: int) -> None:
    x, dy, weights = random(tokens, inputs), random(tokens, outputs), cold(outputs, inputs)
    y, dx = random(tokens, outputs), random(tokens, inputs)
    forms: dict[str, Callable[[], tuple[Tensor, Tensor, Tensor]]] = {
        "x @ W.T": lambda: (x, next(weights).T, y),
        "dy @ W": lambda: (dy, next(weights), dx),
        "dy.T @ x": lambda: (dy.T, x, next(weights)),
    }
    for form, operands in forms.items():

        def ours(operands: Callable[[], tuple[Tensor, Tensor, Tensor]] = operands) -> None:
            left, right, out = operands()
            library.matmul(left, right, None, float32, out)

        def aten(operands: Callable[[], tuple[Tensor, Tensor, Tensor]] = operands) -> None:
            left, right, out = operands()
            torch.mm(left, right, out=out)

        compare(
            f"{form:9}{tokens} x {inputs} -> {outputs}", 2 * tokens * inputs * outputs, "GFLOP/s", ours, aten
        )


def time_experts(inputs: int, outputs: int, groups: int = 16) -> None:
    sizes = torch.randint(64, 448, (groups,))
    offsets, counts = functional.pad(sizes.cumsum(0), (1, 0)), sizes.tolist()
    x, dy, weights = random(sum(counts), inputs), random(sum(counts), outputs), cold(groups, outputs, inputs)

    def each_group(lefts: list[Tensor], rights: list[Tensor]) -> list[Tensor]:
        return [left @ right for left, right in zip(lefts, rights, strict=True)]

    xs, dys = list(x.split(counts)), list(dy.split(counts))
    forms = {
        "x @ W.T": (
            lambda: library.grouped_matmul(x, next(weights).mT, offsets),
            lambda: each_group(xs, list(next(weights).mT)),
        ),
        "dy @ W": (
            lambda: library.grouped_matmul(dy, next(weights), offsets),
            lambda: each_group(dys, list(next(weights))),
        ),
        "dy.T @ x": (
            lambda: library.grouped_outer(dy, x, offsets),
            lambda: each_group([part.T for part in dys], xs),
        ),
    }
    for form, runs in forms.items():
        compare(f"{form:9}{groups} experts, {inputs} -> {outputs}", 2 * x.numel() * outputs, "GFLOP/s", *runs)


def time_attention(batch: int, length: int, heads: int, key_heads: int, channels: int) -> None:
    parts = [torch.randn(batch, length, count, channels) for count in (heads, key_heads, key_heads)]
    args = *parts, None, None, True, channels**-0.5
    leaves = [part.transpose(1, 2).requires_grad_() for part in parts]

    def flash() -> Tensor:
        return functional.scaled_dot_product_attention(*leaves, is_causal=True, enable_gqa=True)

    name = f"B{batch} T{length} H{heads}/{key_heads} D{channels}"
    one_product = batch * heads * length * length * channels  # the causal half
    compare(f"attention {name}", 2 * one_product, "GFLOP/s", lambda: library.attention(*args), flash)
    results, flash_result, gradient = library.attention(*args), flash(), torch.randn_like(parts[0])
    compare(
        *(f"attention backward {name}", 5 * one_product, "GFLOP/s"),
        lambda: library.attention_backward(gradient, *results, *args),
        lambda: torch.autograd.grad(flash_result, leaves, gradient.transpose(1, 2), retain_graph=True),
    )


def time_head(tokens: int, width: int, vocabulary: int) -> None:
    hidden, weight = random(tokens, width), random(vocabulary, width)
    labels, scale = torch.randint(vocabulary, (tokens,)), torch.tensor(1 / tokens)
    leaves = [part.detach().requires_grad_() for part in (hidden, weight)]
    compare(
        *(
            f"linear + cross-entropy {tokens} x {width} -> {vocabulary}",
            6 * tokens * weight.numel(),
            "GFLOP/s",
        ),
        lambda: library.linear_cross_entropy(
            hidden, weight, None, labels, None, (-100,), None, scale, (True, True, False)
        ),
        lambda: functional.cross_entropy(functional.linear(*leaves), labels).backward(),
    )


def time_memory_bound(count: int = 4 << 20) -> None:
    flats, scalars = cold(count), AdamWStep(1, 1e-6, 0.9, 0.999, 1e-8, 0.01)
    leaves = [random(count) for _ in range(3)]
    for leaf in leaves:
        leaf.grad = random(count)
    optimizers = itertools.cycle([torch.optim.AdamW([leaf], fused=True) for leaf in leaves])
    compare(
        *("adamw", 28 * count, "GB/s"),
        lambda: library.adamw([[next(flats) for _ in range(4)]], scalars),
        lambda: next(optimizers).step(),
    )
    compare(
        *("sum_into, 2 parts", 12 * count, "GB/s"),
        lambda: library.sum_into(next(flats), [next(flats), next(flats)]),
        lambda: torch.add(next(flats), next(flats), out=next(flats)),
    )
    compare(
        "sum_squares",
        4 * count,
        "GB/s",
        lambda: library.sums_of_squares([next(flats)]).sum(),
        lambda: next(flats).norm(),
    )
    tokens, rows = random(1024, 512), random(4096, 512)
    source, place, _ = library.sort_pairs(torch.randint(16, (1024, 4)), 16, 4096)
    moved = 4 * (tokens.numel() + rows.numel())
    compare(
        *("permute_rows", moved, "GB/s"),
        lambda: library.permute_rows(tokens, source, place),
        lambda: tokens.index_select(0, source // 4),
    )
    compare(
        *("combine_rows", moved, "GB/s"),
        lambda: library.combine_rows(rows, source, place),
        lambda: torch.zeros_like(tokens).index_add_(0, source // 4, rows),
    )


SUITES: dict[str, tuple[Callable[..., None], list]] = {
    "matmul": (time_linear, LINEARS),
    "experts": (time_experts, EXPERTS),
    "attention": (time_attention, ATTENTIONS),
    "head": (time_head, HEADS),
    "memory": (time_memory_bound, [()]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "suites", nargs="*", metavar="suite", help=f"any of {', '.join(SUITES)} (default: all)"
    )
    chosen = parser.parse_args().suites or SUITES
    if unknown := set(chosen) - set(SUITES):
        parser.error(f"no suite is named {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)
    for name in chosen:
        torch.manual_seed(0)
        _pool.cache_clear()
        measure, shapes = SUITES[name]
        for shape in shapes:
            measure(*shape)


if __name__ == "__main__":
    main()
