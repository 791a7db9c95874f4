"""Whether two steps compute the same, node by node."""

import hashlib
import re
from typing import Any

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.ir.function import Function
from ruda_compile.ir.listing import target_name
from ruda_compile.ir.specs import arguments
from ruda_compile.ir.step import Step

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")  # of an object that an autograd function is given


def are_same(first: Step, second: Step) -> bool:
    (ours, our_constants), (theirs, their_constants) = _outline(first), _outline(second)
    return ours == theirs and all(
        own.is_meta or torch.allclose(own, other, 0, 0, equal_nan=True)
        for own, other in zip(our_constants, their_constants, strict=True)
    )


def step_digest(step: Step) -> str:
    """Equal in any two processes whose steps are the same."""
    outline, constants = _outline(step)
    digest = hashlib.sha256(outline.encode())
    for constant in (each for each in constants if not each.is_meta):
        flat = constant.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
        digest.update(flat.view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _outline(step: Step) -> tuple[str, list[torch.Tensor]]:
    """Values are numbered, since their names follow what was traced and dropped again."""
    lines, constants, numbers = [], [], dict[Any, int]()

    def number(value: Any) -> Any:
        if isinstance(value, Function) and value not in numbers:
            numbers[value] = len(numbers)
            for node in value.graph.nodes:
                add(node)
        return f"%{numbers[value]}" if isinstance(value, fx.Node | Function) else value

    def add(node: fx.Node) -> None:
        target = number(node.target) if isinstance(node.target, Function) else node.op
        target = target_name(node.target) if target == "call_function" else target
        lines.append(
            repr((target, fx.node.map_aggregate((node.args, node.kwargs), number), node.meta.get("spec")))
        )
        numbers[node] = len(numbers)
        if node.target is ops.constant:
            constants.append(arguments(node)[0].tensor)

    number(step.forward)
    number(step.backward)
    return _ADDRESS.sub("", "\n".join([*lines, *step.updated_buffers])), constants
