"""A step as text."""

import operator
from collections.abc import Callable
from typing import Any

from torch import fx

from ruda_compile.ir.function import Function
from ruda_compile.ir.kernel import Kernel
from ruda_compile.ir.step import Step

Notes = Callable[[fx.Node], list[str]]


def list_step(step: Step, notes: Notes | None = None) -> str:
    """`notes` gives lines of comment for a node, which are shown where they change."""
    return "\n".join(list_function(function, notes) for function in step.functions())


def list_function(function: Function, notes: Notes | None = None) -> str:
    inputs = "".join(f"\n    {node.name}: {node.meta['spec'] or 'object'}," for node in function.inputs)
    lines = [f"def {function.name}({inputs}\n):"]
    module, noted = None, None
    for node in function.graph.nodes:
        if node.op != "call_function":
            continue
        if node.meta.get("module", module) != module:
            module = node.meta["module"]
            lines.append(f"    # {comment(module) or function.name}")
        if notes and (own := notes(node)) and own != noted:
            noted = own
            lines += [f"    #   {comment(line)}" for line in own]
        values = [*map(repr, node.args), *(f"{key}={value!r}" for key, value in node.kwargs.items())]
        call = f"{target_name(node.target)}({', '.join(values)})"
        call = f"{node.args[0]}[{node.args[1]}]" if node.target is operator.getitem else call
        spec = node.meta["spec"]
        lines.append(
            f"    {node.name}{'' if spec is None or isinstance(spec, tuple) else f': {spec}'} = {call}"
        )
    return "\n".join([*lines, f"    return {', '.join(map(repr, function.outputs))}", ""])


def operator_names(step: Step) -> list[str]:
    """What the step calls, in order. A repeated block counts once, and all fused kernels have one name."""
    targets = (node.target for function in step.functions() for node in function.graph.nodes)
    return [
        "kernel"
        if isinstance(target, Kernel)
        else "call"
        if isinstance(target, Function)
        else target_name(target)
        for target in targets
        if callable(target) and target is not operator.getitem
    ]


def target_name(target: Any) -> str:
    is_named = isinstance(target, str) or hasattr(target, "overloadpacket") or hasattr(target, "reference")
    return str(target) if is_named else target.__name__


def comment(text: str) -> str:
    """Any text on one line of printable ASCII, so that it cannot leave a comment."""
    return text.encode("unicode_escape").decode("ascii")
