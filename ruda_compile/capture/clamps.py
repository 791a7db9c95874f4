"""Lets a forward clamp a parameter in place, as Gemma 3n does. The runtime clamps the shards first."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from ruda_compile.errors import UnsupportedError
from ruda_compile.ir.function import Function
from ruda_compile.ir.graph import remove_dead_nodes, where
from ruda_compile.ir.specs import arguments
from ruda_compile.ir.step import Clamp, Step, input_of, is_parameter
from ruda_compile.ops.base import effect
from ruda_compile.support.torch_private import FakeTensor
from ruda_compile.tracing.recorder import Recorder

aten = torch.ops.aten

_CLAMPS = (Tensor.clamp_, Tensor.clip_, torch.clamp_, torch.clip_)


@effect
def _clamps(parameter: Tensor, low: float | None, high: float | None) -> None:
    """Marks the place, until `take_clamps`."""


class Clamping(TorchFunctionMode):
    def __init__(self, recorder: Callable[[], Recorder]) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _CLAMPS and args and isinstance(args[0], FakeTensor) and self._recorder().is_recording:
            given = dict(zip(("min", "max"), args[1:], strict=False)) | (kwargs or {})
            bounds = given.get("min"), given.get("max")
            is_constant = all(own is None or type(own) in (int, float) for own in bounds)
            if is_constant and is_parameter(_undetached(self._recorder().node_of(args[0]))):
                _clamps(args[0], *bounds)
                return args[0]
        return func(*args, **(kwargs or {}))


def take_clamps(step: Step) -> None:
    """Afterwards they are in `step.clamps`, and not in the graphs."""
    names = {node: getattr(input_of(node), "key", "") for node in step.forward.inputs if is_parameter(node)}
    used: set[str] = set()
    for name, node in _uses(step.forward, names):
        if node.target is _clamps and (clamp := Clamp(name, *arguments(node)[1:])) not in step.clamps:
            if name in used:
                raise UnsupportedError(
                    f"The forward changes parameter {name} {where(node)} after it has used it. Clamp it "
                    "once, before its first use."
                )
            step.clamps.append(clamp)
        used.add(name)
    for function in step.functions() if step.clamps else ():
        for node in function.graph.find_nodes(op="call_function", target=_clamps):
            function.graph.erase_node(node)
        remove_dead_nodes(function.graph)


def _uses(function: Function, names: Mapping[fx.Node, str]) -> Iterator[tuple[str, fx.Node]]:
    """Each node that reads a parameter, in order, with that parameter's name."""
    for node in function.graph.nodes:
        if isinstance(node.target, Function):
            pairs = zip(node.target.inputs, node.args, strict=True)
            yield from _uses(node.target, {own: names[arg] for own, arg in pairs if arg in names})
        elif node.target is not aten.detach.default:
            yield from ((names[own], node) for own in map(_undetached, node.all_input_nodes) if own in names)


def _undetached(node: fx.Node) -> fx.Node:
    return _undetached(arguments(node)[0]) if node.target is aten.detach.default else node
