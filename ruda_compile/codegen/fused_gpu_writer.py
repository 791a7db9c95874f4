"""The order in which a GPU block computes a fused kernel. Each GPU target supplies the lines."""

from abc import abstractmethod
from contextlib import AbstractContextManager, nullcontext

from ruda_compile.codegen.fused_tiling import Body, GpuPlan, Tiling
from ruda_compile.codegen.loop_writer import LoopWriter, Sweep
from ruda_compile.ir.loops import Store, Value
from ruda_compile.ir.sizes import Size


class GpuWriter(LoopWriter):
    """The block's first column is `first`. Rows past the end repeat the last one, and are not `live`."""

    def __init__(self, plan: GpuPlan, tiling: Tiling) -> None:
        super().__init__(plan.kernel)
        self.plan, self.tiling = plan, tiling
        self.is_tiled = plan.static_tiles(tiling) != 1
        self.in_loops = False

    @abstractmethod
    def open_rows(self) -> AbstractContextManager[None]:
        """Define `row` and `live`: once, or in a loop if the kernel has column sums."""

    @abstractmethod
    def open_column_loop(self, length: Size) -> AbstractContextManager[None]:
        """A loop of `first` over a row."""

    @abstractmethod
    def define_columns(self, length: Size) -> None: ...

    @abstractmethod
    def start_reduction(self, value: Value) -> None: ...

    @abstractmethod
    def accumulate(self, value: Value, loops: bool) -> None: ...

    @abstractmethod
    def finish_reduction(self, value: Value) -> None: ...

    @abstractmethod
    def store(self, store: Store) -> None: ...

    @abstractmethod
    def start_sum(self, store: Store) -> None: ...

    @abstractmethod
    def finish_sum(self, store: Store) -> None: ...

    def span(self, length: Size) -> int:
        """The number in the names of the variables for a length of sweep."""
        return self.plan.lengths.index(length)

    def body(self, body: Body) -> str:
        self.in_loops = body.loops
        for length in self.plan.lengths:
            if length != 1 and not body.loops:
                self.define_columns(length)
        for store in self.plan.sums:
            self.start_sum(store)
        with self.open_rows():
            if not body.loops:
                # With every load issued before the first barrier or store, their latencies overlap.
                self.write(v for v in self.kernel.values if v.op == "load" and not v.stage and not v.in_fold)
            for sweep in self.plan.sweeps:
                self._sweep(sweep, body.loops and sweep.columns != 1)
        for store in self.plan.sums:
            self.finish_sum(store)
        return self.take_lines()

    def _sweep(self, sweep: Sweep, loops: bool) -> None:
        self.write_row_level(sweep)
        for value in sweep.reductions if loops else ():
            self.start_reduction(value)
        with self.open_column_loop(sweep.columns) if loops else nullcontext():
            if loops:
                self.define_columns(sweep.columns)
            self.write(sweep.results)
            for store in sweep.stores:
                self.store(store)
            for value in sweep.reductions:
                self.accumulate(value, loops)
        for value in sweep.reductions:
            self.finish_reduction(value)
