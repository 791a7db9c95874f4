"""Writes the CUDA C++ for one thread of a fused kernel. A value that varies along the row is an array."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from ruda_compile.codegen.fused_gpu_writer import GpuWriter
from ruda_compile.codegen.fused_tiling import GpuPlan, Tiling, tile_length
from ruda_compile.codegen.loop_writer import INFIX, bare
from ruda_compile.ir.loops import ELEMENTARY_FUNCTIONS, Store, Value, identity
from ruda_compile.ir.sizes import Size
from ruda_compile.toolchain.cuda_kernel import TYPE_NAMES

_FUNCTORS = {"add": "Sum()", "maximum": "Max()", "minimum": "Min()"}


class CudaWriter(GpuWriter):
    def __init__(self, plan: GpuPlan, tiling: Tiling) -> None:
        super().__init__(plan, tiling)
        # The buffers that must be aligned for the kernel to use vectors.
        self.vector_buffers: set[str] = set()

    def _count(self, length: Size) -> int:
        """How many columns a thread has."""
        run = self.tiling.threads // self.tiling.rows * self.plan.vector
        return 1 if length == 1 else -(-tile_length(length, self.plan, self.tiling) // run) * self.plan.vector

    def _each(self, length: Size | None) -> str:
        return "" if length is None else f"EACH({self._count(length)}) "

    @contextmanager
    def open_rows(self) -> Iterator[None]:
        rows = self.kernel.rows
        turns = f"for (i64 top = part * ROWS; top < {rows}; top += parts * ROWS)"
        with self.block(turns) if self.plan.sums else nullcontext():
            top = "top" if self.plan.sums else "part * ROWS"
            self.line(f"const i64 wanted = {top} + threadIdx.x / ROW_THREADS;")
            self.line(f"const bool live = ROWS == 1 || wanted < {rows};")
            self.line(f"const i64 row = live ? wanted : {rows - 1};")
            if self.tiling.stages > 1:
                self._prefetch()
            yield

    def _prefetch(self) -> None:
        self.line(f"const i64 later = wanted + {self.tiling.stages - 1} * parts * ROWS;")
        for value in self.kernel.values:
            if value.op == "load" and value.attribute.stride == 1:
                place = _row_stride(value.args[0])
                if place is not None:
                    address = f"in{value.attribute.input} + later * {place[0]} + {place[1]}"
                    span = f"span{self.span(value.attribute.columns)}"
                    self.line(f"if (later < {self.kernel.rows}) {span}.prefetch({address});")

    def open_column_loop(self, length: Size) -> AbstractContextManager[None]:
        return self.block(f"for (i64 first = 0; first < {length}; first += COLUMNS)")

    def define_columns(self, length: Size) -> None:
        first = "first" if self.is_tiled or self.in_loops else "0"
        self.line(f"const Span<{self._count(length)}, VECTOR> span{self.span(length)}({first}, {length});")

    def start_reduction(self, value: Value) -> None:
        start = _literal(identity(value.attribute.combine, value.dtype), value.dtype)
        self.line(f"{TYPE_NAMES[value.dtype]} {self.name(value)} = {start};")

    def accumulate(self, value: Value, loops: bool) -> None:
        if not loops:
            self.start_reduction(value)
        length = value.attribute.extent
        self.line(
            f"{self._each(length)}if (span{self.span(length)}.has(i)) {self._update(value, self.name(value))}"
        )

    def _update(self, value: Value, total: str) -> str:
        combine, term = value.attribute.combine, bare(self.text[value.args[0]])
        return f"{total} += {term};" if combine == "add" else f"{total} = {combine}({total}, {term});"

    def finish_reduction(self, value: Value) -> None:
        name = self.text[value] = self.name(value)
        self.line(f"{name} = row_reduce({name}, {_FUNCTORS[value.attribute.combine]});")

    def _sum_name(self, store: Store) -> str:
        return f"sum{self.kernel.stores.index(store)}"

    def start_sum(self, store: Store) -> None:
        self.line(
            f"{TYPE_NAMES[store.value.dtype]} {self._sum_name(store)}[{self._count(store.columns)}] = {{}};"
        )

    def finish_sum(self, store: Store) -> None:
        name, address = (
            self._sum_name(store),
            f"partials + part * {self.plan.sums_length} + {self.plan.sums[store]}",
        )
        self.line(f"add_rows({name});")
        if store.columns == 1:
            self.line(f"if (threadIdx.x == 0{' && first == 0' * self.is_tiled}) *({address}) = {name}[0];")
        else:
            self.line(
                f"if (threadIdx.x < ROW_THREADS) span{self.span(store.columns)}.store({address}, {name});"
            )

    def store(self, store: Store) -> None:
        text, each, buffer = bare(self.text[store.value]), self._each(store.columns), f"out{store.output}"
        if store.summed:
            self.line(f"{each}if (live) {self._sum_name(store)}[i] += {text};")
            return
        base, span = self.text[store.base], f"span{self.span(store.columns)}"
        stored = _converted(text, self.kernel.output_dtypes[store.output])
        if store.columns == 1:
            is_first = "threadIdx.x % ROW_THREADS == 0" + " && first == 0" * self.is_tiled
            self.line(f"if (live && {is_first}) {buffer}[{bare(base)}] = {stored};")
        elif not self.plan.is_aligned(store.base):
            self.line(f"{each}if (live && {span}.has(i)) {buffer}[{base} + {span}.column(i)] = {stored};")
        else:
            self.vector_buffers.add(buffer)
            items = text.removesuffix("[i]")
            if not items.isidentifier() or store.value.columns is None:
                items = f"result{self.kernel.stores.index(store)}"
                self._define(items, store.value.dtype, store.columns, text)
            self.line(f"if (live) {span}.store({_offset(buffer, base)}, {items});")

    def load(self, value: Value) -> None:
        (base, *guards), access = value.args, value.attribute
        buffer, conditions = f"in{access.input}", [self.text[guard] for guard in guards]
        span = "" if value.columns is None else f"span{self.span(value.columns)}"
        if (
            access.stride == 1
            and all(arg.columns is None for arg in value.args)
            and self.plan.is_aligned(base)
        ):
            self.vector_buffers.add(buffer)
            name, arguments = self.name(value), [_offset(buffer, self.text[base]), *map(bare, conditions)]
            declaration = f"{TYPE_NAMES[value.dtype]} {name}[{self._count(access.columns)}];"
            self.line(f"{declaration} {span}.load({name}, {', '.join(arguments)});")
            self.text[value] = f"{name}[i]"
            return
        step = f" + {span}.column(i)" + (f" * {access.stride}" if access.stride != 1 else "")
        text = f"{buffer}[{self.text[base] + step if access.stride else bare(self.text[base])}]"
        conditions += [f"{span}.has(i)"] if span else []
        self.assign(
            value, f"{' && '.join(conditions)} ? {_converted(text, value.dtype)} : 0" if conditions else text
        )

    def fold(self, value: Value) -> None:
        start = _literal(identity(value.attribute.combine, value.dtype), value.dtype)
        total = self._define(self.name(value), value.dtype, value.columns, start)
        self.line("#pragma unroll 4")
        with self.block(f"for (i64 step = 0; step < {value.attribute.extent}; ++step)"):
            self.write(value.args, in_fold=True)
            self.line(self._each(value.columns) + self._update(value, total))
        self.text[value] = total

    def assign(self, value: Value, expression: str) -> None:
        self.text[value] = self._define(self.name(value), value.dtype, value.columns, expression)

    def _define(self, name: str, dtype: torch.dtype, length: Size | None, expression: str) -> str:
        if length is None:
            self.line(f"{TYPE_NAMES[dtype]} {name} = {expression};")
            return name
        declaration = f"{TYPE_NAMES[dtype]} {name}[{self._count(length)}];"
        self.line(f"{declaration} {self._each(length)}{name}[i] = {expression};")
        return f"{name}[i]"

    def expression(self, value: Value) -> str:
        op, attribute, is_float = value.op, value.attribute, value.dtype.is_floating_point
        if op == "constant":
            return _literal(attribute, value.dtype)
        if not value.args:
            return (
                str(attribute)
                if op == "size"
                else f"span{self.span(attribute)}.column(i)"
                if op == "column"
                else op
            )
        operands = [self.text[arg] for arg in value.args]
        if op in ("cast", "narrow"):
            inner = bare(operands[0])
            return _converted(_converted(inner, attribute) if op == "narrow" else inner, value.dtype)
        if op in ("neg", "not"):
            return ("-" if op == "neg" else "!" if value.dtype == torch.bool else "~") + operands[0]
        if op == "where":
            return "{} ? {} : {}".format(*operands)
        if op in INFIX:
            logical = {"and": "&&", "or": "||", "xor": "!="} if value.dtype == torch.bool else {}
            return f" {logical.get(op, INFIX[op])} ".join(operands)
        if op == "abs":
            op = "fabs" if is_float else "magnitude"
        if value.dtype == torch.float32 and (op in ELEMENTARY_FUNCTIONS or op in ("fabs", "floor")):
            op += "f"
        return f"{op}({', '.join(map(bare, operands))})"


def _row_stride(base: Value) -> tuple[int, int] | None:
    """The a and b of a base that is `row * a + b`."""
    shift = 0
    if base.op == "add" and base.args[1].op == "constant":
        base, shift = base.args[0], base.args[1].attribute
    if base.op == "mul" and [arg.op for arg in base.args] == ["row", "constant"]:
        return base.args[1].attribute, shift
    return None


def _offset(buffer: str, base: str) -> str:
    return buffer if base == "0LL" else f"{buffer} + {base}"


def _converted(text: str, dtype: torch.dtype) -> str:
    name = TYPE_NAMES[dtype]
    return f"{name}({text})" if name.isidentifier() else f"static_cast<{name}>({text})"


def _literal(number: float, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return "true" if number else "false"
    if not dtype.is_floating_point:
        suffix = "LL" if dtype == torch.int64 else ""
        return f"{number + 1}{suffix} - 1" if number == torch.iinfo(dtype).min else f"{number}{suffix}"
    if math.isfinite(number):
        return f"{float(number):.9}f" if dtype == torch.float32 else repr(float(number))
    text = "not_a_number()" if math.isnan(number) else "infinity()" if number > 0 else "-infinity()"
    return text if dtype == torch.float32 else f"double({text})"
