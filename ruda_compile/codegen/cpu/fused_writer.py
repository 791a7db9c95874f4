"""Writes the C++ for one row of a fused kernel, in the operations of templates/cpu/fused.h."""

import math

import torch

from ruda_compile.codegen.loop_writer import INFIX, LoopWriter, Sweep, bare, column_sums, plan_sweeps
from ruda_compile.ir.kernel import Kernel
from ruda_compile.ir.loops import COMPARISONS, ELEMENTARY_FUNCTIONS, Store, Value, identity
from ruda_compile.ir.sizes import Size

STORED_TYPES = {
    torch.bool: "boolean",
    **{torch.uint8: "uint8_t", torch.int8: "int8_t", torch.int16: "int16_t"},
    **{torch.int32: "int32_t", torch.int64: "int64_t"},
    **{torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "float", torch.float64: "double"},
}
_TYPES = STORED_TYPES | {torch.bool: "Truth"}
# Longer rows are shared between threads, unless something is summed.
_TILE_COLUMNS = 4096


class CpuWriter(LoopWriter):
    """A thread's scratch holds its column sums, and then the dear values that a later sweep needs again."""

    indent_step = "  "

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.sweeps = plan_sweeps(kernel)
        self.sums, self.sums_length, self.scratch_dtype = column_sums(kernel)
        is_long = any(not isinstance(s.columns, int) or s.columns > _TILE_COLUMNS for s in self.sweeps)
        is_free = not self.sums and not any(sweep.reductions for sweep in self.sweeps)
        self.tile = _TILE_COLUMNS if is_long and is_free else 0
        self.scratch_length: Size = self.sums_length
        self._kept: dict[Value, tuple[int, Size]] = {}
        self._choose_kept()

    def _choose_kept(self) -> None:
        computed_in: dict[Value, int] = {}
        for number, sweep in enumerate(self.sweeps):
            self.text = dict.fromkeys(
                (v for v in self.kernel.values if v.columns is None and not v.in_fold), ""
            )
            # Going backwards finds the last dear values first, which hide the ones before them.
            for value in reversed(self.missing(sweep.results)):
                if value in computed_in and self._is_dear(value) and value in self.missing(sweep.results):
                    self.text[value] = ""
                    if value not in self._kept:
                        self._kept[value] = computed_in[value], self.scratch_length
                        self.scratch_length += sweep.columns
            computed_in = dict.fromkeys(self.missing(sweep.results), number) | computed_in
        self.text = {}

    def _is_dear(self, value: Value) -> bool:
        if value.dtype != self.scratch_dtype or value.in_fold:
            return False
        return value.op in ELEMENTARY_FUNCTIONS or value.op in ("uniform", "fold")

    def body(self) -> str:
        for number, sweep in enumerate(self.sweeps):
            self.write_row_level(sweep)
            if sweep.columns == 1:
                for store in sweep.stores:
                    self._store_one(store)
            else:
                self._sweep(number, sweep)
        return self.take_lines()

    def write_one(self, value: Value) -> None:
        # Inlined, it would land in a sweep, and compilers do not move what branches out of a loop.
        if value.op in ELEMENTARY_FUNCTIONS and value.columns is None:
            return self.assign(value, self.expression(value))
        return super().write_one(value)

    def _sweep(self, number: int, sweep: Sweep) -> None:
        for value in sweep.reductions:
            self.line(f"auto {self.name(value)}_lanes = wide({self._identity(value)});")
        span = (
            f"first, min<int64_t>(first + {self.tile}, {sweep.columns})"
            if self.tile
            else f"0, {sweep.columns}"
        )
        with self.block(
            f"each_vector<float>({span}, [&](int64_t column, int count) RUDA_INLINE_LAMBDA", "});"
        ):
            for value in reversed(self.missing(sweep.results)):
                if self._kept.get(value, (number,))[0] < number and value in self.missing(sweep.results):
                    self.assign(value, f"read(scratch + ({self._kept[value][1]}) + column, count)")
            for value in self.missing(sweep.results):
                if self._kept.get(value, (None,))[0] == number:
                    self.write(value.args if value.op != "fold" else [value])
                    if value.op != "fold":
                        self.assign(value, self.expression(value))
                    self.line(
                        f"write(scratch + ({self._kept[value][1]}) + column, {self.text[value]}, count);"
                    )
            self.write(sweep.results)
            for value in sweep.reductions:
                total = f"{self.name(value)}_lanes"
                combined = f"{value.attribute.combine}({total}, {self._wide(value.args[0])})"
                self.line(f"{total} = first_lanes(count, {combined}, {total});")
            for store in sweep.stores:
                self._store(store)
        for value in sweep.reductions:
            self.assign(value, f"{value.attribute.combine}_lanes({self.name(value)}_lanes)")

    def _store(self, store: Store) -> None:
        lanes = self._wide(store.value)
        if store.summed:
            place = f"scratch + {self.sums[store]} + column"
            if store.value.dtype != self.scratch_dtype:
                lanes = f"convert<double>({lanes})"
            self.line(f"write({place}, add(read({place}, count), {lanes}), count);")
        else:
            self.line(f"write({self._address(f'out{store.output}', store.base)} + column, {lanes}, count);")

    def _store_one(self, store: Store) -> None:
        if store.summed:
            self.line(f"scratch[{self.sums[store]}] += {self._scalar(store.value)};")
        else:
            write = f"write({self._address(f'out{store.output}', store.base)}, {self._scalar(store.value)});"
            self.line(f"if (first == 0) {write}" if self.tile else write)

    def _address(self, buffer: str, base: Value) -> str:
        return buffer if self.text[base] == "0" else f"{buffer} + {self.text[base]}"

    def _identity(self, value: Value) -> str:
        return (
            f"{_TYPES[value.dtype]}({_literal(identity(value.attribute.combine, value.dtype), value.dtype)})"
        )

    def _scalar(self, value: Value) -> str:
        """Text whose C++ type is exactly that of the value."""
        needs_type = value.op == "constant" and value.dtype == torch.int64
        return f"int64_t({bare(self.text[value])})" if needs_type else bare(self.text[value])

    def _wide(self, value: Value) -> str:
        return f"wide({self._scalar(value)})" if value.columns is None else bare(self.text[value])

    def assign(self, value: Value, expression: str) -> None:
        kind = _TYPES[value.dtype] if value.columns is None else f"Lanes<{_TYPES[value.dtype]}>"
        self.line(f"const {kind} {self.name(value)} = {expression};")
        self.text[value] = self.name(value)

    def expression(self, value: Value) -> str:
        op, attribute = value.op, value.attribute
        if not value.args:
            if op == "constant":
                return _literal(attribute, value.dtype)
            return {"size": str(attribute), "column": "counting_from(column)"}.get(op, op)
        args = [(self._scalar if value.columns is None else self._wide)(arg) for arg in value.args]
        operands = [self.text[arg] for arg in value.args]
        if op == "cast":
            from_truth = value.args[0].dtype == torch.bool
            return f"convert<{_TYPES[value.dtype]}>({f'{operands[0]} & 1' if from_truth else args[0]})"
        if op == "narrow":
            return f"rounded<{_TYPES[attribute]}>({args[0]})"
        if value.args[0].op == "constant" and value.args[0].dtype == torch.int64:
            operands[0] = args[0]
        if op in ("neg", "not"):
            return f"{'-' if op == 'neg' else '~'}{operands[0]}"
        if op in INFIX and op not in COMPARISONS:
            return f" {INFIX[op]} ".join(operands)
        return f"{op}({', '.join(args)})"

    def load(self, value: Value) -> None:
        (base, *masks), stride = value.args, value.attribute.stride
        buffer = f"in{value.attribute.input}"
        if any(arg.columns is not None for arg in value.args):
            offsets = self._wide(base)
            if stride:
                offsets = f"{offsets} + counting_from(column) * {stride}"
            wanted = self._wide(masks[0]) if masks else "wide(-1)"
            return self.assign(value, f"gather({buffer}, {offsets}, {wanted}, count)")
        address = self._address(buffer, base)
        if stride == 0:
            text, nothing = f"read({address})", "0"
        else:
            strided = f"read_strided({address} + column * {stride}, {stride}, count)"
            text = f"read({address} + column, count)" if stride == 1 else strided
            nothing = f"Lanes<{_TYPES[value.dtype]}>{{}}"
        self.assign(value, f"{self.text[masks[0]]} ? {text} : {nothing}" if masks else text)

    def fold(self, value: Value) -> None:
        name, start = self.name(value), self._identity(value)
        self.line(f"auto {name} = {start if value.columns is None else f'wide({start})'};")
        with self.block(f"for (int64_t step = 0; step < {value.attribute.extent}; ++step)"):
            self.write(value.args, in_fold=True)
            term = (self._scalar if value.columns is None else self._wide)(value.args[0])
            self.line(f"{name} = {value.attribute.combine}({name}, {term});")
        self.text[value] = name


def _literal(number: float, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return "-1" if number else "0"
    if not dtype.is_floating_point:
        return f"{number + 1} - 1" if number == torch.iinfo(dtype).min else str(number)
    if math.isfinite(number):
        return f"{float(number):.9}f" if dtype == torch.float32 else repr(float(number))
    text = "not_a_number" if math.isnan(number) else "infinity" if number > 0 else "-infinity"
    return text if dtype == torch.float32 else f"double({text})"
