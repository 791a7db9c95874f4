"""The hand-written kernels of `target="triton"`."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import ClassVar

from ruda_compile.kernels.gpu.library import GpuLibrary, Launch, Types
from ruda_compile.kernels.gpu.tiling import LISTED, SORT_CHUNK, SORT_SCAN, Tiling
from ruda_compile.toolchain.render import render
from ruda_compile.toolchain.triton_kernel import TYPE_NAMES, TritonKernel, current_device, load_module

_FLAT = Tiling(256, 2048), Tiling(128, 1024), Tiling(256, 4096)
_ROWS = Tiling(128, 4, columns=512), Tiling(256, 4, columns=1024), Tiling(128, 1, columns=1024)


class TritonLibrary(GpuLibrary):
    suffix = ".py"
    tilings: ClassVar[Mapping[str, Sequence[Tiling]]] = {
        "adamw": [LISTED],
        "combine_rows": _ROWS,
        "cross_entropy_rows": [Tiling(1024, 1, step=16384), Tiling(512, 1, step=16384)],
        "embedding_gradient": _ROWS[:1],
        "permute_rows": _ROWS,
        "place_keys": [SORT_CHUNK],
        "rank_keys": [SORT_CHUNK],
        "rescale": [Tiling(256, 4096, most_blocks=8192)],
        "scan_counts": [SORT_SCAN],
        "split_cross_entropy_rows": [Tiling(1024, 1, step=4096), Tiling(512, 1, step=4096)],
        "sum_into": _FLAT,
        "sum_squares": [LISTED],
        "topk": [Tiling(256, 8, step=512)],
    }

    def _source(self, name: str, types: Types, tiling: Tiling) -> str:
        return render(f"triton/{name}.py.j2", types=[TYPE_NAMES[own] for own in types], tiling=tiling)

    def _build(self, name: str, types: Types, tiling: Tiling) -> None:
        current_device()
        load_module(self._source(name, types, tiling))

    def _launcher(self, name: str, types: Types, tiling: Tiling, sizes: Mapping[str, int]) -> Launch:
        kernel = _kernel(self._source(name, types, tiling), name)
        known = {**vars(tiling), **sizes}
        constants = {name: known[name.lower()] for name in kernel.function.arg_names if name.isupper()}
        constants["num_warps"] = tiling.threads // 32
        return lambda grid, *args: kernel.launch(grid, *args, **constants)


_kernel = cache(TritonKernel)
