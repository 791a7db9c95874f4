"""Writes a step as plain Python that calls kernels and collectives."""

import keyword
import operator
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.errors import GraphError
from ruda_compile.ir.function import Function
from ruda_compile.ir.graph import identifier, label_of, symbols_of
from ruda_compile.ir.kernel import Kernel
from ruda_compile.ir.sizes import Expr, symbol_name
from ruda_compile.ir.specs import arguments, tensor_specs
from ruda_compile.ir.step import Step
from ruda_compile.kernels.library import KernelLibrary
from ruda_compile.ops.collectives import ROUTING_SYMBOLS
from ruda_compile.support.torch_private import OpOverload, schema_of
from ruda_compile.toolchain.render import render

aten = torch.ops.aten

_VIEWS: dict[Any, str] = {
    aten.view.default: "reshape",
    aten.permute.default: "permute",
    aten.expand.default: "expand",
    aten.slice.Tensor: "",
}
_RESERVED = {
    "step",
    "kernels",
    "constants",
    "torch",
    "aten",
    "inf",
    "nan",
    "min",
    "max",
    "_",
    "inside",
    "profiled",
}
_LITERALS = (bool, int, float, complex, str, Expr, torch.dtype, torch.memory_format)
_LINE_WIDTH = 106
_UP_TO_COMMA = re.compile(r"""(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[^,'"])+(?:, ?)?""")


@dataclass
class HostProgram:
    """The text, and everything that it refers to."""

    step: Step
    text: str = ""
    kernels: dict[str, Kernel] = field(default_factory=dict)
    library_methods: set[str] = field(default_factory=set)
    constants: list[ops.Constant] = field(default_factory=list)


def generate_program(step: Step, target: str) -> HostProgram:
    """The entry functions keep their names: `prepare`, `forward` and `backward`."""
    program, names = HostProgram(step), _Names(_RESERVED)
    functions = {function: names.fresh(function.name) for function in step.entries}
    functions |= {
        function: names.fresh(function.name) for function in step.functions() if function not in functions
    }
    written = [_FunctionWriter(function, functions, program).write() for function in functions]
    program.text = render("host/program.py.j2", target=target, functions=written)
    return program


class _Names:
    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)
        self._counts: dict[str, int] = {}

    def fresh(self, wanted: str) -> str:
        stem = name = identifier(wanted)
        while name in self._taken or keyword.iskeyword(name):
            self._counts[stem] = self._counts.get(stem, 1) + 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name


class _FunctionWriter:
    """A view is written where it is used, and a variable is deleted after its last use."""

    def __init__(self, function: Function, functions: dict[Function, str], program: HostProgram) -> None:
        self.function, self.functions, self.program = function, functions, program
        nodes = function.graph.nodes
        self.symbols = symbols_of([(node.args, node.kwargs, node.meta.get("spec")) for node in nodes])
        self.symbols |= symbols_of([getattr(node.target, "chunking", None) for node in nodes])
        self.names = _Names({*_RESERVED, *functions.values(), *self.symbols})
        self.variables: dict[fx.Node, str] = {}
        self.statements: list[list[str]] = []
        self.last_use: dict[str, int] = {}
        self.unbound: set[str] = set(self.symbols)

    def write(self) -> dict[str, Any]:
        inputs = [(self._variable(node), node.meta["spec"]) for node in self.function.inputs]
        self.statements.append([line for node in self.function.inputs for line in self._bind_sizes(node)])
        module = ""
        for node in self.function.graph.nodes:
            if node.op != "call_function" or node.target is operator.getitem or node.target in _VIEWS:
                continue
            lines = []
            if node.meta.get("module", module) != module:
                module = node.meta["module"]
                lines.append(f"inside({module!a})")
            self.statements.append([*lines, *self._call(node)])
        results = self._text(self.function.outputs)
        for name, index in self.last_use.items():
            if index < len(self.statements):
                self._delete_after(max(index, 0), name)
        lookups = [f'{name} = step.sizes["{name}"]' for name in sorted(self.unbound)]
        body = [*lookups, *(line for statement in self.statements for line in statement), f"return {results}"]
        lines = [part for line in body for part in _wrapped(line)]
        return {"name": self.functions[self.function], "inputs": inputs, "lines": lines}

    def _delete_after(self, index: int, name: str) -> None:
        lines = self.statements[index]
        if lines and lines[-1].startswith("del "):
            lines[-1] += f", {name}"
        else:
            lines.append(f"del {name}")

    def _variable(self, node: fx.Node) -> str:
        self.variables[node] = name = self.names.fresh(label_of(node))
        self.last_use[name] = len(self.statements)
        return name

    def _bind_sizes(self, node: fx.Node) -> list[str]:
        """Symbols that only this function has, such as an expert layer's, are read off its tensors."""
        lines = []
        for dim, size in enumerate(getattr(node.meta["spec"], "shape", ())):
            if (name := symbol_name(size)) in self.unbound and name in ROUTING_SYMBOLS:
                self.unbound.discard(name)
                lines.append(f"{name} = {self.variables[node]}.shape[{dim}]")
        return lines

    def _results(self, node: fx.Node) -> tuple[list[str], list[str]]:
        """A variable for each result of a call with several, and the lines that read sizes off them."""
        names, lines = [], []
        for index, spec in enumerate(node.meta["spec"]):
            items = [user for user in node.users if user.args[1] == index]
            if isinstance(spec, Expr):
                self.unbound.discard(str(spec))
                names.append(str(spec))
                continue
            if not items and not isinstance(node.target, Kernel):
                names.append("_")
                continue
            item = items[0] if items else node
            names.append(self._variable(item))
            self.variables.update(dict.fromkeys(items, names[-1]))
            lines += self._bind_sizes(item) if items else []
        return names, lines

    def _call(self, node: fx.Node) -> list[str]:
        target, spec = node.target, node.meta["spec"]
        if isinstance(target, Kernel):
            return self._fused_call(node, target)
        call = self._expression(node)
        if target is ops.begin_segment:
            return [f"yield {call}"]
        if not isinstance(spec, tuple):
            contiguous = ".contiguous()" if isinstance(target, OpOverload) else ""
            return [f"{self._variable(node)} = {call}{contiguous}" if node.users else call]
        if isinstance(target, OpOverload):
            call = f"step.contiguous({call})"
        names, lines = self._results(node)
        if set(names) <= {"_"}:
            return [call]
        unpacked = ", ".join(names) if len(names) > 1 else f"({names[0]},)"
        return [f"{unpacked} = {call}", *lines, *(["del _"] if "_" in names else [])]

    def _fused_call(self, node: fx.Node, kernel: Kernel) -> list[str]:
        self.program.kernels[kernel.name] = kernel
        values = list(map(self._text, node.args))
        names, _ = self._results(node)
        specs = tensor_specs(node.meta["spec"])
        buffers = [
            f"{name} = step.empty({self._text(spec.shape)}, {spec.dtype})"
            for name, spec in zip(names, specs, strict=True)
        ]
        values[kernel.input_count : kernel.input_count] = names
        return [*buffers, f"kernels.{kernel.name}({', '.join(values)})"]

    def _expression(self, node: fx.Node) -> str:
        target, args = node.target, arguments(node)
        values = [
            *map(self._text, args),
            *(f"{key}={self._text(value)}" for key, value in node.kwargs.items()),
        ]
        if target is ops.class_range:
            self.program.library_methods.add("split_cross_entropy_rows")
        if target is ops.save:
            return f"[{', '.join(values)}]"
        if isinstance(target, Function):
            callee, values = self.functions[target], ["step", *values]
            if target.chunking is not None:
                callee, values = "step.in_chunks", [callee, self._text(tuple(target.chunking)), *values[1:]]
        elif target is aten.bmm.default:
            self.program.library_methods.add("bmm")
            callee = "kernels.bmm"
        elif isinstance(target, OpOverload):
            callee = str(target) if target.namespace == "aten" else f"torch.ops.{target}"
            if any(formal.name == "device" for formal in schema_of(target).arguments):
                values.append("device=step.device")
        elif hasattr(KernelLibrary, target.__name__):  # type: ignore[union-attr]
            self.program.library_methods.add(target.__name__)  # type: ignore[union-attr]
            callee = f"kernels.{target.__name__}"  # type: ignore[union-attr]
            if "overwrites" in node.meta:
                values.append(f"out={values[node.meta['overwrites']]}")
        else:
            callee = f"step.{target.__name__}"  # type: ignore[union-attr]
        return f"{callee}({', '.join(values)})"

    def _text(self, value: Any) -> str:
        if isinstance(value, fx.Node):
            if value.target in _VIEWS:
                return self._view(value)
            self.last_use[self.variables[value]] = len(self.statements)
            return self.variables[value]
        if isinstance(value, list):
            return f"[{', '.join(map(self._text, value))}]"
        if isinstance(value, tuple):
            return f"({', '.join(map(self._text, value))}{',' if len(value) == 1 else ''})"
        if isinstance(value, ops.Constant):
            self.program.constants.append(value)
            return f"constants[{len(self.program.constants) - 1}]"
        if value is None or isinstance(value, _LITERALS):
            return repr(value)
        raise GraphError(f"{self.function.name} has an argument that cannot be written as code: {value!r}.")

    def _view(self, node: fx.Node) -> str:
        source, *options = arguments(node)
        base = self._text(source)
        if node.target is aten.slice.Tensor:
            dim, start, end, stride = options
            return f"{base}[{':, ' * dim}{start}:{end}{'' if stride == 1 else f':{stride}'}]"
        if node.target is aten.permute.default and list(options[0]) == [1, 0]:
            return f"{base}.T"
        return f"{base}.{_VIEWS[node.target]}({', '.join(map(repr, options[0])) or '()'})"


def _wrapped(line: str) -> list[str]:
    """Break a long statement after commas, outside string literals."""
    if len(line) <= _LINE_WIDTH:
        return [line]
    line = re.sub(r"^del (.*)", r"del (\1)", re.sub(r"^(\w+(?:, \w+)+) = ", r"(\1) = ", line))
    lines = [""]
    for piece in _UP_TO_COMMA.findall(line):
        if lines[-1].strip() and len(lines[-1] + piece) > _LINE_WIDTH:
            lines.append("    ")
        lines[-1] += piece
    return [part.rstrip() for part in lines]
