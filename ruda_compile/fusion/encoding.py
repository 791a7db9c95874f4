"""Turns an assembly into a `Kernel`: polynomials become integer operations, and names become numbers."""

from collections import defaultdict
from typing import NamedTuple

import torch

from ruda_compile.fusion.arrays import Array
from ruda_compile.fusion.assembly import Assembly
from ruda_compile.fusion.indexing import COLUMN, ROW, STEP, coefficient, variables_in, varies
from ruda_compile.fusion.statements import Statement
from ruda_compile.fusion.values import Builder
from ruda_compile.ir.kernel import Kernel
from ruda_compile.ir.loops import ELEMENTARY_FUNCTIONS, Access, Loop, Store, Value, post_order
from ruda_compile.ir.sizes import Atom, Monomial, Size, from_terms, symbol, terms_of

_REDUCTION_LABELS = {"add": "sum", "maximum": "max", "minimum": "min"}
_LABEL_WORDS = 3


class EncodedKernel(NamedTuple):
    kernel: Kernel
    inputs: list[Array]
    outputs: list[Statement]
    sizes: list[Size]


def encode(assembly: Assembly, gathered: dict[str, Value]) -> EncodedKernel:
    return _Encoder(assembly, gathered).encode()


class _Encoder:
    def __init__(self, assembly: Assembly, gathered: dict[str, Value]) -> None:
        self.assembly, self.gathered = assembly, gathered
        self.builder = Builder()
        self.new: dict[Value, Value] = {}
        self.inputs: dict[Array, int] = {}
        self.symbols: dict[Monomial, str] = {}
        self.polynomials: dict[Size, Value] = {}

    def encode(self) -> EncodedKernel:
        writes = self.assembly.writes
        rows = self._rename(self.assembly.rows)
        for value in post_order(write.value for write in writes):
            self.new[value] = self._value(value)
        outputs = list(dict.fromkeys(write.statement for write in writes))
        stores = tuple(
            Store(
                outputs.index(write.statement),
                self._polynomial(write.base),
                self._rename(write.length),
                self.new[write.value],
                summed=write.statement.form == "column",
            )
            for write in writes
        )
        shapes = tuple(tuple(map(self._rename, output.stored_shape)) for output in outputs)
        kernel = Kernel(
            label=_label(stores),
            input_dtypes=tuple(array.dtype for array in self.inputs),
            output_dtypes=tuple(output.array.dtype for output in outputs),
            output_shapes=shapes,
            size_count=len(self.symbols),
            rows=rows,
            stores=stores,
        )
        return EncodedKernel(kernel, list(self.inputs), outputs, [from_terms([(m, 1)]) for m in self.symbols])

    def _rename(self, size: Size) -> Size:
        """Each product of the graph's symbols becomes one of the kernel's. Constant factors stay visible."""
        return from_terms(
            ((self.symbols.setdefault(monomial, f"s{len(self.symbols)}"),) if monomial else (), scale)
            for monomial, scale in terms_of(size)
        )

    def _value(self, value: Value) -> Value:
        builder, args = self.builder, tuple(self.new[arg] for arg in value.args)
        match value.op:
            case "index":
                return self._polynomial(value.attribute)
            case "holds":
                positive = from_terms(term for term in terms_of(value.attribute) if term[1] > 0)
                return builder.apply(
                    "le", self._polynomial(positive - value.attribute), self._polynomial(positive)
                )
            case "read":
                return self._load(value, args[0])
            case "reduce" | "fold":
                loop = Loop(value.attribute.combine, self._rename(value.attribute.extent))
                return builder.make(value.op, value.dtype, args, loop)
            case "narrow" if (
                value.args[0].op == "read" and value.args[0].attribute.array.dtype == value.attribute
            ):
                return args[0]
        return builder.rebuild(value, args)

    def _load(self, read: Value, mask: Value) -> Value:
        array, (offset,) = read.attribute
        access = Access(self.inputs.setdefault(array, len(self.inputs)), 0, None)
        for name in variables_in(offset):
            stride = coefficient(offset, name) if name.startswith(COLUMN) else 0
            if isinstance(stride, int) and stride and not self._varies_in_row(offset - stride * symbol(name)):
                offset -= stride * symbol(name)
                access = Access(access.input, stride, self._rename(self.assembly.ranges.extents[name]))
        args = (self._polynomial(offset),) if mask is self.builder.true else (self._polynomial(offset), mask)
        return self.builder.make("load", read.dtype, args, access)

    def _varies_in_row(self, size: Size) -> bool:
        return any(
            name.startswith(COLUMN)
            or (name in self.gathered and self.new[self.gathered[name]].columns is not None)
            for name in variables_in(size)
        )

    def _polynomial(self, size: Size) -> Value:
        if size not in self.polynomials:
            self.polynomials[size] = self._sum_of_terms(size)
        return self.polynomials[size]

    def _sum_of_terms(self, size: Size) -> Value:
        builder = self.builder
        if not variables_in(size):
            fixed = self._rename(size)
            return (
                builder.index(fixed)
                if isinstance(fixed, int)
                else builder.make("size", torch.int64, (), fixed)
            )
        scales: dict[Monomial, list[tuple[Monomial, int]]] = defaultdict(list)
        for monomial, scale in terms_of(size):
            scales[tuple(filter(varies, monomial))].append(
                (tuple(a for a in monomial if not varies(a)), scale)
            )
        terms = []
        for variables in sorted(scales, key=lambda variables: (not variables, str(variables))):
            factor = from_terms(scales[variables])
            is_negative = terms_of(factor)[0][1] < 0
            term = self._polynomial(-factor if is_negative else factor)
            for atom in variables:
                term = builder.apply("mul", self._atom(atom), term)
            terms.append((term, is_negative))
        # What the row decides comes first, so that it is added outside the column loop.
        terms.sort(key=lambda term: (term[0].in_fold, term[0].columns is not None, term[1]))
        total = builder.apply("neg", terms[0][0]) if terms[0][1] else terms[0][0]
        for term, is_negative in terms[1:]:
            total = builder.apply("sub" if is_negative else "add", total, term)
        return total

    def _atom(self, atom: Atom) -> Value:
        builder = self.builder
        if isinstance(atom, str):
            if atom.startswith(COLUMN):
                return builder.make(
                    "column", torch.int64, (), self._rename(self.assembly.ranges.extents[atom])
                )
            if atom in (ROW, STEP):
                return builder.make("row" if atom == ROW else "step", torch.int64)
            return self.new[self.gathered[atom]]
        numerator, divisor = self._polynomial(atom.left), self._polynomial(atom.right)
        if not isinstance(atom.right, int):
            # The size of a tensor that is masked off, or never looped over, may be 0.
            divisor = builder.apply("maximum", divisor, builder.index(1))
        if self.assembly.ranges.is_nonnegative(atom.left):
            return builder.apply("quotient", numerator, divisor)
        # The floor of a negative x is ~(~x / d).
        sign = builder.apply("shift_right", numerator, builder.index(63))
        return builder.apply(
            "xor", builder.apply("quotient", builder.apply("xor", numerator, sign), divisor), sign
        )


def _label(stores: tuple[Store, ...]) -> str:
    """The operations that say most about the kernel."""
    values = post_order(store.value for store in stores)
    words = [_REDUCTION_LABELS[value.attribute.combine] for value in values if value.op in ("reduce", "fold")]
    words += [value.op for value in values if value.op in ELEMENTARY_FUNCTIONS or value.op == "uniform"]
    words += ["colsum" for store in stores if store.summed]
    plain = (
        value for value in values if value.dtype.is_floating_point and value.args and value.attribute is None
    )
    words += [value.op for value in plain]
    fallback = "copy" if any(value.op == "load" for value in values) else "fill"
    return "_".join(list(dict.fromkeys(words))[:_LABEL_WORDS]) or fallback
