"""Finds how each buffer that the forward updates can get the value that one process would give it."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from ruda_compile.analysis.sample_dependence import LINEAR, Scope, counts_samples, influences, sample_scopes
from ruda_compile.analysis.sample_order import check_sample_order
from ruda_compile.errors import UnsupportedError
from ruda_compile.ir.function import Function
from ruda_compile.ir.graph import symbols_of, where
from ruda_compile.ir.sizes import Expr
from ruda_compile.ir.specs import arguments, spec_of
from ruda_compile.ir.step import Input, Step, input_of
from ruda_compile.ops.step_samples import COMPLETED

aten = torch.ops.aten

_SAME_VALUES = {aten.view, aten.clone, aten.detach}
# These add their last operand's entries to their first.
_SCATTERS = {aten.scatter_add, aten.index_add, aten.index_put}


def complete_buffers(step: Step) -> None:
    """Afterwards each updated buffer is among `step.summed_buffers` or `step.shared_buffers`.

    An inference step with a fixed batch size may keep state for each, so it stays the rank's own.
    """
    if not step.updated_buffers:
        return
    if step.results is not None and "batch" not in step.batch_symbols:
        if step.layout.mesh.model_ranks > 1:
            raise UnsupportedError(
                f"The forward keeps state for its own samples in {step.updated_buffers[0]}, but the ranks "
                "of a model-parallel group run each other's batches. Pass that state as an argument, or "
                "leave the tensor, context and pipeline axes out."
            )
        return
    for name, update, kind in _kinds(step):
        if kind not in ("shared", "summed"):
            raise _refusal(name, update, kind)
        (step.shared_buffers if kind == "shared" else step.summed_buffers).append(name)


def unsummed_updates(step: Step) -> list[fx.Node]:
    """The new values that follow the samples, and that the runtime cannot add up after the step."""
    return [update for _, update, kind in _kinds(step) if kind not in ("shared", "summed")]


def _kinds(step: Step) -> Iterator[tuple[str, fx.Node, str]]:
    """Each buffer and its new value, with "shared", "summed", or how it follows the samples otherwise."""
    outputs = step.forward.outputs
    updates = dict(
        zip(step.updated_buffers, outputs[len(outputs) - len(step.updated_buffers) :], strict=True)
    )
    for name, update in updates.items():
        buffer = next(node for node in step.forward.inputs if input_of(node) == Input("buffer", name))
        sums = _Sums(step.batch_symbols)
        if not sums.follows_samples(update):
            yield name, update, "shared"
        elif not sums.gains(update, buffer):
            yield name, update, "in another way than by adding a sum over them"
        elif buffer in influences([other for other in outputs if other is not update], {}):
            yield name, update, "and the same forward reads it"
        else:
            check_sample_order(step, [part for part in sums.summed if part.graph is step.forward.graph])
            yield name, update, "summed"


def _refusal(name: str, update: fx.Node, how: str) -> UnsupportedError:
    while (inner := _inside(update)) is not None:
        update = inner
    return UnsupportedError(
        f"The forward updates {name} from this rank's samples {where(update)} {how}, so its value would "
        "depend on how the batch is split over ranks. Add up sums and counts in buffers, and compute from "
        "them between steps."
    )


class _Sums:
    """`summed` collects the values whose samples are added up."""

    def __init__(self, samples: frozenset[str]) -> None:
        self._rows = samples
        self.summed: list[fx.Node] = []

    def follows_samples(self, value: Any) -> bool:
        if not isinstance(value, fx.Node):
            return bool(self._rows & symbols_of(value))
        nodes = (node for node in influences(value, {}, COMPLETED) if not isinstance(node.target, Function))
        return any(
            self._rows & symbols_of((node.meta["spec"], node.args))
            or ((inner := _inside(node)) is not None and self.follows_samples(inner))
            for node in nodes
        )

    def gains(self, node: Any, buffer: fx.Node) -> bool:
        """Whether `node` is `buffer` plus sums over samples."""
        if node is buffer:
            return True
        if not isinstance(node, fx.Node) or spec_of(node).dtype == torch.bool:
            return False
        if (inner := _inside(node)) is not None:
            call = arguments(node)[0]
            pairs = zip(call.target.inputs, call.args, strict=True)
            holders = [(own, arg) for own, arg in pairs if buffer in influences(arg, {})]
            return (
                len(holders) == 1 and self.gains(inner, holders[0][0]) and self.gains(holders[0][1], buffer)
            )
        kind, args = getattr(node.target, "overloadpacket", None), arguments(node)
        if kind in _SAME_VALUES or _is_exact_cast(node):
            return self.gains(args[0], buffer)
        if kind in _SCATTERS:
            return self._scatters(node) and _lacks(args[1:], buffer) and self.gains(args[0], buffer)
        if kind in (aten.add, aten.sub):
            old, new = args[:2] if _lacks(args[1], buffer) else args[1::-1]
            plain = old is args[0] or (kind is aten.add and args[2:] in ((), (1,)))
            return plain and _lacks(new, buffer) and self._adds_up(new) and self.gains(old, buffer)
        return False

    def _adds_up(self, node: Any) -> bool:
        """Whether its value on the whole batch is the sum of its values on the parts."""
        if not isinstance(node, fx.Node):
            return counts_samples(node, self._rows) if isinstance(node, Expr) else bool(node == 0)
        if (inner := _inside(node)) is not None:
            return self._adds_up(inner)
        kind, args = getattr(node.target, "overloadpacket", None), arguments(node)
        if self._has_samples(node) or spec_of(node).dtype == torch.bool:
            return False
        if kind in (aten.sum, aten.mm) and self._has_samples(args[0]):
            return self._are_own_samples(node.all_input_nodes)
        if kind in _SCATTERS:
            return self._scatters(node) and self._adds_up(args[0])
        if kind in LINEAR or _is_exact_cast(node):
            return self._adds_up(args[0])
        if kind is aten.full:
            return self._adds_up(args[1])
        if kind in (aten.add, aten.sub, aten.cat, aten.stack):
            return all(map(self._adds_up, args[:2] if kind in (aten.add, aten.sub) else args[0]))
        if kind in (aten.mul, aten.div) and not node.kwargs:
            orders = [args[:2], args[1::-1]] if kind is aten.mul else [args[:2]]
            return any(not self.follows_samples(factor) and self._adds_up(part) for part, factor in orders)
        return False

    def _scatters(self, node: fx.Node) -> bool:
        args = arguments(node)
        adds = node.target is not aten.index_put.default or args[3:] == (True,)
        operands = [
            each for each in node.all_input_nodes if each is not args[0] and self.follows_samples(each)
        ]
        return adds and bool(operands) and self._are_own_samples(operands)

    def _are_own_samples(self, nodes: list[fx.Node]) -> bool:
        self.summed += nodes
        return all(sample_scopes(node.graph, node, self._rows)[node] is Scope.SAMPLE for node in nodes)

    def _has_samples(self, node: fx.Node) -> bool:
        return bool(self._rows & symbols_of(node.meta["spec"]))


def _inside(node: fx.Node) -> fx.Node | None:
    """The block's own node for one of its results."""
    call = arguments(node)[0] if node.target is operator.getitem else None
    return call.target.outputs[arguments(node)[1]] if call and isinstance(call.target, Function) else None


def _lacks(values: Any, buffer: fx.Node) -> bool:
    return buffer not in influences(values, {})


def _is_exact_cast(node: fx.Node) -> bool:
    """Rounding to a whole number does not commute with a sum."""
    if node.target is not aten._to_copy.default:
        return False
    return spec_of(node).dtype.is_floating_point or not spec_of(arguments(node)[0]).dtype.is_floating_point
