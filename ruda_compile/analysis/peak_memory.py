"""The memory that a rank's tensors take at each point of a step."""

import operator
from collections.abc import Iterator, Mapping
from functools import lru_cache

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.analysis.costs import HEADS, ROUTING_IMBALANCE, gathered_bytes, result_bytes, shard_bytes
from ruda_compile.analysis.flatten import flat_graph
from ruda_compile.analysis.pipeline_schedule import most_held, segments_of
from ruda_compile.analysis.scenario import Scenario
from ruda_compile.ir.sizes import Size, minimum
from ruda_compile.ir.specs import arguments, spec_of, tensor_specs
from ruda_compile.ir.step import Step

aten = torch.ops.aten

KINDS = ("parameters", "optimizer", "gradients", "gathered parameters", "unreduced gradients", "activations")
_GRADIENTS, _GATHERED, _UNREDUCED, _ACTIVATIONS = range(2, 6)
_ALIASES = (
    aten.view.default,
    aten.permute.default,
    aten.expand.default,
    aten.slice.Tensor,
    ops.rescale,
    ops.stack_rows,
)
_REMEMBERED = 32
# What these allocate depends on the mesh.
_SPECIAL = (ops.gather, ops.reduce_scatter, ops.reduce_rows)
_ATTENTION = (ops.attention, ops.attention_backward)
_MATMULS = (ops.matmul, ops.grouped_matmul, ops.grouped_outer, *_ATTENTION)


class MemoryModel:
    """Counts shards, gradients, AdamW's state, and the step's buffers, but not a kernel's small workspace.

    A buffer is held from the node that makes it to the last that reads a view of it. `on_cpu`, attention
    widens 16-bit operands, and so do matmuls, but for bf16 where they `multiply_bf16`. On `gloo`, a reduction
    holds every peer's part until it adds them up.
    """

    def __init__(
        self,
        step: Step,
        logit_chunk_bytes: int,
        on_cpu: bool,
        gloo: bool,
        moments_on_host: bool = False,
        multiply_bf16: bool = False,
    ) -> None:
        self._moments_on_host = moments_on_host
        self._widened = {torch.float16, *[torch.bfloat16] * (not multiply_bf16)} if on_cpu else set()
        self.graph = flat_graph(step, in_chunks=True)
        # The position of the backward's first node, or 0 if there is none.
        self.turn = next(
            (at for at, own in enumerate(self.graph.nodes) if own.meta.get("phase") == "backward"), 0
        )
        self._layout, self._differentiated = step.layout, step.differentiated
        self._stage = step.stage
        self._in_flight = most_held(segments_of(step.layout), step.stage) if step.layout.chunks else 1
        self._logit_chunk_bytes, self._on_cpu, self._gloo = logit_chunk_bytes, on_cpu, gloo
        # A buffer goes by the node that stands for it. These say which each node makes, and which it frees.
        self._made: dict[fx.Node, list[tuple[fx.Node, Size]]] = {}
        self._scratch: dict[fx.Node, Size] = {}
        self._kinds: dict[fx.Node, int] = {}
        self._freed: dict[fx.Node, list[fx.Node]] = {}
        self._fitted: dict[int, list[Mapping[str, int]]] = {}
        self._find_lifetimes()
        self._peak = lru_cache(maxsize=256)(self._peak_at)

    def peak(self, sizes: Mapping[str, int], accumulating: bool = False) -> int:
        """What a memory budget must allow for. While `accumulating`, the gradients already exist."""
        return self._peak(frozenset({**sizes, **self._layout.sizes()}.items()), accumulating)

    def fits(self, sizes: Mapping[str, int], budget: int) -> bool:
        """While accumulating. A batch that is no larger than one that has fitted is not worked out."""
        known = self._fitted.setdefault(budget, [])
        if not any(all(size <= own.get(name, 0) for name, size in sizes.items()) for own in known):
            if self.peak(sizes, accumulating=True) > budget:
                return False
            known[:] = [sizes, *known[:_REMEMBERED]]
        return True

    def fullest(self, sizes: Mapping[str, int], accumulating: bool) -> tuple[int, ...]:
        """The bytes of each of `KINDS` at that peak."""
        scenario = Scenario.of(self.graph, self._layout, sizes, imbalance=ROUTING_IMBALANCE)
        return max(self.usage(scenario, accumulating), key=sum)

    def usage(self, scenario: Scenario, accumulating: bool = False) -> Iterator[tuple[int, ...]]:
        """While each node of `graph` runs, the bytes of each of `KINDS`."""
        # A model-parallel group runs one micro-batch for each of its ranks.
        accumulating = accumulating or scenario.layout.mesh.model_ranks > 1
        if self._in_flight == 1:
            return self._alone(scenario, accumulating)
        rows = list(self._alone(scenario, accumulating))
        kept = sum(rows[self.turn][_GATHERED:]) if self.turn else 0
        return (
            (*row[:_ACTIVATIONS], row[_ACTIVATIONS] + round((self._in_flight - 1) * kept)) for row in rows
        )

    def _alone(self, scenario: Scenario, accumulating: bool) -> Iterator[tuple[int, ...]]:
        """With no other micro-batch under way."""
        shards = shard_bytes(scenario.layout, self._stage)
        gradients = sum(shards[name] for name in self._differentiated)
        # From the host, the moments come for one parameter at a time.
        moments = (
            max(map(shards.__getitem__, self._differentiated), default=0)
            if self._moments_on_host
            else gradients
        )
        held = [sum(shards.values()), 2 * moments, accumulating * gradients, 0, 0, 0]
        live: dict[fx.Node, int] = {}
        repeated = scenario.repeated_gathers(self.graph)
        for node in self.graph.nodes:
            scratch = scenario.value(self._scratch[node]) if node in self._scratch else 0
            if node.target in _SPECIAL and node not in repeated:
                live[node] = self._special_bytes(node, scenario, shards)
                if node.target in (ops.reduce_scatter, ops.reduce_rows) and not accumulating:
                    # What the reduction gives becomes `.grad`.
                    fresh = sum(shards[name] for name in arguments(node)[1])
                    held[_GRADIENTS] += fresh
                    live[node] -= fresh
                held[self._kinds[node]] += live[node]
                if node.target is ops.gather and node.args[0] in scenario.gathered_once:
                    del live[node]
            for owner, size in self._made.get(node, ()):
                live[owner] = scenario.value(size)
                held[self._kinds[owner]] += live[owner]
            yield (*held[:_ACTIVATIONS], held[_ACTIVATIONS] + scratch)
            for owner in self._freed.get(node, ()):
                held[self._kinds[owner]] -= live.pop(owner, 0)

    def _peak_at(self, sizes: frozenset[tuple[str, int]], accumulating: bool) -> int:
        return sum(self.fullest(dict(sizes), accumulating))

    def _find_lifetimes(self) -> None:
        owners: dict[fx.Node, list[fx.Node]] = {}
        last_reader: dict[fx.Node, fx.Node] = {}
        for node in self.graph.nodes:
            read = [owner for source in node.all_input_nodes for owner in owners[source]]
            if base := _base_of(node):
                owners[node] = owners[base]
            else:
                owners[node] = [node, *(read if node.target in ops.STARTS else ())]
                self._kinds[node] = _GATHERED if node.target is ops.gather else _ACTIVATIONS
                last_reader[node] = node
                is_stored = not isinstance(node.meta.get("spec"), tuple) and node.target is not ops.to_host
                if is_stored and (size := result_bytes(node)) != 0:
                    # A call's several results exist while it runs, beside its inputs.
                    maker = arguments(node)[0] if node.target is operator.getitem else node
                    self._made.setdefault(maker, []).append((node, size))
            if (scratch := self._scratch_bytes(node)) != 0:
                self._scratch[node] = scratch
            if node.target in (ops.reduce_scatter, ops.reduce_rows):
                self._kinds.update(dict.fromkeys(owners[node], _UNREDUCED))
            held = [owner for value in node.meta.get("held", ()) for owner in owners[value]]
            last_reader.update(dict.fromkeys([*read, *held], node))
        for owner, reader in last_reader.items():
            self._freed.setdefault(reader, []).append(owner)

    def _scratch_bytes(self, node: fx.Node) -> Size:
        if node.target in HEADS:
            hidden, weight = map(spec_of, arguments(node)[:2])
            logits = minimum(
                hidden.shape[0] * weight.shape[0] * hidden.dtype.itemsize, self._logit_chunk_bytes
            )
            return 3 * logits + 2 * weight.nbytes if hidden.dtype in self._widened else logits
        if not self._on_cpu or node.target not in _MATMULS:
            return 0
        specs = (spec for part in (node, *node.all_input_nodes) for spec in tensor_specs(part.meta["spec"]))
        widened = (torch.float16, torch.bfloat16) if node.target in _ATTENTION else self._widened
        return sum(2 * spec.nbytes for spec in specs if spec.dtype in widened)

    def _special_bytes(self, node: fx.Node, scenario: Scenario, shards: Mapping[str, int]) -> int:
        args, layout = arguments(node), scenario.layout
        bucket = layout.bucket_named[args[0]]
        if node.target is ops.gather:
            return gathered_bytes(layout, bucket)
        local_shards, peers = sum(shards[name] for name in args[1]), layout.group_size(bucket.group) - 1
        arriving = local_shards * (peers if self._gloo else min(peers, 1))
        if node.target is ops.reduce_scatter:
            return arriving
        transfer = scenario.transfer(node)
        return transfer.bytes + (local_shards if transfer.kind == "all_gather" else arriving)


def _base_of(node: fx.Node) -> fx.Node | None:
    """The node whose memory this one's result lies in."""
    args = arguments(node)
    if "overwrites" in node.meta:
        return args[node.meta["overwrites"]]
    source = args[0] if node.target is operator.getitem else node
    is_gathered = source.target is ops.wait and arguments(source)[0].target is ops.gather
    return args[0] if is_gathered or node.target in _ALIASES else None
