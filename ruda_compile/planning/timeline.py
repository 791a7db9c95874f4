"""When each kernel and collective of a step would run, by the cost model."""

import operator
from typing import NamedTuple

from torch import fx

from ruda_compile import ops
from ruda_compile.analysis.collectives import Transfer
from ruda_compile.analysis.costs import flops, result_bytes, runs
from ruda_compile.analysis.scenario import Scenario
from ruda_compile.fusion import is_view
from ruda_compile.ops.chunks import room_for_chunks
from ruda_compile.planning.cluster import Cluster

_FREE = (operator.getitem, ops.stack_rows, ops.rescale, ops.constant, ops.padding_mask, room_for_chunks)
_COPIES = (ops.to_host, ops.from_host)


class Span(NamedTuple):
    """In seconds. `transfer` is None for computation."""

    node: fx.Node
    start: float
    end: float
    transfer: Transfer | None


class Timeline:
    """One queue of kernels and one of collectives, which meet where a flat graph waits."""

    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        sizes = {node: result_bytes(node) for node in graph.nodes}
        self._work = {
            node: (flops(node), [sizes[part] * runs(node) for part in (node, *node.all_input_nodes)])
            for node in graph.nodes
            if node.meta.get("phase") in ("forward", "backward")
            and not (node.target in _FREE or is_view(node) or getattr(node.target, "has_effect", False))
        }

    def spans(self, scenario: Scenario, cluster: Cluster) -> list[Span]:
        transfers, layout = scenario.transfers(self._graph), scenario.layout
        spans: dict[fx.Node, Span] = {}
        now = link_free = 0.0
        for node in self._graph.nodes:
            if transfer := transfers.get(node):
                group, start = layout.partitions[transfer.group][0], max(now, link_free)
                members, stride = len(group), group.step
                link_free = start + cluster.transfer_seconds(transfer.kind, transfer.bytes, members, stride)
                spans[node] = Span(node, start, link_free, transfer)
                now = now if cluster.overlaps and node.target in (*ops.STARTS, ops.send) else link_free
            elif node.target is ops.wait and (started := spans.get(node.all_input_nodes[0])):
                now = max(now, started.end)
            elif work := self._work.get(node):
                seconds = cluster.compute_seconds(scenario.value(work[0]), sum(map(scenario.value, work[1])))
                if node.target in _COPIES:
                    seconds = scenario.value(work[1][0]) / cluster.host_bandwidth
                spans[node] = Span(node, now, now + seconds, None)
                now += seconds
        return list(spans.values())


def step_seconds(spans: list[Span]) -> float:
    return max((span.end for span in spans), default=0.0)


def compute_seconds(spans: list[Span]) -> float:
    return sum(span.end - span.start for span in spans if span.transfer is None)
