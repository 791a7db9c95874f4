"""The hand-written kernels of `target="cuda"`. Its grouped matmuls are Triton's."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import ClassVar

from ruda_compile.kernels.gpu.library import GpuLibrary, Launch, Types
from ruda_compile.kernels.gpu.tiling import LISTED, SORT_CHUNK, SORT_SCAN, Tiling
from ruda_compile.toolchain.cuda_kernel import TYPE_NAMES, CudaKernel
from ruda_compile.toolchain.render import render

_FLAT = Tiling(256, 2048), Tiling(128, 1024), Tiling(256, 4096)
_ROWS = Tiling(128, 4, columns=512), Tiling(256, 4, columns=1024), Tiling(128, 1, columns=1024)


class CudaLibrary(GpuLibrary):
    suffix = ".cu"
    tilings: ClassVar[Mapping[str, Sequence[Tiling]]] = {
        "adamw": [LISTED],
        "combine_rows": _ROWS,
        "cross_entropy_rows": [Tiling(1024, 1, step=16384, kept=6), Tiling(512, 1, step=16384, kept=16)],
        "embedding_gradient": _ROWS[:1],
        "permute_rows": _ROWS,
        "place_keys": [SORT_CHUNK],
        "rank_keys": [SORT_CHUNK],
        "rescale": [Tiling(256, 2048, most_blocks=8192)],
        "scan_counts": [SORT_SCAN],
        "split_cross_entropy_rows": [Tiling(1024, 1, step=4096), Tiling(512, 1, step=2048)],
        "sum_into": _FLAT,
        "sum_squares": [LISTED],
        "topk": [Tiling(256, 8)],
    }

    def _source(self, name: str, types: Types, tiling: Tiling) -> str:
        vector = 16 // min((dtype.itemsize for dtype in types), default=16)
        names = [TYPE_NAMES[dtype] for dtype in types]
        return render(f"cuda/{name}.cu.j2", types=names, tiling=tiling, vector=vector)

    def _build(self, name: str, types: Types, tiling: Tiling) -> None:
        _kernel(self._source(name, types, tiling), name).build()

    def _launcher(self, name: str, types: Types, tiling: Tiling, sizes: Mapping[str, int]) -> Launch:
        kernel, threads, static = (
            _kernel(self._source(name, types, tiling), name),
            tiling.threads,
            sizes.values(),
        )
        return lambda grid, *args: kernel.launch(grid, threads, *args, *static)


_kernel = cache(CudaKernel)
