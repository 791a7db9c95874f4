"""Makes a graph say which of the modules that eager may skip it has reached.

A gradient of zero does not tell: an expert that only padding reaches has one too, and eager still updates it.
"""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.capture.skipped_work import skips_of
from ruda_compile.ir.function import Function
from ruda_compile.ir.graph import add_input, add_node
from ruda_compile.ir.specs import TensorSpec, arguments, spec_of
from ruda_compile.ir.step import Step
from ruda_compile.ops.selections import coordinate
from ruda_compile.tracing.selections import selections_in

Use = tuple[fx.Node | None, Function, Mapping[fx.Node, str]]


def record_reach(step: Step, uses: Sequence[Use]) -> None:
    """`uses` has each call of a block, and the step itself, with the full names of the parameters."""
    module_of = {name: module for module in step.skippable for name in module}
    numbers = {name: number for number, name in enumerate(sorted(step.layout.parameters))}
    for function in dict.fromkeys(function for _, function, _ in uses):
        calls = [(call, names) for call, callee, names in uses if callee is function]
        known = [own for own in function.inputs if all(names.get(own) in module_of for _, names in calls)]
        found = {(module_of[calls[0][1][own]], mask): own for own in known for mask in _masks(function, own)}
        if not found:
            continue
        spec, masks = TensorSpec((len(found),), torch.int64), [mask for _, mask in found]
        for call, names in calls:
            holder = ops.Constant(torch.tensor([numbers[names[own]] for own in found.values()], device="cpu"))
            with step.forward.graph.inserting_before(call or function.graph.output_node()):
                parameters = add_node(step.forward.graph, ops.constant, (holder,), spec)
            if call is not None:
                call.args = (*call.args, parameters)
        if function is not step.forward:
            parameters = add_input(function.graph, "skippable", spec)
        with function.graph.inserting_before(function.graph.output_node()):
            add_node(function.graph, ops.record_reach, (parameters, *masks), None, like=masks[0])


def _masks(function: Function, parameter: fx.Node) -> Iterable[fx.Node]:
    """Those that select the rows which meet `parameter`. If none does, the condition that was tested last."""
    selections, seen, pending = set[str](), {parameter}, [parameter]
    while pending:
        node = pending.pop()
        selections |= (own := selections_in(node.meta.get("spec")))
        if not own and not isinstance(node.target, Function) and (node is parameter or _is_weight(node)):
            pending += [user for user in node.users if user not in seen]
            seen.update(node.users)
    coordinates = function.graph.find_nodes(op="call_function", target=coordinate)
    masks = [arguments(node)[0] for node in coordinates if str(node.args[1]) in selections]
    readers = [own for own in parameter.users if not isinstance(own.target, Function)]
    if readers and not masks:
        tested = [arguments(node)[0] for node in skips_of(function) if node < min(readers)]
        masks = [own for own in tested[-1:] if spec_of(own).numel == 1]
    return [mask for mask in masks if not selections_in(spec_of(mask))]


def _is_weight(node: fx.Node) -> bool:
    """Whether it only rearranges or casts its one operand."""
    return len(node.all_input_nodes) == 1
