"""Finds which values depend on single samples, and refuses operators that mix samples."""

import operator
from enum import Enum
from typing import Any

import torch
from torch import fx

from ruda_compile.analysis.axes import named_arguments
from ruda_compile.analysis.lookups import WRITES
from ruda_compile.analysis.mixing import mixing_of
from ruda_compile.analysis.sharding_rules import kind_of
from ruda_compile.errors import SamplesMixError
from ruda_compile.ir.function import Function
from ruda_compile.ir.graph import ancestors, in_order, symbols_of, where
from ruda_compile.ir.listing import target_name
from ruda_compile.ir.sizes import Size, symbols_in, terms_of
from ruda_compile.ir.specs import arguments, is_tensor, spec_of, tensor_specs
from ruda_compile.ops.step_samples import COMPLETED
from ruda_compile.support.torch_private import OpOverload

aten = torch.ops.aten

LINEAR = {
    aten.view,
    aten.permute,
    aten.expand,
    aten.slice,
    aten.clone,
    aten.detach,
    aten.neg,
    aten.sum,
    aten.mean,
}
# Those of the operators that only move entries for which no sharding rule says so.
_SAMPLE_MOVES = {aten.stack, *WRITES}
# In `node.meta`: it reads or writes rows that are their own samples', though no size counts them.
OWN_ROWS = "own rows"


class Scope(Enum):
    SHARED = "the same on every rank"
    SAMPLE = "one part for each sample"
    REDUCED = "made from several samples"


def refusal(node: fx.Node, fault: str) -> SamplesMixError:
    error = SamplesMixError(
        f"{target_name(node.target)} {where(node)} {fault}, so the loss would depend on how the batch is "
        "split over ranks. Make the loss from sums or means over samples, each sample computed alone."
    )
    error.node, error.fault = node, fault
    return error


def counts_samples(size: Size, samples: frozenset[str]) -> bool:
    """Whether `size` is a fixed amount for each sample, so that its values on the ranks add up."""
    return bool(terms_of(size)) and all(
        sum(atom in samples for atom in factors) == 1
        and not any(
            samples & (symbols_in(atom.left) | symbols_in(atom.right))
            for atom in factors
            if not isinstance(atom, str)
        )
        for factors, _ in terms_of(size)
    )


def sample_scopes(graph: fx.Graph, results: Any, samples: frozenset[str]) -> dict[fx.Node, Scope]:
    """The scope of each node that `results` depend on. Only reduced values may mix samples."""
    scopes: dict[fx.Node, Scope] = {}
    checked: set[tuple[Function, int]] = set()
    influential = influences(results, {})
    for node in in_order(graph, ancestors(results)):
        if node not in influential or node.target in COMPLETED:
            scopes[node] = Scope.SHARED
            continue
        sources = {scopes[source] for source in node.all_input_nodes}
        if node.target is operator.getitem and isinstance(arguments(node)[0].target, Function):
            result = (arguments(node)[0].target, arguments(node)[1])
            if result not in checked:
                checked.add(result)
                _check_result(*result, samples)
        if samples & symbols_of(node.meta["spec"]):
            if Scope.REDUCED in sources:
                raise refusal(node, "feeds a statistic of the whole batch back into its samples")
            _check_sample_by_sample(node, samples)
            scopes[node] = Scope.SAMPLE
        elif OWN_ROWS in node.meta:
            scopes[node] = Scope.SHARED
        elif Scope.SAMPLE in sources and is_tensor(node) and spec_of(node).numel == 0:
            scopes[node] = Scope.SAMPLE  # samples of no entries, whose number a reshape has lost
        elif node.target is operator.getitem and isinstance(arguments(node)[0].target, Function):
            scopes[node] = Scope.SHARED
        else:
            reduced = sources - {Scope.SHARED} or samples & symbols_of(node.args)
            scopes[node] = Scope.REDUCED if reduced else Scope.SHARED
    return scopes


def influences(results: Any, known: dict[fx.Node, set[fx.Node]], up_to: Any = ()) -> set[fx.Node]:
    """The ancestors, less what only a call's other results read, such as the buffer that it counts in.

    The search ends at the targets `up_to`.
    """
    pending, found = list(ancestors(results, stop=lambda _: True)), set()
    while pending:
        if (node := pending.pop()) in found:
            continue
        found.add(node)
        call = arguments(node)[0] if node.target is operator.getitem else None
        if call is None or not isinstance(call.target, Function):
            pending += () if node.target in up_to else node.all_input_nodes
            continue
        found.add(call)
        if (result := call.target.outputs[arguments(node)[1]]) not in known:
            known[result] = influences(result, known, up_to)
        pending += [
            arg for own, arg in zip(call.target.inputs, call.args, strict=True) if own in known[result]
        ]
    return found


def _check_result(function: Function, position: int, samples: frozenset[str]) -> None:
    result = function.outputs[position]
    if sample_scopes(function.graph, result, samples).get(result) is Scope.REDUCED:
        raise refusal(result, "takes a statistic over samples")


def _check_sample_by_sample(node: fx.Node, samples: frozenset[str]) -> None:
    for spec in tensor_specs(node.meta["spec"]):
        if samples & symbols_in(spec.numel) and not counts_samples(spec.numel, samples):
            raise refusal(node, "pairs samples with each other, or leaves some out")
    if isinstance(node.target, OpOverload):
        _check_arguments(node, samples)
    # What only moves entries is for `sample_order`, which looks at the indices.
    if kind_of(node) not in _SAMPLE_MOVES and (mixing := mixing_of(node)) and samples & mixing.meeting:
        raise refusal(node, "works across samples")


def _check_arguments(node: fx.Node, samples: frozenset[str]) -> None:
    args = arguments(node)
    if any(samples & symbols_of(given) and not _is_extent(formal) for formal, given in named_arguments(node)):
        raise refusal(node, "uses the batch size on this rank")
    written = spec_of(args[1]).numel if node.target is aten.slice_scatter.default else 0
    if written != 0 and not counts_samples(written, samples):
        raise refusal(node, "writes to some samples and not to others")
    searches = kind_of(node) in (aten.isin, aten.bucketize) and is_tensor(args[1])
    if searches and samples & symbols_of(spec_of(args[1])):
        raise refusal(node, "compares each sample with all the others")
    if node.target is aten.embedding.default and args[3:4] == (True,):
        raise refusal(node, "scales its gradient by how often each token is in the batch")


def _is_extent(formal: Any) -> bool:
    """Whether an argument says how large the result is, and not what its values are."""
    if formal.name in ("start", "end"):
        return True
    return "int" in str(formal.type) and formal.name not in ("shifts", "diagonal", "offset")
