"""Grouped matmuls on tensor cores. The host never reads the groups' offsets."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ruda_compile.errors import UnsupportedError
from ruda_compile.kernels.gpu.tf32 import uses_tf32
from ruda_compile.kernels.gpu.tiling import ceil_div
from ruda_compile.toolchain.in_flight import runs_collectives
from ruda_compile.toolchain.render import render
from ruda_compile.toolchain.triton_kernel import TritonKernel, require_triton
from ruda_compile.toolchain.tuning import Tuner


@dataclass(frozen=True)
class Blocks:
    """A program sums [m, n] tiles in steps of k."""

    m: int
    n: int
    k: int
    warps: int
    stages: int
    pieces: int = 1  # that a tile is stored in
    flatten: bool = False  # load the next tile while this one is stored
    resident: int = 0  # programs for each multiprocessor, which loop over the tiles; 0 gives each its own

    @property
    def constants(self) -> dict[str, int]:
        sizes = {"BLOCK_M": self.m, "BLOCK_N": self.n, "BLOCK_K": self.k}
        return {**sizes, "num_warps": self.warps, "num_stages": self.stages}


@dataclass(frozen=True)
class Hardware:
    multiprocessors: int
    has_descriptors: bool  # Hopper's tensor memory accelerator, and the shared memory that goes with it


# With descriptors, the default first.
DESCRIBED = {
    "grouped_matmul": [
        Blocks(128, 256, 64, warps=8, stages=4, pieces=2, flatten=True, resident=1),
        Blocks(128, 256, 64, warps=8, stages=3, flatten=True, resident=1),
        Blocks(128, 128, 64, warps=4, stages=3, pieces=2, flatten=True, resident=2),
    ],
    "grouped_outer": [
        Blocks(128, 256, 64, warps=8, stages=3, pieces=2, flatten=True, resident=1),
        Blocks(128, 256, 32, warps=8, stages=4, flatten=True, resident=1),
        Blocks(128, 128, 64, warps=4, stages=3, pieces=4),
    ],
}
# With plain pointers, by element size. They fit in the shared memory of every GPU from Ampere on.
PLAIN = {
    2: [Blocks(128, 128, 32, warps=8, stages=4), Blocks(128, 128, 64, warps=8, stages=3)],
    4: [Blocks(64, 64, 16, warps=4, stages=3), Blocks(128, 64, 16, warps=8, stages=3)],
}
# Triton vectorises less when rows are not multiples of 16 bytes, and would spill larger tiles.
UNALIGNED = [Blocks(64, 64, 16, warps=4, stages=2)]


@cache
def hardware(device: torch.device) -> Hardware:
    if device.type != "cuda":
        return Hardware(multiprocessors=2, has_descriptors=True)  # the interpreter runs Hopper's kernels
    properties = torch.cuda.get_device_properties(device)
    return Hardware(properties.multi_processor_count, has_descriptors=properties.major in (9, 10))


def sources(name: str, dtype: torch.dtype) -> dict[str, str]:
    texts = {f"{name}.py": _kernel(name, False, PLAIN[dtype.itemsize][0], uses_tf32(dtype)).source}
    if dtype.itemsize == 2:
        texts[f"{name}_hopper.py"] = _kernel(name, True, DESCRIBED[name][0], False).source
    if name == "grouped_matmul":
        texts["list_tiles.py"] = _tile_lister().source
    return texts


def grouped_matmul(rows: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
    (count, depth), (groups, _, width), device = rows.shape, weights.shape, rows.device
    if not (count and depth and width and groups):
        return rows.new_zeros((count, width))
    transposed = weights.stride(1) == 1 and weights.stride(2) != 1
    rows, weights = _dense(rows), _dense(weights.transpose(1, 2) if transposed else weights)
    out = rows.new_empty((count, width))
    tf32 = uses_tf32(rows.dtype)
    described, tuner = _plan("grouped_matmul", rows.dtype, (depth, width), hardware(device), transposed, tf32)

    def launch(blocks: Blocks) -> None:
        capacity = count // blocks.m + min(groups, count)
        tiles = rows.new_empty((1 + capacity, 4), dtype=torch.int32)
        _tile_lister().launch((groups,), tiles, offsets, groups, count, capacity, TILE_ROWS=blocks.m)
        operands: Sequence[Any] = out, rows, weights
        if described:
            operands = (
                _ragged_descriptor(out, [blocks.m, blocks.n // blocks.pieces]),
                _descriptor(rows, [blocks.m, blocks.k]),
                _descriptor(weights, [1, blocks.n, blocks.k] if transposed else [1, blocks.k, blocks.n]),
            )
        grid = _grid(capacity * ceil_div(width, blocks.n), blocks, device)
        kernel = _kernel("grouped_matmul", described, blocks, tf32)
        kernel.launch(grid, *operands, tiles, K=depth, N=width, TRANSPOSED=transposed, **blocks.constants)

    launch(tuner.choose(device, launch))
    return out


def grouped_outer(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    (count, height), width, groups, device = left.shape, right.shape[1], len(offsets) - 1, left.device
    if not (count and height and width and groups):
        return left.new_zeros((groups, height, width), dtype=torch.float32)
    left, right = _dense(left), _dense(right)
    out = left.new_empty((groups, height, width), dtype=torch.float32)
    tf32 = uses_tf32(left.dtype)
    described, tuner = _plan("grouped_outer", left.dtype, (height, width), hardware(device), False, tf32)

    def launch(blocks: Blocks) -> None:
        operands: Sequence[Any] = out, left, right
        if described:
            operands = (
                _descriptor(out, [1, blocks.m, blocks.n // blocks.pieces]),
                _ragged_descriptor(left, [blocks.k, blocks.m]),
                _ragged_descriptor(right, [blocks.k, blocks.n]),
            )
        grid = _grid(groups * ceil_div(height, blocks.m) * ceil_div(width, blocks.n), blocks, device)
        kernel = _kernel("grouped_outer", described, blocks, tf32)
        kernel.launch(grid, *operands, offsets, groups, count, M=height, N=width, **blocks.constants)

    launch(tuner.choose(device, launch))
    return out


@cache
def _plan(
    name: str, dtype: torch.dtype, sizes: tuple[int, int], machine: Hardware, transposed: bool, tf32: bool
) -> tuple[bool, Tuner[Blocks]]:
    """Whether to use descriptors, and the tuner of these static sizes."""
    if not dtype.is_floating_point or dtype.itemsize not in PLAIN:
        raise UnsupportedError(f'The grouped GPU kernels do not take {dtype}. Use target="cpu".')
    if sizes[0] * sizes[1] >= 2**31:
        raise UnsupportedError(f"One expert's matrix of {sizes} is too large. Keep it under 2**31 elements.")
    aligned = all(size * dtype.itemsize % 16 == 0 for size in sizes)
    described = aligned and dtype.itemsize == 2 and machine.has_descriptors
    candidates = DESCRIBED[name] if described else PLAIN[dtype.itemsize] if aligned else UNALIGNED
    identity = _kernel(name, described, candidates[0], tf32).source, dtype, sizes, transposed
    return described, Tuner(identity, candidates)


@cache
def _kernel(name: str, described: bool, blocks: Blocks, tf32: bool) -> TritonKernel:
    return TritonKernel(render(f"triton/{name}.py.j2", descriptors=described, blocks=blocks, tf32=tf32), name)


@cache
def _tile_lister() -> TritonKernel:
    return TritonKernel(render("triton/list_tiles.py.j2"), "list_tiles")


def _grid(tiles: int, blocks: Blocks, device: torch.device) -> tuple[int]:
    # A collective holds some multiprocessors. Resident programs that had to wait for one would run after all
    # the others, and double the time, whereas single tiles go to whichever is free.
    resident = 0 if runs_collectives() else blocks.resident
    return (min(tiles, resident * hardware(device).multiprocessors or tiles),)


def _dense(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor.view(tensor.shape)  # resets the strides of dimensions of size 1
    return tensor.clone(memory_format=torch.contiguous_format)


def _descriptor(tensor: Tensor, block: list[int]) -> Any:
    require_triton()
    from triton.tools.tensor_descriptor import TensorDescriptor

    return TensorDescriptor.from_tensor(tensor, block)


def _ragged_descriptor(tensor: Tensor, block: list[int]) -> Any:
    """A descriptor whose accesses the hardware clips to one group's rows."""
    require_triton()
    from triton.tools.ragged_tma import create_ragged_descriptor

    return create_ragged_descriptor(tensor, block)
