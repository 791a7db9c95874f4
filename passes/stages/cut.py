"""Keeps of a step what one stage of the pipeline runs."""

from collections.abc import Sequence
from typing import Any

from torch import fx

from ruda_compile import ops
from ruda_compile.analysis.equality import step_digest
from ruda_compile.errors import GraphError
from ruda_compile.ir.function import Function
from ruda_compile.ir.graph import add_item, add_node, copy_node, label_of
from ruda_compile.ir.specs import is_tensor
from ruda_compile.ir.step import Step
from ruda_compile.passes.stages.balance import balanced_layout
from ruda_compile.passes.stages.placement import Placed, Placement
from ruda_compile.passes.stages.values import Values


def cut_into_stages(step: Step) -> None:
    """Afterwards the entry functions run this stage's segments, and send and receive what crosses to another.

    The last segment of the forward has its results, and the last of the backward the batch's gradients.
    """
    if step.layout.mesh.pipeline == 1:
        return
    values = Values(step)
    if not step.layout.chunks:
        step.layout = balanced_layout(step, values)
    step.uncut = step_digest(step)
    placement, trains = Placement(step, values), step.backward is not None

    def read_in(segment: int, outputs: Sequence[Any]) -> list[tuple[Any, int]]:
        return [
            (placement.result(own, segment) if isinstance(own, fx.Node) else own, segment) for own in outputs
        ]

    outputs = {"forward": step.forward.outputs[: -trains or None]}
    readers = {"forward": read_in(placement.last_forward, outputs["forward"])}
    gradients = []
    if step.backward is not None:
        gradients = list(map(placement.gradient, step.backward.outputs, step.differentiated))
        outputs["backward"] = step.backward.outputs[len(gradients) :]
        readers["backward"] = read_in(placement.last_backward, outputs["backward"])
    step.result_specs = {
        phase: [own.meta["spec"] if isinstance(own, fx.Node) else None for own in given]
        for phase, given in outputs.items()
    }
    writer = _Writer(step, placement, [*gradients, *(pair for own in readers.values() for pair in own)])
    own = [at for at, (_, segment) in enumerate(gradients) if writer.is_own(segment)]
    step.differentiated = [step.differentiated[at] for at in own]
    step.forward = writer.write(step.forward, range(placement.last_forward + 1), readers["forward"])
    if step.backward is not None:
        segments = range(placement.last_forward + 1, len(placement.segments))
        returned = [*(gradients[at] for at in own), *readers["backward"]]
        step.forward.backward = step.backward = writer.write(step.backward, segments, returned)


class _Writer:
    """`readers` are values, each with a segment that returns it."""

    def __init__(self, step: Step, placement: Placement, readers: list[tuple[Any, int]]) -> None:
        self._step, self._placement = step, placement
        reads = [(own, run.segment) for run in placement.runs for own in run.operands.values()]
        reads += [pair for pair in readers if isinstance(pair[0], Placed)]
        self._messages: dict[tuple[int, int], list[Placed]] = {}
        # Where each value comes to this stage.
        self._arrival = {run: run.segment for run in placement.runs if self.is_own(run.segment)}
        stages, arrived = [own.stage for own in placement.segments], set()
        for value, segment in sorted(reads, key=lambda pair: pair[1]):
            if stages[value.segment] != stages[segment] and (value, stages[segment]) not in arrived:
                if value.segment > segment or not is_tensor(value.node):
                    raise GraphError(
                        f"{value.node.name} cannot be sent from segment {value.segment} to {segment}."
                    )
                arrived.add((value, stages[segment]))
                self._messages.setdefault((value.segment, segment), []).append(value)
                self._arrival |= {value: segment} if self.is_own(segment) else {}
        late = (
            value for value, segment in reads if self.is_own(segment) and segment > placement.last_forward
        )
        self._saved = [
            value for value in dict.fromkeys(late) if self._arrival[value] <= placement.last_forward
        ]

    def is_own(self, segment: int) -> bool:
        return self._placement.segments[segment].stage == self._step.stage

    def write(self, whole: Function, segments: range, returned: list[tuple[Any, int]]) -> Function:
        function = Function(whole.name, result_names=whole.result_names)
        graph, is_forward = function.graph, segments.start == 0
        inputs = {node: copy_node(graph, node, lambda node: node) for node in whole.inputs}
        nodes: dict[Placed, fx.Node] = {}

        def unpack(target: Any, args: tuple[Any, ...], values: list[Placed]) -> None:
            call = add_node(graph, target, args, tuple(value.node.meta["spec"] for value in values))
            for index, value in enumerate(values):
                nodes[value] = add_item(call, index)
                nodes[value].meta["label"] = label_of(value.node)

        if not is_forward:
            unpack(ops.restore, (function.inputs[0],), self._saved)
        for segment in filter(self.is_own, segments):
            add_node(graph, ops.begin_segment, (segment,), None)
            for route in sorted(route for route in self._messages if route[1] == segment):
                unpack(ops.receive, route, self._messages[route])
            for run in (run for run in self._placement.runs if run.segment == segment):
                copies = {own: nodes[value] for own, value in run.operands.items()}
                nodes[run] = inputs.get(run.node) or copy_node(graph, run.node, copies.__getitem__)
            for route in sorted(route for route in self._messages if route[0] == segment):
                add_node(graph, ops.send, (*route, [nodes[value] for value in self._messages[route]]), None)
        results = [
            (nodes[value] if self.is_own(segment) else None) if isinstance(value, Placed) else value
            for value, segment in returned
        ]
        if is_forward and self._step.backward is not None:
            results.append(add_node(graph, ops.save, tuple(nodes[value] for value in self._saved), None))
        graph.output(tuple(results))
        return function
