"""Times the forward and backward of the mHC step against eager PyTorch and torch.compile, on one thread.

Each system runs the same stack of hyper-connections, whose branches are only a norm. Runs are interleaved,
and the median of process CPU time is shown.
"""

import argparse
import ctypes
import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from transformers import DeepseekV4Config
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4HyperConnection

import ruda_compile as rc
from ruda_compile.cli.options import whole_number
from ruda_compile.nn import HyperConnection

STREAMS, DEPTH = 4, 4
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


class ReferenceStep(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.connection, self.branch = HyperConnection(width, STREAMS), nn.RMSNorm(width)

    def forward(self, streams: Tensor) -> Tensor:
        return self.connection(streams, self.branch)


class DeepseekStep(nn.Module):
    """What transformers' decoder layer does around each of its branches."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.connection = DeepseekV4HyperConnection(DeepseekV4Config(hidden_size=width, hc_mult=STREAMS))
        self.branch = nn.RMSNorm(width)
        for parameter in self.connection.parameters():
            nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5)

    def forward(self, streams: Tensor) -> Tensor:
        post, mixing, read = self.connection(streams)
        return post.unsqueeze(-1) * self.branch(read).unsqueeze(-2) + mixing.mT @ streams


class Stack(nn.Module):
    def __init__(self, steps: Sequence[nn.Module]) -> None:
        super().__init__()
        self.steps = nn.Sequential(*steps)

    def forward(self, streams: Tensor) -> Tensor:
        return self.steps(streams).mean(-2).square().mean()


STEPS = {"reference": ReferenceStep, "deepseek-v4": DeepseekStep}


def measure(name: str, tokens: int, width: int, repeats: int, with_compile: bool = True) -> dict[str, float]:
    """Each system's seconds for one hyper-connection."""
    torch.manual_seed(0)
    model, streams = (
        Stack([STEPS[name](width) for _ in range(DEPTH)]),
        torch.randn(2, tokens // 2, STREAMS, width),
    )
    program = rc.compile(model, {"streams": streams}, target="cpu")

    def ours() -> Tensor:
        program.zero_grad()
        return program.step({"streams": streams}).global_mean()

    def peer(stack: Stack) -> Callable[[], Tensor]:
        def run() -> Tensor:
            model.zero_grad()
            loss = stack(streams)
            loss.backward()
            return loss.detach()

        return run

    systems = {"ruda": ours, "eager": peer(model)}
    if with_compile:
        systems["torch.compile"] = peer(Stack([torch.compile(step) for step in model.steps]))
    first = [run() for run in systems.values()]
    for loss in first:
        torch.testing.assert_close(loss, first[1], rtol=1e-4, atol=0)
    samples: dict[str, list[float]] = {system: [] for system in systems}
    for _ in range(repeats):
        for system, run in systems.items():
            start = time.process_time()
            run()
            samples[system].append(time.process_time() - start)
    return {system: statistics.median(taken) / DEPTH for system, taken in samples.items()}


def _keep_freed_memory() -> None:
    """Otherwise the peers would spend much of their time in page faults."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hyper_connections", description=__doc__)
    parser.add_argument("--module", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--tokens", type=whole_number(4), default=1024)
    parser.add_argument("--width", type=whole_number(1), default=512)
    parser.add_argument("--repeats", type=whole_number(1), default=7)
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    options = parser.parse_args(arguments)
    torch.set_num_threads(1)
    _keep_freed_memory()
    for name in options.module:
        seconds = measure(name, options.tokens, options.width, options.repeats, not options.no_compile)
        print(f"{name}: {options.tokens:,} tokens of {STREAMS} x {options.width}, fp32")
        for system, taken in seconds.items():
            print(f"  {system:14}{taken * 1e3:8.2f} ms {taken / seconds['ruda']:6.2f}x", flush=True)


if __name__ == "__main__":
    main()
