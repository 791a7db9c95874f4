"""Traces each distinct block once, and records every use of it as a call."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ruda_compile.capture.attributes import behaves_alike, recording_reads
from ruda_compile.capture.guards import Guards
from ruda_compile.capture.numbers import Varying
from ruda_compile.capture.outside import Source
from ruda_compile.capture.session import Session
from ruda_compile.capture.skeleton import place_in_bucket
from ruda_compile.capture.slots import Reads, Walk
from ruda_compile.hf import models
from ruda_compile.ir.function import Function
from ruda_compile.ir.graph import identifier
from ruda_compile.ir.step import Input
from ruda_compile.support.torch_private import pytree
from ruda_compile.tracing.recorder import ForeignTensorError, differentiable
from ruda_compile.tracing.selections import selections_in

_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.SymInt)


class NotABlockError(BaseException):
    """A layer does more than map tensors to tensors, so layers of its class must be traced in line.

    It is no `Exception`, so that the model's own handlers let it pass.
    """

    def __init__(self, block: nn.Module) -> None:
        self.kind = type(block)


@dataclass
class _Trace:
    """The function returns the tensors among: the block's result, what transformers' hooks recorded inside
    it, and the new values of the buffers at the positions `updated` of its inputs. Its last inputs are
    those that the block reads from `outside`."""

    block: nn.Module
    reads: dict[int, set[str]]
    function: Function
    result_structure: Any
    result_leaves: list[Any]
    updated: list[int]
    outside: list[Source]
    # Whether all that it read is still as it was. A model may switch its adapters off between two calls.
    holds: Callable[[], bool]


class Blocks:
    def __init__(self, session: Session) -> None:
        self.session = session
        self._traces: dict[Any, list[_Trace]] = {}
        self._wrappers: set[int] = session.wrappers

    def wrap(self, block: nn.Module) -> Callable[..., Any]:
        """What stands in for `block.forward`."""
        forward = block.forward

        def call(*args: Any, **kwargs: Any) -> Any:
            if self.session.depth > 1 or self._has_selected_rows((args, kwargs)):
                return forward(*args, **kwargs)
            return self._call(block, forward, args, kwargs)

        return call

    def _has_selected_rows(self, values: Any) -> bool:
        """Those have to stay in the graph that has their mask."""
        tensors = (leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, Tensor))
        return any(selections_in(self.session.sizes.spec(tensor)) for tensor in tensors)

    def _call(self, block: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        recorder = self.session.recorder
        paths, structure = pytree.tree_flatten_with_path((args, kwargs))
        leaves = [leaf for _, leaf in paths]
        if not all(isinstance(leaf, (Tensor, *_PLAIN)) for leaf in leaves):
            raise NotABlockError(block)
        parameters = list(block.named_parameters(remove_duplicate=False))
        parameters.sort(key=lambda pair: place_in_bucket(pair[0], pair[1].dim()))
        named = [
            *(
                (_argument_name(forward, path), leaf, None)
                for path, leaf in paths
                if isinstance(leaf, Tensor)
            ),
            *((name, value, Input("parameter", name)) for name, value in parameters),
            *((name, value, None) for name, value in block.named_buffers(remove_duplicate=False)),
        ]
        inputs = {id(value): (name, value, feed) for name, value, feed in reversed(named)}
        inputs = {id(value): inputs[id(value)] for _, value, _ in named}
        key = (
            type(block),
            str(structure),
            tuple(None if isinstance(leaf, Tensor) else self._text_of(leaf) for leaf in leaves),
            tuple((name, list(inputs).index(id(value))) for name, value, _ in named),
            tuple((recorder.sizes.spec(value), value.requires_grad) for _, value, _ in inputs.values()),
            torch.is_grad_enabled(),
            torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
            tuple(models.recorded_outputs()),
        )
        traces = self._traces.setdefault(key, [])
        counterparts: dict[int, Tensor] = {}
        for trace in traces:
            if (
                trace.holds()
                and behaves_alike(trace.block, block, trace.reads, self._wrappers, counterparts)
                and self.session.reads_alike(trace.function, [value for _, value, _ in inputs.values()])
            ):
                break
            counterparts.clear()
        else:
            trace = self._trace(block, lambda: forward(*args, **kwargs), list(inputs.values()))
            after = pytree.tree_leaves((args, kwargs))
            if list(map(id, after)) != list(map(id, leaves)):
                raise NotABlockError(block)
            traces.append(trace)
        outside = self.session.outsiders.inputs_like(trace.outside, counterparts)
        return self._record_call(block, trace, [*(value for _, value, _ in inputs.values()), *outside])

    def _text_of(self, argument: Any) -> str:
        return argument.formula.text if type(argument) is Varying else repr(self.session.sizes.size(argument))

    def _trace(self, block: nn.Module, run: Callable[[], Any], inputs: list[tuple[str, Any, Any]]) -> _Trace:
        buffers, recorded = list(map(id, block.buffers())), models.recorded_outputs()
        earlier = {name: len(found) for name, found in recorded.items()}
        try:
            with self.session.recording(identifier(type(block).__name__), block) as recorder:
                nodes = [recorder.add_input(*entry) for entry in inputs]
                values = [value for _, value, _ in inputs]
                for node, value in zip(nodes, values, strict=True):
                    node.meta["trainable"] = value.requires_grad
                with recording_reads() as reads:
                    result = run()
                added = {name: found[earlier[name] :] for name, found in recorded.items()}
                # A scalar may be part of the loss, which the loss pass must see whole.
                scalar = any(
                    isinstance(leaf, Tensor) and not leaf.dim() for leaf in pytree.tree_leaves(result)
                )
                updated = [at for at, value in enumerate(values) if recorder.node_of(value) is not nodes[at]]
                leaves, structure = pytree.tree_flatten((result, added, [values[at] for at in updated]))
                function = recorder.finish([leaf for leaf in leaves if isinstance(leaf, Tensor)])
        except ForeignTensorError as error:
            raise NotABlockError(block) from error
        for name, found in recorded.items():
            del found[earlier[name] :]
        opaque = not all(isinstance(leaf, (Tensor, *_PLAIN)) for leaf in leaves)
        changed = any(id(values[at]) not in buffers for at in updated) or added.get("hidden_states")
        opaque = opaque or self._has_selected_rows(leaves)
        if changed or opaque or scalar or buffers != list(map(id, block.buffers())):
            raise NotABlockError(block)
        outside = [node.meta["outside"] for node in function.inputs[len(nodes) :]]
        return _Trace(block, reads, function, structure, leaves, updated, outside, _watched(block, reads))

    def _record_call(self, block: nn.Module, trace: _Trace, inputs: list[Tensor]) -> Any:
        recorder = self.session.recorder
        traced = [leaf for leaf in trace.result_leaves if isinstance(leaf, Tensor)]

        def run() -> tuple[Tensor, ...]:
            results = recorder.example(tuple(recorder.sizes.spec(tensor) for tensor in traced))
            recorder.record(trace.function, inputs, results).meta["module"] = self.session.paths[id(block)]
            return results

        results = iter(differentiable(run, dict, inputs))

        def result_like(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            return next(results) if leaf.requires_grad else next(results).detach()

        result, added, updates = pytree.tree_unflatten(
            map(result_like, trace.result_leaves), trace.result_structure
        )
        for name, found in models.recorded_outputs().items():
            found += added[name]
        for position, value in zip(trace.updated, updates, strict=True):
            inputs[position].copy_(value)
        return result


def _watched(block: nn.Module, reads: dict[int, set[str]]) -> Callable[[], bool]:
    by_class: Reads = {}
    for module in block.modules():
        by_class.setdefault(type(module), set()).update(reads.get(id(module), ()))
    slots = Walk(block, {}, by_class).slots
    held = {str(at): slot.value for at, slot in enumerate(slots) if isinstance(slot.value, Tensor)}
    guards = Guards(slots, tensors={name: [int(name)] for name in held})

    def holds() -> bool:
        found = guards.check({})
        return found is not None and all(found.inputs[name] is own for name, own in held.items())

    return holds


def _argument_name(forward: Callable[..., Any], path: tuple[Any, ...]) -> str:
    """The name of the argument that a leaf of `(args, kwargs)` belongs to."""
    if hasattr(path[1], "key"):
        return str(path[1].key)
    names = list(inspect.signature(forward).parameters)
    return names[min(path[1].idx, len(names) - 1)]
