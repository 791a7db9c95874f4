"""Looks inside the model's own autograd functions, which graphs keep whole, for whatever mixes samples."""

import operator
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor, fx

from ruda_compile.analysis.sample_dependence import LINEAR, Scope, refusal, sample_scopes
from ruda_compile.analysis.sample_order import check_sample_order
from ruda_compile.ir.function import Function
from ruda_compile.ir.graph import symbols_of
from ruda_compile.ir.specs import arguments
from ruda_compile.ir.step import Step
from ruda_compile.ops.base import OwnFunction
from ruda_compile.passes.autodiff.backward import explaining_failures
from ruda_compile.support.torch_private import pytree
from ruda_compile.tracing.recorder import Recorder
from ruda_compile.tracing.replay import Replay
from ruda_compile.tracing.rules import CAPTURE_RULES
from ruda_compile.tracing.shapes import SymbolicSizes

aten = torch.ops.aten


def check_own_functions(step: Step) -> None:
    """Results and gradients must stay with their samples, or else be sums over samples."""
    samples = step.batch_symbols
    for node in (node for function in step.functions() for node in function.graph.nodes):
        if not isinstance(node.target, OwnFunction) or not samples & symbols_of(node.meta["spec"]):
            continue
        sizes = SymbolicSizes(step.hints)
        with explaining_failures():
            opened = _with_gradients(
                node, sizes, any(own.meta.get("trainable") for own in step.forward.inputs)
            )
        if sizes.batch_size_fixed_at():
            raise refusal(node, "uses the batch size on this rank")
        scopes = sample_scopes(opened.graph, opened.outputs, samples)
        for inner in check_sample_order(replace(step, forward=opened), opened.outputs):
            raise refusal(inner, "has an index that may point to another sample")
        for inner, scope in scopes.items():
            if scope is Scope.REDUCED and not _adds_up(inner, scopes, samples):
                raise refusal(inner, "makes something of several samples that is not their sum")


def _with_gradients(node: fx.Node, sizes: SymbolicSizes, trains: bool) -> Function:
    """A function that returns the call's results, and the gradients of its arguments."""
    recorder = Recorder(node.name, sizes, CAPTURE_RULES, keep_detach=False)
    inputs = {source: recorder.example(source.meta["spec"]) for source in node.all_input_nodes}
    for source, value in inputs.items():
        recorder.add_input(source.name, value.requires_grad_(trains and value.is_floating_point()))
    replay = Replay(recorder)
    with recorder.active(), torch.enable_grad():
        returned = replay.apply(node, inputs)
        results = [leaf for leaf in pytree.tree_leaves(returned) if isinstance(leaf, Tensor)]
        roots = [result for result in results if result.requires_grad]
        seeds = [recorder.example(sizes.spec(root)) for root in roots]
        for seed in seeds:
            recorder.add_input("gradient", seed)
        wanted = [value for value in inputs.values() if value.requires_grad]
        gradients = torch.autograd.grad(roots, wanted, seeds, allow_unused=True) if roots else ()
    return recorder.finish([*results, *(gradient for gradient in gradients if gradient is not None)])


def _adds_up(node: fx.Node, scopes: Mapping[fx.Node, Scope], samples: frozenset[str]) -> bool:
    """Whether the node's values in the micro-batches add up to its value on the whole batch."""
    kind = getattr(node.target, "overloadpacket", node.target)
    summed = [isinstance(arg, fx.Node) and scopes[arg] is Scope.REDUCED for arg in arguments(node)]
    if samples & symbols_of([arg for arg in arguments(node) if not isinstance(arg, fx.Node | list | tuple)]):
        return False
    if not any(summed):
        return kind is aten.sum or torch.Tag.reduction not in getattr(node.target, "tags", ())
    if kind in (aten.add, aten.sub):
        return all(summed[:2])
    if kind in (aten.mul, aten.mm):
        return sum(summed) == 1
    return sum(summed) == summed[0] and kind in {*LINEAR, aten._to_copy, aten.div, operator.getitem}
