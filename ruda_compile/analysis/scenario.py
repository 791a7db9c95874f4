"""Concrete values for a step's unknowns: the batch's sizes, the routing and the mesh."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

from torch import fx

from ruda_compile import ops
from ruda_compile.analysis.collectives import COLLECTIVES, Setting, Transfer
from ruda_compile.errors import RudaError
from ruda_compile.ir.layout import Layout
from ruda_compile.ir.sizes import evaluate
from ruda_compile.ir.specs import spec_of


class Routed(NamedTuple):
    """One call of an expert layer on one rank: the tokens that it sends and gets, and the pairs it computes.

    A token counts once for each rank that it goes to, the sender included.
    """

    sent: int
    received: int
    pairs: int

    @staticmethod
    def spread(tokens: int, top_k: int, degree: int, imbalance: float) -> Routed:
        """Each choice falls on any rank alike, but this rank gets `imbalance` times its share."""
        owners = degree * (1 - (1 - 1 / degree) ** top_k)
        shares = owners, min(owners * imbalance, degree), min(imbalance, degree) * top_k
        return Routed(*(round(tokens * share) for share in shares))


class Scenario:
    """In each layer the rank that owns the most, with every rank's batch of the same shape.

    The buckets `gathered_once` stay whole.
    """

    def __init__(self, layout: Layout, sizes: Mapping[str, int], gathered_once: frozenset[str]) -> None:
        self.layout, self.gathered_once = layout, gathered_once
        self.value = cache(lambda size: int(evaluate(size, sizes.__getitem__)))
        self._setting = Setting(layout, self.value)

    @staticmethod
    def of(
        graph: fx.Graph,
        layout: Layout,
        batch_sizes: Mapping[str, int],
        *,
        imbalance: float = 1,
        routing: Sequence[Sequence[int]] | None = None,
        gathered_once: frozenset[str] = frozenset(),
    ) -> Scenario:
        """`graph` is a flat graph."""
        sizes = {**layout.sizes(), **batch_sizes}
        exchanges = graph.find_nodes(op="call_function", target=ops.all_to_all_counts)
        if routing is not None and len(routing) != len(exchanges):
            raise RudaError(
                f"The step exchanges tokens in {len(exchanges)} expert layers, but routing has "
                f"{len(routing)} entries. Give one (sent, received, pairs) for each."
            )
        uneven = (own for own in layout.ownerships if not own.is_even)
        loads = {own.owned: sizes[str(own.owned)] * own.degree / own.experts for own in uneven}
        for index, node in enumerate(exchanges):
            tokens, top_k = (evaluate(size, sizes.__getitem__) for size in node.meta["routing"])
            owners = int(str(spec_of(node.args[0]).shape[0]))
            load = imbalance * loads.get(node.meta["owned"], 1)
            routed = routing[index] if routing else Routed.spread(tokens, top_k, owners, load)
            sizes.update(zip(map(str, node.meta["spec"][1:]), routed, strict=True))
        return Scenario(layout, sizes, gathered_once)

    def repeated_gathers(self, graph: fx.Graph) -> set[fx.Node]:
        """The gathers that find their bucket still whole."""
        gathers = graph.find_nodes(op="call_function", target=ops.gather) if self.gathered_once else []
        first = {node.args[0]: node for node in reversed(gathers)}
        return {node for node in gathers if node.args[0] in self.gathered_once} - {*first.values()}

    def transfers(self, graph: fx.Graph) -> dict[fx.Node, Transfer]:
        """The nodes that start a collective in a group of several ranks."""
        repeated = self.repeated_gathers(graph)
        found = {node: self.transfer(node) for node in graph.nodes if node.target in COLLECTIVES}
        return {
            node: transfer
            for node, transfer in found.items()
            if node not in repeated and self.layout.group_size(transfer.group) > 1
        }

    def transfer(self, node: fx.Node) -> Transfer:
        return COLLECTIVES[node.target].transfer(node, self._setting)
