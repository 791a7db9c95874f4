"""Removes from a captured step the sizes that count selected rows; see `tracing.selections`."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import fx

from ruda_compile.capture.expert_loops import group, loops_in
from ruda_compile.capture.masked_rows import run_under_masks
from ruda_compile.capture.ownership import with_loops
from ruda_compile.capture.reach import record_reach
from ruda_compile.capture.skipped_work import check_skipped_work, skipped_modules, skips_of
from ruda_compile.ir.function import Function
from ruda_compile.ir.graph import add_node, copy_function, may_need_gradient
from ruda_compile.ir.layout import ExpertLoop, Layout
from ruda_compile.ir.simplify import simplify
from ruda_compile.ir.specs import arguments, spec_of
from ruda_compile.ir.step import Step, input_of, is_parameter
from ruda_compile.ops.selections import coordinate
from ruda_compile.tracing.selections import skipping

Names = dict[fx.Node, str]


def resolve_selections(step: Step, trace_again: Callable[[], Step]) -> None:
    """Afterwards each loop over experts is an expert layer, and other selected rows run under their masks.

    The first graph settles which parameters are experts.
    """
    functions = step.functions()
    _drop_idle_detaches(step)
    if any(map(skips_of, functions)):
        token = skipping.set(True)
        try:
            _drop_idle_detaches(skipped := trace_again())
            check_skipped_work(step, skipped)
            step.skippable += skipped_modules(step, skipped)
        finally:
            skipping.reset(token)
        if step.results is None:
            record_reach(step, list(_uses(step)))
        for function in functions:
            for node in skips_of(function):
                function.graph.erase_node(node)
            simplify(function)
    if step.layout.loops is None:
        step.layout = with_loops(step.layout, _loops_of(step))
    if step.layout.loops:
        _group_loops(step)
    for function in step.functions():
        run_under_masks(function)


def _drop_idle_detaches(step: Step) -> None:
    """Where nothing is trained, the recorder leaves one after each write, which would hide a loop."""
    for function in step.functions():
        graph = function.graph
        if skips_of(function) or graph.find_nodes(op="call_function", target=coordinate):
            for node in graph.find_nodes(op="call_function", target=torch.ops.aten.detach.default):
                if not may_need_gradient(source := arguments(node)[0]):
                    node.replace_all_uses_with(source)
            simplify(function)


def _uses(step: Step) -> Iterator[tuple[fx.Node | None, Function, Names]]:
    """Each call of a block, and then the step itself, with the full names of the parameters."""
    names = {node: getattr(input_of(node), "key", "") for node in step.forward.inputs if is_parameter(node)}
    for call in list(step.forward.calls()):
        callee: Any = call.target
        yield (
            call,
            callee,
            {
                own: names[arg]
                for own, arg in zip(callee.inputs, arguments(call), strict=True)
                if arg in names
            },
        )
    yield None, step.forward, names


def _loops_of(step: Step) -> tuple[ExpertLoop, ...]:
    """Those whose parameters nothing else reads."""
    found = {own: [loop for loop in loops_in(own) if loop.reads_alone()] for own in step.functions()}
    loops: Counter[ExpertLoop] = Counter()
    readers: Counter[str] = Counter()
    for _, function, names in _uses(step):
        for loop in found[function]:
            loops.update(
                [loop.named(names)] if all(own in names for role in loop.parameters for own in role) else []
            )
        readers.update(
            name
            for node, name in names.items()
            if not all(isinstance(own.target, Function) for own in node.users)
        )
    return tuple(loop for loop, uses in loops.items() if all(readers[name] == uses for name in loop.names))


def _group_loops(step: Step) -> None:
    """Blocks that shared a function go on sharing one where their experts have the same owners."""
    infos, copies = step.layout.parameters, dict[Any, Function]()
    for call, function, names in _uses(step):
        key = function, tuple(infos[name].looped and infos[name].spec for name in names.values())
        if call is None:
            _group_in(function, names, step.layout)
        elif key not in copies:
            copies[key] = twin = copy_function(function)
            pairs = zip(function.inputs, twin.inputs, strict=True)
            _group_in(twin, {new: names[old] for old, new in pairs if old in names}, step.layout)
        if call is not None:
            call.target = copies[key]


def _group_in(function: Function, names: Mapping[fx.Node, str], layout: Layout) -> None:
    owned = {node: layout.parameters[name] for node, name in names.items() if layout.parameters[name].looped}
    loops = [
        loop for loop in loops_in(function) if all(own in owned for role in loop.parameters for own in role)
    ]
    graph, first = function.graph, next(node for node in function.graph.nodes if node.op != "placeholder")
    for node, info in owned.items():
        # Whatever else reads it sees it in the model's shape, which takes a rank that has all the experts.
        with graph.inserting_before(first):
            whole = add_node(
                graph, torch.ops.aten.view.default, (node, list(spec_of(node).shape)), spec_of(node)
            )
        for user in [own for own in node.users if own is not whole and not isinstance(own.target, Function)]:
            user.replace_input_with(node, whole)
        node.meta["spec"] = info.spec
    for loop in reversed(loops):
        if (named := loop.named(names)) in (layout.loops or ()):
            group(loop, layout.bucket_of[named.names[0]], names)
    simplify(function)
