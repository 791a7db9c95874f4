"""How a fused kernel is spread over a GPU's blocks and threads. Triton and CUDA C++ share it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Protocol

import torch

from ruda_compile.codegen.loop_writer import column_sums, plan_sweeps
from ruda_compile.ir.kernel import Kernel
from ruda_compile.ir.loops import ELEMENTARY_FUNCTIONS, LONGEST_RESIDENT_ROW, Value
from ruda_compile.ir.sizes import Size, evaluate, symbols_in, terms_of
from ruda_compile.kernels.gpu.tiling import power_of_two
from ruda_compile.support.allocator import empty
from ruda_compile.toolchain.tuning import Tuner

# A block of the kernel that finishes column sums takes this many columns.
FINISH_COLUMNS = 16
_ACCESS_BYTES = 16
_LONGEST_RESIDENT_DYNAMIC_ROW = 2048
_NARROWEST_TILE, _SUM_TILE = 128, 512
_MOST_THREADS = 1024
_PROCESSOR_REGISTERS, _THREAD_REGISTERS, _BASE_REGISTERS = 65536, 255, 36
# Without a GPU, few blocks still cover the code that adds their sums.
_STAND_IN_PROCESSORS = 1


@dataclass(frozen=True)
class Tiling:
    """A block works on `rows` by `columns` elements at a time.

    Blocks with column sums stay, and take turns at the rows: `resident_blocks` for each multiprocessor,
    each fetching `stages - 1` turns ahead.
    """

    threads: int
    rows: int
    columns: int
    resident_blocks: int = 0
    stages: int = 1

    @property
    def registers(self) -> int:
        """The most that a thread may take if all the resident blocks are to fit. They come in eights."""
        return min(_PROCESSOR_REGISTERS // (self.threads * self.resident_blocks) // 8 * 8, _THREAD_REGISTERS)


@dataclass(frozen=True)
class Body:
    """One way to do a block's work. Unless it `loops`, values stay in registers from sweep to sweep."""

    name: str
    loops: bool


class GpuPlan:
    """A kernel that reduces gives a whole row to one block. Any other cuts its rows into tiles."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.sweeps = kernel, plan_sweeps(kernel)
        self.sums, self.sums_length, self.sums_dtype = column_sums(kernel)
        self.reduces = any(sweep.reductions for sweep in self.sweeps)
        self.lengths = list(dict.fromkeys(sweep.columns for sweep in self.sweeps))
        self.dynamic_lengths = [length for length in self.lengths if not isinstance(length, int)]
        self.longest_static = max((length for length in self.lengths if isinstance(length, int)), default=1)
        self.sizes = [f"s{number}" for number in range(kernel.size_count)]
        self.vector = self._vector_length()
        ragged = (n for n in self.dynamic_lengths if any(scale % self.vector for _, scale in terms_of(n)))
        # Vectors are used when these sizes turn out to be multiples of their length.
        self.checked_sizes = sorted({name for length in ragged for name in symbols_in(length)})

    def _vector_length(self) -> int:
        kernel = self.kernel
        loads = (value.attribute for value in kernel.values if value.op == "load")
        dtypes = [kernel.input_dtypes[load.input] for load in loads if load.stride == 1]
        dtypes += [kernel.output_dtypes[store.output] for store in kernel.stores if store.columns != 1]
        vector = _ACCESS_BYTES // max(min((dtype.itemsize for dtype in dtypes), default=4), 2)
        constants = (dict(terms_of(length)).get((), 0) for length in self.lengths if length != 1)
        return math.gcd(vector, *constants)

    def is_aligned(self, offset: Value) -> bool:
        """Whether the offset is a multiple of the vector length, if the checked sizes are."""
        return self._factor(offset) == self.vector

    def _factor(self, value: Value) -> int:
        if value.op == "constant":
            return math.gcd(self.vector, value.attribute)
        if value.op == "size":
            terms = terms_of(value.attribute)
            return math.gcd(self.vector, *(n for names, n in terms if not set(names) & {*self.checked_sizes}))
        if value.op == "mul":
            return math.gcd(self.vector, math.prod(map(self._factor, value.args)))
        return math.gcd(*map(self._factor, value.args)) if value.op in ("add", "sub", "neg") else 1

    def bodies(self, tiling: Tiling) -> list[Body]:
        """With two, the first runs when every dynamic length fits the tile."""
        in_registers, in_loops = Body("in_registers", loops=False), Body("in_loops", loops=True)
        if self.reduces and self.longest_static > tiling.columns:
            return [in_loops]
        return [in_registers, in_loops] if self.reduces and self.dynamic_lengths else [in_registers]

    def static_tiles(self, tiling: Tiling) -> int | None:
        """The tiles in a row, unless that depends on the sizes."""
        if self.reduces:
            return 1
        return None if self.dynamic_lengths else -(-self.longest_static // tiling.columns)

    def tilings(self) -> list[Tiling]:
        """The default, and then the others worth timing."""
        if self.sums:
            choices = [(16, 128 if self.reduces else 256, 1), (16, 256, 3), (8, 256, 3)]
        elif self.reduces and self.kernel.rows == 1:
            # One block does all the work, so it takes as many threads as it can use.
            choices = [(self.vector, 32, 1)]
        elif self.reduces:
            choices = [(16, 128, 1), (8, 256, 1)]
        else:
            choices = [(2 * self.vector, 128, 1), (self.vector, 256, 1)]
        return list(dict.fromkeys(self.tiling(*choice) for choice in choices))

    def tiling(self, items: int, threads: int, stages: int = 1) -> Tiling:
        """About `items` elements for each of at least `threads` threads."""
        longest = power_of_two(self.longest_static)
        if self.reduces:
            columns = max(longest, _LONGEST_RESIDENT_DYNAMIC_ROW) if self.dynamic_lengths else longest
            columns = min(columns, LONGEST_RESIDENT_ROW)
        else:
            columns = _SUM_TILE if self.sums else items * threads
            if not self.dynamic_lengths:
                columns = min(columns, longest)
                while columns > _NARROWEST_TILE and -self.longest_static % columns > self.longest_static // 8:
                    columns //= 2
        # Neighbouring threads read neighbouring vectors, at least a cache line of them.
        row_threads = max(columns // max(items, self.vector), min(columns // self.vector, 8), 1)
        row_threads = min(row_threads, _MOST_THREADS)
        threads = max(threads, row_threads)
        blocks = _PROCESSOR_REGISTERS // (threads * self._registers(columns // row_threads))
        return Tiling(threads, threads // row_threads, columns, max(blocks, 1) if self.sums else 0, stages)

    def _registers(self, items: int) -> int:
        """An estimate for one thread. With too few it spills, and with too many processors idle."""
        varying = [value for value in self.kernel.values if value.columns is not None]
        arrays = len(self.sums) + sum(value.op == "load" for value in varying)
        has_functions = any(value.op in ELEMENTARY_FUNCTIONS or value.op == "uniform" for value in varying)
        needed = _BASE_REGISTERS * (1 + has_functions) + items * arrays
        return needed + -needed % 8  # they are handed out in eights


class Launcher(Protocol):
    """The built code of one tiling. `args` are the inputs, outputs, any partial sums, and sizes."""

    def launch(self, blocks: int, args: Sequence[Any]) -> None: ...

    def finish(self, blocks: int, args: Sequence[Any]) -> None:
        """`args` are the partial sums, how many there are, and the outputs."""


def bind(plan: GpuPlan, launcher_for: Callable[[Tiling], Launcher], identity: str) -> Callable[..., None]:
    """A function of the kernel's inputs, outputs and sizes. Its first call on a GPU picks the tiling."""
    kernel, tuner = plan.kernel, Tuner([identity], plan.tilings())
    count = kernel.input_count + len(kernel.output_dtypes)

    def launch(args: tuple[Any, ...], tiling: Tiling) -> None:
        size_of = dict(zip(plan.sizes, args[count:], strict=True)).__getitem__
        tiles = plan.static_tiles(tiling)
        if tiles is None:
            tiles = -(-max(evaluate(length, size_of) for length in plan.lengths) // tiling.columns)
        parts, launcher = -(-evaluate(kernel.rows, size_of) // tiling.rows), launcher_for(tiling)
        if not plan.sums:
            return launcher.launch(parts * tiles, args)
        device = args[count - 1].device
        parts = min(parts, max(_processors(device) * tiling.resident_blocks // tiles, 2))
        partials = empty((parts, plan.sums_length), plan.sums_dtype, device)
        launcher.launch(parts * tiles, (*args[:count], partials, *args[count:]))
        launcher.finish(
            plan.sums_length // FINISH_COLUMNS, (partials, parts, *args[kernel.input_count : count])
        )

    def run(*args: Any) -> None:
        launch(args, tuner.choose(args[count - 1].device, partial(launch, args)))

    return run


@cache
def _processors(device: torch.device) -> int:
    if device.type != "cuda":
        return _STAND_IN_PROCESSORS
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def tile_length(length: Size, plan: GpuPlan, tiling: Tiling) -> int:
    """How many of a sweep's columns a block covers at a time."""
    if isinstance(length, int) and plan.static_tiles(tiling) == 1:
        return min(length, tiling.columns)
    return tiling.columns
