"""Moves the making of attention's masks into the blocks that read them."""

from typing import Any

from torch import fx

from ruda_compile import ops
from ruda_compile.ir.function import Function
from ruda_compile.ir.graph import add_input, add_node, copy_function
from ruda_compile.ir.specs import arguments, spec_of
from ruda_compile.ir.step import Step

_PARTS = ("key_mask", "padding", "starts", "stops")


def make_masks_in_blocks(step: Step) -> None:
    """Afterwards a block that was given an `attention_mask` makes it from its padding and spans."""
    rebuilt: dict[Any, Function] = {}
    for call in list(step.forward.calls()):
        if masks := {at: arg for at, arg in enumerate(arguments(call)) if is_mask(arg)}:
            forms = {at: fx.map_arg(mask.args, lambda part: part.meta["spec"]) for at, mask in masks.items()}
            if (key := (call.target, repr(forms))) not in rebuilt:
                rebuilt[key] = _making(call.target, masks)  # type: ignore[arg-type]
            kept = [arg for at, arg in enumerate(call.args) if at not in masks]
            call.target = rebuilt[key]
            call.args = (*kept, *(part for mask in masks.values() for part in mask.args[3:] if part))


def is_mask(node: Any) -> bool:
    return getattr(node, "target", None) is ops.attention_mask


def _making(block: Function, masks: dict[int, fx.Node]) -> Function:
    function = copy_function(block)
    inputs, graph = function.inputs, function.graph
    for position, mask in masks.items():
        parts = [
            part and add_input(graph, name, spec_of(part))
            for name, part in zip(_PARTS, arguments(mask)[3:], strict=True)
        ]
        with graph.inserting_after(function.inputs[-1]):
            inside = add_node(graph, ops.attention_mask, (*mask.args[:3], *parts), spec_of(mask))
        inputs[position].replace_all_uses_with(inside)
        graph.erase_node(inputs[position])
    return function
