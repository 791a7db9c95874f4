"""Sinkhorn's iterations and sparse attention as Triton kernels, which both GPU targets use."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ruda_compile.errors import UnsupportedError
from ruda_compile.kernels.compression import COMPRESSION_METHODS, CompressionKernels
from ruda_compile.kernels.gpu.tf32 import uses_tf32
from ruda_compile.kernels.gpu.tiling import ceil_div, power_of_two
from ruda_compile.toolchain.render import render
from ruda_compile.toolchain.triton_kernel import TritonKernel

_SINKHORN_ENTRIES = 512  # of one program's block of matrices
_MOST_SINKHORN_PROGRAMS = 512  # of the backward, each with its own history
_SMALLEST_DOT, _LARGEST_BLOCK, _SLOT_BLOCK = 16, 64, 32


def compression_sources(methods: Sequence[str]) -> dict[str, str]:
    names = (name for name, own in COMPRESSION_METHODS.items() if own & set(methods))
    return {f"{name}.py": _source(name, uses_tf32()) for name in names}


class TritonCompression(CompressionKernels):
    def _sinkhorn(
        self,
        out: Tensor,
        gradient: Tensor | None,
        matrices: Tensor,
        steps: int,
        first_dim: int,
        eps: float,
        in_logs: bool,
    ) -> None:
        _refuse_double(matrices)
        side, other = out.shape[first_dim], out.shape[-3 - first_dim]
        padded = {"PADDED_SIDE": power_of_two(side), "PADDED_OTHER": power_of_two(other)}
        block = _SINKHORN_ENTRIES // (power_of_two(side) * power_of_two(other))
        sizes = {"STEPS": steps, "IN_LOGS": in_logs, "SIDE": side, "OTHER": other, "COUNT": block, **padded}
        sizes["COLUMNS_FIRST"] = first_dim == -2
        count = out.numel() // (side * other)
        programs = ceil_div(count, block)
        if gradient is None:
            return _kernel("sinkhorn", "sinkhorn").launch((programs,), out, matrices, count, eps, **sizes)
        programs = min(programs, _MOST_SINKHORN_PROGRAMS)
        args = out, gradient, matrices, out.new_empty(programs, steps, _SINKHORN_ENTRIES), count, eps
        _kernel("sinkhorn", "sinkhorn_backward").launch((programs,), *args, **sizes)

    def _chosen_dots(self, out: Tensor, queries: Tensor, table: Tensor, chosen: Tensor) -> None:
        _Tiles(queries, table, chosen).launch("chosen_dots", ("heads", "slots"), out, queries, table, chosen)

    def _chosen_sum(self, out: Tensor, weights: Tensor, table: Tensor, chosen: Tensor) -> None:
        _Tiles(weights, table, chosen).launch("chosen_sum", ("heads", "width"), out, weights, table, chosen)

    def _chosen_outer(self, out: Tensor, weights: Tensor, values: Tensor, chosen: Tensor) -> None:
        _Tiles(weights, out, chosen).launch("chosen_outer", ("slots", "width"), out, weights, values, chosen)

    def _choose_rows(
        self, out: Tensor, queries: Tensor, weights: Tensor, table: Tensor, filled: Tensor, counts: Tensor
    ) -> None:
        operands = out, queries, weights, table, filled.view(torch.uint8), counts
        _Tiles(queries, table, out).launch("choose_rows", (), *operands, KEPT=power_of_two(out.shape[2]))


class _Tiles:
    """How one call of a sparse kernel is cut into programs. Only the heads and the width select a build."""

    def __init__(self, by_head: Tensor, table: Tensor, chosen: Tensor) -> None:
        _refuse_double(table)
        (batch, length, slots), (_, rows, width), heads = chosen.shape, table.shape, by_head.shape[2]
        head_block, width_block = (
            min(max(power_of_two(size), _SMALLEST_DOT), _LARGEST_BLOCK) for size in (heads, width)
        )
        self._tokens, self._lengths = batch * length, (length, slots, rows)
        self._blocks = {
            "heads": ceil_div(heads, head_block),
            "slots": ceil_div(slots, _SLOT_BLOCK),
            "width": ceil_div(width, width_block),
        }
        self._sizes = {"HEADS": heads, "D": width, "HEAD_BLOCK": head_block, "D_BLOCK": width_block}

    def launch(self, name: str, axes: Sequence[str], *operands: Tensor, **sizes: Any) -> None:
        """One program for each token and each block along `axes`."""
        grid = self._tokens, *(self._blocks[axis] for axis in axes)
        sizes |= self._sizes
        kernel = _kernel("sparse", name, uses_tf32())
        kernel.launch(grid, *operands, *self._lengths, SLOT_BLOCK=_SLOT_BLOCK, **sizes)


def _refuse_double(tensor: Tensor) -> None:
    if tensor.dtype == torch.float64:
        raise UnsupportedError('The GPU kernels do not take float64. Convert the model, or use target="cpu".')


@cache
def _source(template: str, tf32: bool) -> str:
    return render(f"triton/{template}.py.j2", tf32=tf32)


@cache
def _kernel(template: str, name: str, tf32: bool = False) -> TritonKernel:
    return TritonKernel(_source(template, tf32), name)
