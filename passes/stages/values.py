"""What ties each node of a step's entry functions to a stage."""

import operator

from torch import fx

from ruda_compile import ops
from ruda_compile.analysis.costs import nominal, result_bytes
from ruda_compile.ir.function import Function
from ruda_compile.ir.specs import arguments
from ruda_compile.ir.step import Step, input_of, is_parameter
from ruda_compile.ops.step_samples import sum_over_ranks

_ONCE = (ops.draw_seed, ops.record_fault, ops.step_total, sum_over_ranks)


class Values:
    """A node in `pinned` runs once, as early as it can. Every other is made by each stage that reads it.

    Those others follow from the batch alone, rearrange weights, or repeat the forward in the backward.
    `buckets` has those whose weights a node reads, directly or rearranged.
    """

    def __init__(self, step: Step) -> None:
        self.forward = [node for node in step.forward.graph.nodes if node.op != "output"]
        self.backward: list[fx.Node] = []
        self.saved: dict[fx.Node, fx.Node] = {}
        if step.backward is not None:
            state = self.forward.pop(self.forward.index(step.forward.outputs[-1]))
            restores = step.backward.graph.find_nodes(op="call_function", target=ops.restore)
            self.saved = {
                item: arguments(state)[arguments(item)[1]] for own in restores for item in own.users
            }
            skipped = {*restores, *self.saved, step.backward.inputs[0], step.backward.graph.output_node()}
            self.backward = [node for node in step.backward.graph.nodes if node not in skipped]
        self.pinned: set[fx.Node] = set()
        self.gradients: set[fx.Node] = set()
        self.buckets: dict[fx.Node, set[str]] = {}
        self._weights: set[fx.Node] = set()
        self._derived: set[fx.Node] = set()
        for node in (*self.forward, *self.backward):
            self._classify(node, step)

    def operands(self, node: fx.Node) -> list[fx.Node]:
        """A saved value is given as the forward's node."""
        return [self.saved.get(own, own) for own in node.all_input_nodes]

    def _classify(self, node: fx.Node, step: Step) -> None:
        operands = self.operands(node)
        self.buckets[node] = {name for own in operands if own in self._weights for name in self.buckets[own]}
        is_given = node.op == "placeholder" and not is_parameter(node)
        if node.graph is not step.forward.graph and (
            is_given or isinstance(node.target, Function) or not self.gradients.isdisjoint(operands)
        ):
            self.gradients.add(node)
        if is_parameter(node):
            self.buckets[node] = {step.layout.bucket_of[getattr(input_of(node), "key", "")].name}
            self._weights.add(node)
        elif isinstance(node.target, Function) or node.target in _ONCE:
            self.pinned.add(node)
            self._derived.update([node] if node.target is not ops.draw_seed else [])
        elif self.buckets[node] and self._rearranges(node, operands):
            self._weights.add(node)
        elif self.buckets[node] or not self._derived.isdisjoint(operands):
            self._derived.add(node)
            if node.graph is step.forward.graph or node in self.gradients:
                self.pinned.add(node)

    def _rearranges(self, node: fx.Node, operands: list[fx.Node]) -> bool:
        """A sum of a weight is small, so it travels."""
        weights = [own for own in operands if own in self._weights]
        fixed = all(own in self._weights or _is_constant(own) for own in operands)
        shrinks = 4 * nominal(result_bytes(node)) < max(nominal(result_bytes(own)) for own in weights)
        return fixed and (not shrinks or node.target is operator.getitem or "slice" in str(node.target))


def _is_constant(node: fx.Node) -> bool:
    return (
        node.op == "call_function"
        and node.target not in _ONCE
        and all(map(_is_constant, node.all_input_nodes))
    )
