"""Writes the Triton for one block of a fused kernel. Values are scalars, [rows, 1] or [rows, columns]."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from ruda_compile.codegen.fused_gpu_writer import GpuWriter
from ruda_compile.codegen.fused_tiling import tile_length
from ruda_compile.codegen.loop_writer import INFIX, bare
from ruda_compile.ir.loops import COMPARISONS, Store, Value, identity, post_order
from ruda_compile.ir.sizes import Size
from ruda_compile.kernels.gpu.tiling import power_of_two
from ruda_compile.toolchain.triton_kernel import TYPE_NAMES

# The other functions are defined in templates/triton/fused_functions.py.j2.
_IN_LANGUAGE = ("exp", "log", "sigmoid", "erf", "sin", "cos", "sqrt", "rsqrt", "abs", "floor", "where")
_SHAPED = ("row", "column", "load", "reduce", "fold")
_INFIX = INFIX | {"quotient": "//"}


class TritonWriter(GpuWriter):
    block_opening, block_closing = ":", ""

    def _width(self, length: Size | None) -> int:
        return 1 if length in (None, 1) else power_of_two(tile_length(length or 0, self.plan, self.tiling))

    def _shape(self, length: Size | None) -> str:
        return f"(ROWS, {self._width(length)})"

    def _inside(self, length: Size | None) -> list[str]:
        """The mask of the columns that exist, unless all do."""
        if length is None or length == 1:
            return []
        covered = self._width(length) * (self.plan.static_tiles(self.tiling) or 0)
        return [] if length == covered else [f"inside{self.span(length)}"]

    @contextmanager
    def open_rows(self) -> Iterator[None]:
        rows = self.kernel.rows
        turns = f"tl.range(part * ROWS, {rows}, parts * ROWS, num_stages={self.tiling.stages})"
        with self.block(f"for top in {turns}") if self.plan.sums else nullcontext():
            top = "top" if self.plan.sums else "part * ROWS"
            self.line(f"wanted = {top} + tl.arange(0, ROWS).to(tl.int64)[:, None]")
            self.line(f"live = wanted < {rows}")
            self.line(f"row = tl.minimum(wanted, {rows - 1})")
            yield

    def open_column_loop(self, length: Size) -> AbstractContextManager[None]:
        return self.block(f"for start in range(0, {length}, {self._width(length)})")

    def define_columns(self, length: Size) -> None:
        first = "first + " if self.is_tiled else "start + " if self.in_loops else ""
        numbers = f"{first}tl.arange(0, {self._width(length)}).to(tl.int64)[None, :]"
        self.line(f"column{self.span(length)} = tl.broadcast_to({numbers}, {self._shape(length)})")
        for mask in self._inside(length):
            self.line(f"{mask} = column{self.span(length)} < {length}")

    def _start(self, value: Value, length: Size | None) -> str:
        start = _literal(identity(value.attribute.combine, value.dtype))
        return f"tl.full({self._shape(length)}, {start}, {TYPE_NAMES[value.dtype]})"

    def _combined(self, value: Value, total: str, term: str) -> str:
        combine = value.attribute.combine
        return f"{total} + {term}" if combine == "add" else f"{combine}({total}, {bare(term)})"

    def start_reduction(self, value: Value) -> None:
        self.line(f"{self.name(value)}_terms = {self._start(value, value.attribute.extent)}")

    def accumulate(self, value: Value, loops: bool) -> None:
        terms, length = f"{self.name(value)}_terms", value.attribute.extent
        term = self._spread(value.args[0], length)
        for mask in self._inside(length):
            term = (
                f"tl.where({mask}, {bare(term)}, {_literal(identity(value.attribute.combine, value.dtype))})"
            )
        self.line(f"{terms} = {self._combined(value, terms, term) if loops else bare(term)}")

    def finish_reduction(self, value: Value) -> None:
        terms, combine = f"{self.name(value)}_terms", value.attribute.combine
        self.assign(value, f"tl.sum({terms}, 1)[:, None]" if combine == "add" else f"row_{combine}({terms})")

    def _spread(self, value: Value, length: Size) -> str:
        if value.columns is not None:
            return self.text[value]
        return f"tl.broadcast_to({self._typed(value)}, {self._shape(length)})"

    def _sum_name(self, store: Store) -> str:
        return f"sum{self.kernel.stores.index(store)}"

    def start_sum(self, store: Store) -> None:
        dtype = TYPE_NAMES[store.value.dtype]
        self.line(f"{self._sum_name(store)} = tl.full({self._shape(store.columns)}, 0, {dtype})")

    def finish_sum(self, store: Store) -> None:
        self.line(f"places = {'first + ' if self.is_tiled else ''}tl.arange(0, {self._width(store.columns)})")
        address = f"partials + part * {self.plan.sums_length} + {self.plan.sums[store]} + places"
        self.line(f"tl.store({address}, tl.sum({self._sum_name(store)}, 0), places < {store.columns})")

    def store(self, store: Store) -> None:
        if store.summed:
            self.line(f"{self._sum_name(store)} += tl.where(live, {self._typed(store.value)}, 0)")
            return
        address = self._address(
            f"out{store.output}", store.base, 1, None if store.columns == 1 else store.columns
        )
        masks = [
            "live",
            *self._inside(store.columns),
            *["(first == 0)"] * (self.is_tiled and store.columns == 1),
        ]
        self.line(f"tl.store({address}, {self._typed(store.value)}, {' & '.join(masks)})")

    def _address(self, buffer: str, base: Value, stride: int, length: Size | None) -> str:
        if length is None:
            return f"{buffer} + {self._spread(base, 1)}" if base.op != "row" else f"{buffer} + row"
        parts = [buffer, *([] if self.text[base] == "0" else [self.text[base]])]
        return " + ".join([*parts, f"column{self.span(length)}" + (f" * {stride}" if stride != 1 else "")])

    def load(self, value: Value) -> None:
        (base, *guards), access = value.args, value.attribute
        address = self._address(f"in{access.input}", base, access.stride, access.columns)
        masks = [*self._inside(value.columns), *(self.text[guard] for guard in guards)]
        text = f"tl.load({address}, {bare(' & '.join(masks))}, 0)" if masks else f"tl.load({address})"
        is_exact = self.kernel.input_dtypes[access.input] == value.dtype
        self.assign(value, text if is_exact else f"{text}.to({TYPE_NAMES[value.dtype]})")

    def fold(self, value: Value) -> None:
        name = self.name(value)
        self.line(f"{name} = {self._start(value, value.columns)}")
        with self.block(f"for turn in range({value.attribute.extent})"):
            self.line("step = tl.full((), 0, tl.int64) + turn")
            self.write(value.args, in_fold=True)
            self.line(f"{name} = {self._combined(value, name, self._typed(value.args[0], operand=True))}")
        self.text[value] = name

    def assign(self, value: Value, expression: str) -> None:
        self.line(f"{self.name(value)} = {expression}")
        self.text[value] = self.name(value)

    def _typed(self, value: Value, operand: bool = False) -> str:
        """Text for a tensor; a Python number would take its type from whatever it meets."""
        if value.op == "constant":
            return _scalar(value)
        return self.text[value] if operand else bare(self.text[value])

    def expression(self, value: Value) -> str:
        op, attribute = value.op, value.attribute
        if op == "constant":
            return _scalar(value) if value.dtype in (torch.float64, torch.bool) else _literal(attribute)
        if not value.args:
            return (
                str(attribute) if op == "size" else f"column{self.span(attribute)}" if op == "column" else op
            )
        first = self._typed(value.args[0], operand=True)
        if op in COMPARISONS and all(part.op not in _SHAPED for part in post_order([value])):
            # The interpreter loses the type of a comparison of scalars.
            return f"tl.broadcast_to({first}, (1, 1)) {INFIX[op]} {self.text[value.args[1]]}"
        if op in ("cast", "narrow"):
            stored = f".to({TYPE_NAMES[attribute]})" if op == "narrow" else ""
            return f"{first}{stored}.to({TYPE_NAMES[value.dtype]})"
        if op in ("neg", "not"):
            return f"{'-' if op == 'neg' else '~'}{first}"
        if op in _INFIX:
            left, right = value.args
            is_plain = right.op != "constant" and not op.startswith("shift")
            return f"{self.text[left] if is_plain else first} {_INFIX[op]} {self.text[right]}"
        return f"{'tl.' * (op in _IN_LANGUAGE)}{op}({', '.join(map(self._typed, value.args))})"


def _scalar(constant: Value) -> str:
    return f"tl.full((1, 1), {_literal(constant.attribute)}, {TYPE_NAMES[constant.dtype]})"


def _literal(number: float) -> str:
    return repr(number) if math.isfinite(number) else f'float("{number}")'
