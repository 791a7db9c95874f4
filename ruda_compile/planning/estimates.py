"""A quick estimate for any mesh, scaled from the step of one rank. It chooses which meshes are compiled."""

from functools import cache
from typing import NamedTuple

from torch import fx

from ruda_compile import ops
from ruda_compile.analysis.costs import ROUTING_IMBALANCE, heads_suffice, nominal, result_bytes, shard_bytes
from ruda_compile.analysis.pipeline_schedule import even_segments, most_held
from ruda_compile.analysis.scenario import Routed, Scenario
from ruda_compile.compiler.plan import Plan
from ruda_compile.ir.function import is_chunked
from ruda_compile.ir.levels import LEVELS
from ruda_compile.ir.specs import arguments, spec_of
from ruda_compile.planning.choices import Candidate, Choice, bubble_share, sizes_at, update_seconds
from ruda_compile.planning.cluster import Cluster
from ruda_compile.planning.timeline import Timeline, compute_seconds

# Of a block's forward and backward, and of the size of its input. Recomputing repeats a third of them.
_TENSOR_COLLECTIVES, _CONTEXT_COLLECTIVES, _EXPERT_COLLECTIVES = 10, 11, 4
# Those between are a mixture of these two.
_PARTIAL = range(1, 4)


class _OneRank(NamedTuple):
    """A micro-batch: its time, and the bytes that it keeps for the backward and needs beyond those."""

    seconds: float
    launch_seconds: float
    kept: float
    passing: float
    width: float


class Estimates:
    def __init__(self, whole: Plan, cluster: Cluster) -> None:
        """`whole` is the plan for one rank."""
        self._whole, self._cluster, step = whole, cluster, whole.step
        self._measured = cache(self._measure)
        self._blocks = [call for call in step.forward.calls() if not is_chunked(call)]
        stored, trained = shard_bytes(step.layout, 0), set(step.differentiated)
        self._stored = sum(stored.values())
        # For dense parameters and for experts: the bytes that are gathered, and those that are reduced.
        self._bytes = {owned: [0, 0] for owned in (False, True)}
        for info in step.layout.parameters.values():
            self._bytes[info.ownership is not None][0] += info.numel * info.compute_dtype.itemsize
            self._bytes[info.ownership is not None][1] += stored[info.name] * (info.name in trained)
        layers = [node for node in whole.memory.graph.nodes if node.target is ops.sort_pairs]
        self._expert_layers = len(layers)
        self._top_k = max((nominal(spec_of(arguments(node)[0]).shape[-1]) for node in layers), default=0)
        attended = whole.memory.graph.find_nodes(op="call_function", target=ops.attention)
        self.heads = min((_heads(node, 0) for node in attended), default=None)
        # The keys' and values' size, as a share of the queries'.
        self._key_share = max((_heads(node, 1) * 2 / _heads(node, 0) for node in attended), default=0)
        self.experts = min((own.ownership.experts for own in step.layout.buckets if own.ownership), default=1)
        self.blocks = max(len(self._blocks), len(step.layout.buckets) - 2, 1)

    def of(self, candidate: Candidate) -> Choice:
        (mesh, _, rows, level), cluster, count = candidate, self._cluster, candidate.micro_batches
        one, split, stages = self._one_rank(rows, level), mesh.tensor * mesh.context, mesh.pipeline
        transfer, blocks = cluster.transfer_seconds, self.blocks * (1 + LEVELS[level].share / 3) / stages
        by_queries = bool(self.heads) and not heads_suffice(self.heads or 0, mesh)
        parts = mesh.tensor if by_queries else split
        uneven = -(-self.heads // parts) * parts / self.heads if self.heads else 1
        computing = (one.seconds * (1 + (uneven - 1) / 3) / split + one.launch_seconds) / stages
        part, own = int(one.width / mesh.context), mesh.tensor * stages
        copies = Routed.spread(1000, self._top_k, mesh.expert, 1).sent / 1000
        each = {
            "tensor": blocks * _TENSOR_COLLECTIVES * transfer("all_gather", part, mesh.tensor, 1),
            "context": blocks
            * _CONTEXT_COLLECTIVES
            * transfer("all_to_all", part // mesh.tensor, mesh.context, mesh.tensor),
            "expert": self._expert_layers
            / stages
            * _EXPERT_COLLECTIVES
            * transfer("all_to_all", int(part * copies), mesh.expert, mesh.tensor),
        }
        if by_queries:  # the keys are gathered in both directions, and their gradients are reduced
            keys = int(one.width * self._key_share / mesh.tensor)
            each["context"] += blocks * 3 * transfer("all_gather", keys, mesh.context, mesh.tensor)
        sharing = 0.0
        for owned, (gathered, reduced) in self._bytes.items():
            degree = mesh.expert if owned else 1
            size = (2 * gathered + reduced) // (own * degree)
            sharing += transfer("all_gather", size, mesh.shards // degree, mesh.tensor * degree)
        sharing += 3 * blocks * transfer("all_gather", 0, mesh.shards, 1)
        each |= {"computation": computing, "data": max(sharing - computing * cluster.overlaps, 0)}
        seconds = {name: count * time for name, time in each.items()}
        segments = even_segments(stages, mesh.schedule)
        seconds["pipeline"] = sum(seconds.values()) * bubble_share(segments, count) if stages > 1 else 0
        gradients = sum(reduced for _, reduced in self._bytes.values()) / (own * mesh.shards)
        seconds["computation"] += update_seconds(gradients, count, level, cluster)
        seconds["replicas"] = transfer("all_reduce", int(gradients), mesh.replicas, mesh.shards * mesh.tensor)

        state = self._stored / (own * mesh.shards) + gradients * (1 + 2 * (not LEVELS[level].moments_on_host))
        in_flight = min(most_held(segments, 0), count) if stages > 1 else 1
        peak = int(state + (one.kept * in_flight / stages + one.passing) / split)
        return Choice(candidate, peak, peak <= cluster.usable_memory, seconds)

    def _one_rank(self, rows: int, level: int) -> _OneRank:
        if level not in _PARTIAL or self._whole.captured.checkpointed:
            return self._measured(rows, level)
        share, ends = LEVELS[level].share, (self._measured(rows, own) for own in (0, _PARTIAL.stop))
        return _OneRank(*(least + share * (most - least) for least, most in zip(*ends, strict=True)))

    def _measure(self, rows: int, level: int) -> _OneRank:
        # Moving the moments changes no graph.
        plan = self._whole.at_level(level - LEVELS[level].moments_on_host)
        graph = plan.memory.graph
        scenario = Scenario.of(graph, plan.step.layout, sizes_at(plan, rows), imbalance=ROUTING_IMBALANCE)
        spans = Timeline(graph).spans(scenario, self._cluster)
        launches = len(spans) * self._cluster.launch_seconds
        held = [row[-1] for row in plan.memory.usage(scenario)]
        kept = held[plan.memory.turn] if plan.memory.turn else 0
        outputs = (item for call in self._blocks for item in call.users if item.args[1] == 0)
        width = max(
            (scenario.value(result_bytes(item)) for item in outputs), default=kept / (10 * self.blocks)
        )
        return _OneRank(compute_seconds(spans) - launches, launches, kept, max(held) - kept, width)


def _heads(attention: fx.Node, position: int) -> int:
    return nominal(spec_of(arguments(attention)[position]).shape[2])
