"""Proves that the collectives of a step cannot deadlock, however its groups overlap.

A graph has no branches, so its collectives have one order, and `collective_schedule.merge` refuses ranks
whose orders contradict each other. Take the earliest collective that is unfinished. Whatever a rank waits for
was started earlier, so every member of its group reaches it; if they all mean the same group and the same
message, it finishes, and by induction so do the rest. This file checks that "if". The ranks of a
model-parallel group run one step on the same batch, which the runtime checks, so their own collectives always
match. `pipeline_schedule` has the proof for the stages.
"""

from collections.abc import Iterator
from itertools import chain

from ruda_compile import ops
from ruda_compile.analysis.collectives import COLLECTIVES
from ruda_compile.errors import GraphError
from ruda_compile.ir.function import Function
from ruda_compile.ir.layout import Layout
from ruda_compile.ir.specs import arguments, spec_of
from ruda_compile.ir.step import Step, is_parameter

_ALL_TO_ALLS = (ops.all_to_all, ops.start_all_to_all)
_EVENTS = {target for target, collective in COLLECTIVES.items() if collective.event}
# What a rank with no rows does for a layer, without seeing the other ranks' graphs.
_PROTOCOLS = (
    ["counts", "dispatch", "dispatch", "dispatch", "return"],
    ["return gradient", "dispatch gradient", "dispatch gradient"],
    ["return gradient", "dispatch", "dispatch gradient", "dispatch gradient"],  # its event says so
)


def verify_no_deadlock(step: Step, after: str) -> None:
    in_layers = (_exchange_faults(function, step.layout) for function in step.functions())
    for fault in chain(_group_faults(step.layout), *in_layers):
        raise GraphError(f"After pass {after}, the ranks could wait for each other: {fault}.")


def _group_faults(layout: Layout) -> Iterator[str]:
    partitions, everyone = layout.partitions, list(range(layout.mesh.ranks))
    for name, partition in partitions.items():
        if sorted(chain(*partition)) != everyone:
            yield f"the groups named {name} do not hold every rank once"
    for (group, ownership), layer in {(own.group, own.ownership): own.name for own in layout.buckets}.items():
        degree, mesh = ownership.degree if ownership else 1, layout.mesh
        owners: dict[tuple[int, ...], list[int]] = {}
        for rank in everyone:
            replica, place = divmod(rank, mesh.shards * mesh.tensor)
            owners.setdefault((replica, place % (degree * mesh.tensor)), []).append(rank)
        if list(map(list, partitions.get(group, ()))) != list(owners.values()):
            yield f"{layer} is sharded over {group}, which are not the ranks that share its parameters"
        for members in partitions[mesh.axes(degree).expert] if degree > 1 else ():
            if [rank // mesh.tensor % degree for rank in members] != list(range(degree)):
                yield f"{layer} exchanges among ranks {list(members)}, which do not own each expert once"


def _exchange_faults(function: Function, layout: Layout) -> Iterator[str]:
    """Ranks agree on a call of an expert layer as a whole, so nothing within it may vary."""
    phases = []
    for node in function.graph.nodes:
        if node.target in _ALL_TO_ALLS:
            phases.append(arguments(node)[2])
        elif node.target in _EVENTS or isinstance(node.target, Function):
            phases.append(None)
        elif node.target is ops.all_to_all_counts:
            phases.append("counts")
            degree = spec_of(arguments(node)[0]).shape[0]
            owned = {spec_of(own).shape[0] for own in function.inputs if is_parameter(own)}
            if not owned <= {own.owned for own in layout.ownerships if own.degree == degree}:
                yield f"{function.name} exchanges among {degree} ranks, which is not its experts' degree"
    if any(phases) and phases not in _PROTOCOLS:
        found = ", ".join(phase or "another collective" for phase in phases)
        yield f"{function.name} runs {found}, which a rank that only serves its experts would not"
