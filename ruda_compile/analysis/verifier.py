"""The IR verifier: checks the invariants that every pass must keep."""

import operator
from collections import Counter
from typing import Any

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.analysis.costs import is_expert_layer
from ruda_compile.analysis.deadlock import verify_no_deadlock
from ruda_compile.analysis.sharding_rules import operands_of, results_of
from ruda_compile.analysis.strategies import Strategies, Strategy, strategies_on
from ruda_compile.errors import GraphError
from ruda_compile.ir.function import Function
from ruda_compile.ir.graph import symbols_of
from ruda_compile.ir.listing import target_name
from ruda_compile.ir.sharding import TENSOR, Placement, in_words
from ruda_compile.ir.specs import TensorSpec, arguments, spec_of
from ruda_compile.ir.step import Step

aten = torch.ops.aten


def verify(step: Step, after: str) -> None:
    """Raise `GraphError` unless shapes agree, each collective ends, and no gradient is lost."""
    for function in step.functions():
        seen: set[fx.Node] = set()
        for node in function.graph.nodes:
            fault = "reads a value before it is made" if set(node.all_input_nodes) - seen else _fault(node)
            if fault:
                raise GraphError(f"After pass {after}, {node.name} in {function.name} {fault}.")
            seen.add(node)
    verify_no_deadlock(step, after)
    if step.backward is not None and len(step.backward.outputs) == len(step.differentiated_inputs):
        reductions = (
            node for node in step.backward.graph.nodes if node.target in (ops.reduce_scatter, ops.reduce_rows)
        )
        reduced = Counter(name for node in reductions for name in arguments(node)[1])
        for name in sorted({*reduced, *step.differentiated}):
            if reduced[name] != (name in step.differentiated):
                raise GraphError(
                    f"After pass {after}, the gradient of {name} is reduced {reduced[name]} times."
                )


def verify_shardings(step: Step, after: str, axis: str = TENSOR) -> None:
    """For a step with its reshards and still with full shapes: each node runs as its rule allows."""
    strategies = strategies_on(step.layout.mesh, axis)
    for function in step.functions():
        for node in function.graph.nodes:
            if node.op == "call_function" and (fault := _sharding_fault(node, strategies, axis)):
                raise GraphError(f"After pass {after}, {node.name} in {function.name} {fault}.")


def _sharding_fault(node: fx.Node, strategies: Strategies, axis: str) -> str | None:
    def placements(values: Any) -> tuple[Placement, ...]:
        specs = (value.meta["spec"] if isinstance(value, fx.Node) else value for value in values)
        return tuple(spec.on(axis) if isinstance(spec, TensorSpec) else None for spec in specs)

    found = Strategy(placements(operands_of(node)), placements(results_of(node)))
    if isinstance(node.target, Function):
        allowed = found == (placements(node.target.inputs), placements(node.target.outputs))
        allowed = allowed or (axis != TENSOR and is_expert_layer(node.target))
    elif node.target is ops.reshard and axis != TENSOR:
        # Its ranks own different experts.
        allowed = spec_of(node).on("expert") is None
    elif node.target is operator.getitem:
        allowed = found.results == placements([_expected_spec(node.target, arguments(node))])
    else:
        allowed = node.target in (ops.reshard, ops.save, ops.restore) or strategies.allows(node, found)
    given, returned = (", ".join(map(in_words, side)) for side in found)
    return None if allowed else f"takes ({given}) to ({returned}) on the {axis} axis, which no rule allows"


def _fault(node: fx.Node) -> str | None:
    if node.op == "output":
        return None
    if "spec" not in node.meta:
        return "has no shape"
    args, spec = arguments(node), node.meta["spec"]
    if node.target in ops.STARTS and [user.target for user in node.users] != [ops.wait]:
        return f"starts {target_name(node.target)} but is not awaited exactly once"
    if isinstance(node.target, Function):
        given = [arg.meta["spec"] for arg in args]
        expected = [own.meta["spec"] for own in node.target.inputs]
        returned = [output.meta["spec"] for output in node.target.outputs]
        if not _agree(given, expected) or not _agree(spec, returned):
            return f"maps {given} to {list(spec)}, but {node.target.name} maps {expected} to {returned}"
    expected = _expected_spec(node.target, args)
    if expected is not None and expected != spec:
        return f"is marked {spec} but gives {expected}"
    # Symbolic sizes may be equal only under the trace's guards.
    is_fixed_view = node.target is aten.view.default and not symbols_of((spec, spec_of(args[0])))
    if is_fixed_view and spec_of(args[0]).numel != spec.numel:
        return f"reshapes {spec_of(args[0])} to {spec}"
    return None


def _expected_spec(target: Any, args: tuple[Any, ...]) -> Any:
    if target is operator.getitem:
        return args[0].meta["spec"][args[1]]
    if target is aten.permute.default:
        return TensorSpec(tuple(spec_of(args[0]).shape[dim] for dim in args[1]), spec_of(args[0]).dtype)
    if target is ops.matmul:
        return TensorSpec((spec_of(args[0]).shape[0], spec_of(args[1]).shape[1]), args[3])
    return None


def _agree(ours: Any, theirs: Any) -> bool:
    """A callee may have symbols of its own, so only dtypes, ranks and constant sizes are compared."""

    def outline(spec: Any) -> Any:
        if not isinstance(spec, TensorSpec):
            return spec
        return spec.dtype, [size if isinstance(size, int) else None for size in spec.shape]

    return list(map(outline, ours)) == list(map(outline, theirs))
