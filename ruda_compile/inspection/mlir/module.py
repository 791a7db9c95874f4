"""Joins a step's regions and collectives into one MLIR module for each phase."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.compiler.plan import Plan, default_modes
from ruda_compile.inspection.mlir.building import is_collective
from ruda_compile.inspection.mlir.plain import PlainStep
from ruda_compile.inspection.mlir.regions import LoweringError, Region, lower, require_torch_mlir, run_passes
from ruda_compile.ir.graph import identifier
from ruda_compile.ir.listing import comment, target_name
from ruda_compile.ir.specs import arguments, spec_of

# Each dtype in the torch dialect, and in the lowered ones.
_ELEMENTS = {
    torch.bool: ("i1", "i1"),
    torch.uint8: ("ui8", "i8"),
    **{getattr(torch, f"int{bits}"): (f"si{bits}", f"i{bits}") for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"float{bits}"): (f"f{bits}", f"f{bits}") for bits in (16, 32, 64)},
    torch.bfloat16: ("bf16", "bf16"),
    torch.float8_e4m3fn: ("f8E4M3FN", "f8E4M3FN"),
    torch.float8_e5m2: ("f8E5M2", "f8E5M2"),
    torch.complex64: ("complex<f32>", "complex<f32>"),
}


class Exported(NamedTuple):
    """`files` is `{name: text}`. The `unlowered` operators have no lowering, and are only declared."""

    files: dict[str, str]
    unlowered: list[str]


def export(plan: Plan, dialect: str) -> Exported:
    """The step just before fusion, on the fullest rank at the plan's sizes, with tokens spread evenly."""
    require_torch_mlir()
    with default_modes():
        plain = PlainStep(plan.step_after(plan.pass_names[-2]), plan.sizes)
        writers = [
            _Writer(plain, phase, dialect) for phase in ("forward", "backward") if plain.results[phase]
        ]
        files = {f"{writer.phase}.mlir": writer.text() for writer in writers}
    for text in files.values():
        run_passes(text, "")  # which verifies it
    return Exported(files, sorted({name for writer in writers for name in writer.unlowered}))


class _Writer:
    def __init__(self, plain: PlainStep, phase: str, dialect: str) -> None:
        self.plain, self.phase, self.dialect = plain, phase, dialect
        self.kept = set(plain.results[phase].values())
        self.unlowered: set[str] = set()
        self._definitions: list[str] = []
        self._functions: dict[str, str | None] = {}
        self._counts: Counter[str] = Counter()

    def text(self) -> str:
        nodes = [node for node in self.plain.graph.nodes if node.meta.get("phase") == self.phase]
        whole, results = Region(nodes, self.kept), self.plain.results[self.phase]
        body = []
        for apart, run in groupby(nodes, _stands_apart):
            for part in [[node] for node in run] if apart else [list(run)]:
                body += self._statements(Region(part, self.kept))
        saved = [node for node in whole.outputs if node not in self.kept]
        inputs = [*whole.inputs, *(node for node in results.values() if node.op == "placeholder")]
        outputs = [*results.values(), *saved]
        lines = [
            f"// The {self.phase} of one micro-batch on one rank, in the {self.dialect} dialect. It returns:",
            *(f"//   {'the gradient of ' * (self.phase == 'backward')}{comment(name)}" for name in results),
            *(
                [f"//   and {len(saved)} tensors that the backward takes under the same names"]
                if saved
                else []
            ),
            f"func.func @{self.phase}(",
            ",\n".join(f"    %{node.name}: {self._type(node)}" for node in dict.fromkeys(inputs)),
            f") -> ({self._types(outputs)}) {{",
            *(f"  {line}" for line in (*_shardings(dict.fromkeys(inputs)), *body)),
            f"  return {_names(outputs)} : {self._types(outputs)}",
            "}",
        ]
        return "\n\n".join(["\n".join(lines), *self._definitions]) + "\n"

    def _statements(self, region: Region) -> list[str]:
        """A region that does not lower is halved, until the operators at fault stand alone."""
        first = region.nodes[0]
        if not region.outputs and not is_collective(first):
            return []
        if first.target is ops.constant and not (tensor := arguments(first)[0].tensor).is_meta:
            return [f"%{first.name} = {self._constant(first, tensor)}"]
        if is_collective(first) and not region.outputs:
            region.outputs = [first]
        key = region.key() if first.target is not ops.constant else first.name
        if key not in self._functions:
            self._functions[key] = self._define(region)
        if (name := self._functions[key]) is None:
            calls = region.calls()
            halves = calls[: len(calls) // 2], calls[len(calls) // 2 :]
            parts = (Region([node for call in half for node in call], self.kept) for half in halves)
            return [line for part in parts for line in self._statements(part)]
        call = f"func.call @{name}({_names(region.inputs)}) : {self._signature(region)}"
        reasons = [f"// Because {comment(first.meta['why'])}."] if first.meta.get("why") else []
        return [*reasons, *_shardings(region.outputs), f"{_names(region.outputs)} = {call}"]

    def _define(self, region: Region) -> str | None:
        first = region.nodes[0]
        stem = identifier(getattr(first.target, "__name__", "").split(".")[0])
        if not _stands_apart(first) or (is_collective(first) and self.dialect == "torch"):
            name = self._fresh(stem if is_collective(first) else "region")
            try:
                self._definitions.append(
                    lower(region.run, [*map(spec_of, region.inputs)], name, self.dialect)
                )
                return name
            except LoweringError:
                if len(region.calls()) > 1:
                    return None
                self.unlowered.add(target_name(first.target))
        name, options = self._fresh(stem), fx.map_arg(first.args, lambda node: "%")
        self._definitions.append(
            f"// {comment(f'{target_name(first.target)}{options}')}\n"
            f"func.func private @{name}{self._signature(region)}"
        )
        return name

    def _fresh(self, stem: str) -> str:
        self._counts[stem] += 1
        return f"{stem}_{self._counts[stem]}"

    def _constant(self, node: fx.Node, tensor: torch.Tensor) -> str:
        if tensor.dtype == torch.bool or not tensor.numel():
            values = str(tensor.tolist()).lower() if tensor.numel() else ""
        else:
            values = (
                f'"0x{tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes().hex()}"'
            )
        literal = f"dense<{values}> : {self._type(node, builtin=True)}"
        if self.dialect == "torch":
            return f"torch.vtensor.literal({literal}) : {self._type(node)}"
        return f"{'arith' if self.dialect == 'linalg' else 'stablehlo'}.constant {literal}"

    def _signature(self, region: Region) -> str:
        return f"({self._types(region.inputs)}) -> ({self._types(region.outputs)})"

    def _types(self, nodes: Sequence[fx.Node]) -> str:
        return ", ".join(map(self._type, nodes))

    def _type(self, node: fx.Node, builtin: bool = False) -> str:
        shape, dtype = [*map(str, spec_of(node).shape)], spec_of(node).dtype
        signed = self.dialect == "torch" or (self.dialect == "stablehlo" and dtype == torch.uint8)
        element = _ELEMENTS[dtype][not signed]
        if self.dialect == "torch" and not builtin:
            return f"!torch.vtensor<[{','.join(shape)}],{element}>"
        return f"tensor<{'x'.join([*shape, element])}>"


def _stands_apart(node: fx.Node) -> bool:
    """What the runtime provides, and no region computes."""
    return is_collective(node) or node.target in (ops.draw_seed, ops.constant)


def _shardings(nodes: Iterable[fx.Node]) -> list[str]:
    return [f"// %{node.name} is {spec_of(node)}" for node in nodes if spec_of(node).sharding]


def _names(nodes: Iterable[fx.Node]) -> str:
    return ", ".join(f"%{node.name}" for node in nodes)
