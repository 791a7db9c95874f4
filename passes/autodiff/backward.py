"""Derives a forward and a backward for each distinct function, by tracing torch's own autograd."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from ruda_compile import ops
from ruda_compile.errors import CaptureError, RudaError
from ruda_compile.ir.function import Function
from ruda_compile.ir.graph import add_input, add_item, add_node, copy_node
from ruda_compile.ir.simplify import simplify
from ruda_compile.ir.specs import TensorSpec, spec_of
from ruda_compile.ir.step import Step, input_of, is_parameter
from ruda_compile.ops.collectives import Handle
from ruda_compile.passes.autodiff.widen import Widener
from ruda_compile.tracing.decompositions import decompositions
from ruda_compile.tracing.recorder import Recorder, differentiable
from ruda_compile.tracing.replay import Replay
from ruda_compile.tracing.shapes import SymbolicSizes

Mask = tuple[bool, ...]


@dataclass
class _Pair:
    """`backward(saved, *parameters, *result gradients)` gives those of the inputs at `positions`."""

    forward: Function
    backward: Function
    positions: list[int]


def differentiate(step: Step) -> None:
    """Afterwards every function holds only the operators that fusion and the kernel libraries know.

    If anything is trainable, each forward also returns all that its backward reads, and a parameter's
    gradient is in the accumulation dtype. An input that the loss does not depend on gets no gradient.
    """
    autodiff = _Autodiff(SymbolicSizes(step.hints))
    function = step.forward
    feeds: list[Any] = [input_of(node) for node in function.inputs]
    needs = tuple(
        bool(
            node.meta.get("needs_gradient")
            or (feed and feed.kind == "parameter" and feed.key in step.trainable)
        )
        for node, feed in zip(function.inputs, feeds, strict=True)
    )
    results = len(step.terms) or len(function.outputs) - len(step.updated_buffers)
    with explaining_failures():
        step.prepare = step.prepare and autodiff.lowered(step.prepare)
        if any(needs):
            pair = autodiff.pair(
                function, needs, tuple(index < results for index in range(len(function.outputs)))
            )
            step.forward, step.backward = pair.forward, pair.backward
            step.forward.name, step.backward.name = "forward", "backward"
            found = list(zip((feeds[at] for at in pair.positions), pair.backward.outputs, strict=True))
            found.sort(key=lambda item: item[0].kind != "parameter")
            step.backward.outputs = tuple(gradient for _, gradient in found)
            step.differentiated = [feed.key for feed, _ in found if feed.kind == "parameter"]
            step.differentiated_inputs = [feed.key for feed, _ in found[len(step.differentiated) :]]
        else:
            step.forward = autodiff.lowered(function)
    step.substitute(autodiff.sizes.replacements())
    step.guards += [guard for guard in autodiff.sizes.guards() if guard not in step.guards]


@contextmanager
def explaining_failures() -> Iterator[None]:
    try:
        yield
    except RudaError:
        raise
    except Exception as error:
        raise CaptureError(
            f"The model's backward cannot be traced: {type(error).__name__}: {error}. Check that "
            "model(**batch).loss.backward() runs in eager PyTorch, and that no gradient's shape depends "
            "on values."
        ) from error


class _Autodiff:
    def __init__(self, sizes: SymbolicSizes) -> None:
        self.sizes = sizes
        self._lowered: dict[Function, Function] = {}
        self._pairs: dict[tuple[Function, Mask, Mask], _Pair] = {}

    def lowered(self, function: Function) -> Function:
        """`function` with no backward."""
        if function not in self._lowered:
            replay, inputs = self._begin(function, (False,) * len(function.inputs))
            with replay.recorder.active(), torch.no_grad():
                results = replay.run(function, inputs)
            self._lowered[function] = replay.finish(results)
        return self._lowered[function]

    def pair(self, function: Function, needs: Mask, incoming: Mask) -> _Pair:
        """`needs` marks the inputs that want a gradient, and `incoming` the results that get one."""
        if (function, needs, incoming) not in self._pairs:
            self._pairs[function, needs, incoming] = self._derive(function, needs, incoming)
        return self._pairs[function, needs, incoming]

    def _begin(self, function: Function, needs: Mask) -> tuple["_CallReplay", list[Any]]:
        recorder = Recorder(function.name, self.sizes, decompositions(), keep_detach=False)
        inputs = [recorder.example(node.meta["spec"]) for node in function.inputs]
        for node, value, need in zip(function.inputs, inputs, needs, strict=True):
            recorder.add_input(node.name, value.requires_grad_(need), input_of(node))
        return _CallReplay(recorder, self), inputs

    def _derive(self, function: Function, needs: Mask, incoming: Mask) -> _Pair:
        replay, inputs = self._begin(function, needs)
        recorder = replay.recorder
        with recorder.active(), torch.enable_grad():
            results = replay.run(function, inputs)
            forward_nodes = set(recorder.function.graph.nodes)
            seeds = []
            for result in (result for result, given in zip(results, incoming, strict=True) if given):
                seed = recorder.example(self.sizes.spec(result))
                recorder.add_input("gradient", seed)
                seeds += [(result, seed)] if result.requires_grad else []
            wanted = [position for position, need in enumerate(needs) if need]
            gradients: Sequence[Tensor | None] = [None] * len(wanted)
            if seeds:
                roots, values = zip(*seeds, strict=True)
                gradients = torch.autograd.grad(
                    roots, [inputs[at] for at in wanted], values, allow_unused=True
                )
        found = {at: gradient for at, gradient in zip(wanted, gradients, strict=True) if gradient is not None}
        joint = replay.finish([*results, *found.values()])
        sources = joint.inputs
        outputs, widener = joint.outputs, Widener()
        gradient_nodes = [
            _shaped_as(widener.widen(node) if is_parameter(sources[at]) else node, sources[at])
            for at, node in zip(found, outputs[len(results) :], strict=True)
        ]
        joint.outputs = (*outputs[: len(results)], *gradient_nodes)
        simplify(joint)
        forward, backward = _split(joint, forward_nodes, len(results))
        backward.result_names = tuple(f"d_{sources[position].name}" for position in found)
        return _Pair(forward, backward, list(found))


def _shaped_as(gradient: fx.Node, value: fx.Node) -> fx.Node:
    """Autograd accepts a size that equals the input's only under a guard, such as a count of blocks of 1."""
    spec, graph = TensorSpec(spec_of(value).shape, spec_of(gradient).dtype), gradient.graph
    if spec == spec_of(gradient):
        return gradient
    with graph.inserting_before(graph.output_node()):
        return add_node(graph, torch.ops.aten.view.default, (gradient, list(spec.shape)), spec, gradient)


class _CallReplay(Replay):
    """Records a call as one node, and its gradient as a call of the callee's own backward."""

    def __init__(self, recorder: Recorder, autodiff: _Autodiff) -> None:
        super().__init__(recorder)
        self.autodiff = autodiff
        self._without_backward: set[fx.Node] = set()

    def call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        result = super().call(node, args, kwargs)
        origin = self.recorder.origin
        first = result[0] if isinstance(result, tuple | list) and result else result
        if isinstance(first, Tensor) and first.grad_fn is not None and node.target is not operator.getitem:
            first.grad_fn.register_prehook(lambda _: setattr(self.recorder, "origin", origin))
        return result

    def call_function(self, node: fx.Node, function: Function, args: Sequence[Any]) -> tuple[Any, ...]:
        recorder, calls = self.recorder, []

        def run() -> tuple[Any, ...]:
            results = (*recorder.example(node.meta["spec"]), Handle())
            calls.append(recorder.record(function, args, results))
            self._without_backward.update(calls)
            return results

        def gradients(results: tuple[Any, ...], *incoming: Tensor | None) -> dict[int, Any]:
            inputs = list(zip(function.inputs, args, strict=True))
            needs = tuple(bool(arg.requires_grad or own.meta.get("needs_gradient")) for own, arg in inputs)
            pair = self.autodiff.pair(function, needs, tuple(part is not None for part in incoming[:-1]))
            calls[0].target = pair.forward
            self._without_backward.difference_update(calls)
            dtypes = (spec_of(output).dtype for output in pair.backward.outputs)
            shapes = (recorder.sizes.spec(args[position]).shape for position in pair.positions)
            found = recorder.example(tuple(map(TensorSpec, shapes, dtypes)))
            parameters = [arg for own, arg in inputs if is_parameter(own)]
            given = [part for part in incoming if part is not None]
            recorder.record(pair.backward, (results[-1], *parameters, *given), found)
            return dict(zip(pair.positions, found, strict=True))

        return tuple(differentiable(run, gradients, args)[:-1])

    def finish(self, results: Sequence[Any]) -> Function:
        function = self.recorder.finish(results)
        for call in list(function.calls()):
            if call in self._without_backward:
                call.target = self.autodiff.lowered(call.target)  # type: ignore[arg-type]
                call.meta["spec"] = call.meta["spec"][:-1]
        simplify(function)
        return function


def _split(joint: Function, forward_nodes: set[fx.Node], result_count: int) -> tuple[Function, Function]:
    forward, backward = Function(f"{joint.name}_forward"), Function(f"{joint.name}_backward")
    nodes = [node for node in joint.graph.nodes if node.op != "output"]
    results, gradients = joint.outputs[:result_count], joint.outputs[result_count:]
    late = [node for node in nodes if node not in forward_nodes]
    read = {source for node in late for source in node.all_input_nodes} | set(gradients)
    saved = [node for node in nodes if node in forward_nodes and node in read and not is_parameter(node)]

    early: dict[fx.Node, fx.Node] = {}
    for node in nodes:
        if node in forward_nodes:
            early[node] = copy_node(forward.graph, node, early.__getitem__)
    state = add_node(forward.graph, ops.save, tuple(early[node] for node in saved), None)
    forward.graph.output((*(early[node] for node in results), state))
    forward.backward, forward.result_names = backward, (*["result"] * result_count, "saved")

    state = add_input(backward.graph, "saved", None)
    inputs = [node for node in joint.inputs if is_parameter(node) or node not in forward_nodes]
    copies = {node: copy_node(backward.graph, node, lambda node: node) for node in inputs}
    restored = add_node(backward.graph, ops.restore, (state,), tuple(node.meta["spec"] for node in saved))
    copies |= {node: add_item(restored, index) for index, node in enumerate(saved)}
    for node in late:
        if node not in copies:
            copies[node] = copy_node(backward.graph, node, copies.__getitem__)
    backward.graph.output(tuple(copies[node] for node in gradients))
    return forward, backward
