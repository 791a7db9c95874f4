"""The predicted collectives, FLOPs and peak memory of a step."""

import math
import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.analysis.collectives import Transfer, once_a_step, why
from ruda_compile.analysis.costs import flops
from ruda_compile.analysis.peak_memory import KINDS, MemoryModel
from ruda_compile.analysis.pipeline_schedule import segments_of, stage_loads
from ruda_compile.analysis.scenario import Scenario
from ruda_compile.fusion import is_view
from ruda_compile.ir.kernel import Kernel
from ruda_compile.ir.layout import Layout, ParameterInfo
from ruda_compile.ir.sharding import CONTEXT, TENSOR
from ruda_compile.ir.specs import arguments, tensor_specs
from ruda_compile.ir.step import Step
from ruda_compile.support.torch_private import OpOverload

_WIDTH, _CHANGE_WIDTH = 96, 62
_LATE = "has a denominator that only the forward gives"
_STATISTICS = 'needs sums over the whole step, unless statistics="round"'


@dataclass(frozen=True)
class Collective:
    """`bytes` is the size of the unsharded tensors, added over the `count` calls of one step on one rank.

    For an all-to-all it is what the rank sends, to itself as well.
    """

    kind: str
    group: str
    count: int
    bytes: int


@dataclass(frozen=True)
class Report:
    """One step on the fullest rank, with one batch of the example's sizes on every rank.

    `passes` gives the number of operators after each, and `changes` how many of each kind a pass added or
    removed; a pass that left them as they were has no entry there. A repeated block counts once. The peak
    counts shards, gradients, AdamW's state and the step's buffers, but not a kernel's small workspace.
    """

    mesh: dict[str, int]
    sizes: dict[str, int]
    passes: dict[str, int]
    changes: dict[str, dict[str, int]]
    parameter_bytes_per_rank: int
    peak_bytes_per_rank: int
    bytes_at_peak: dict[str, int]
    peak_at: str
    flops: int
    collectives: list[Collective]
    kernels: list[str]
    kernel_launches: int
    aten_operators: dict[str, int]
    # The loss terms for which a step runs an extra forward of every micro-batch but the last, and why.
    extra_forward: dict[str, str]
    # For each group and kind of collective, how many there are for each reason.
    reasons: dict[str, dict[str, int]]
    # The share of the matmuls' FLOPs that each model-parallel axis splits, that of the parameters in use that
    # the tensor axis does, and the operators that run replicated because they have no sharding rule.
    split_flops: dict[str, float]
    split_parameters: float
    without_rule: list[str]
    # On a pipeline: the stage that all the rest is about, and each chunk's stage and modules.
    stage: int
    chunks: list[tuple[int, list[str]]]

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        def listed(entries: Mapping[str, Any], form: str) -> str:
            return ", ".join(form.format(*entry) for entry in entries.items()) or "none"

        idle = [name for name in self.passes if name not in self.changes]
        rows = {
            "step": [f"{listed(self.mesh, '{} {}')} ranks; on each, {listed(self.sizes, '{} {}')}"],
            "passes": [
                *(f"{name:<21}{self.passes[name]:>6}  {self.changed(name)}" for name in self.changes),
                *(textwrap.wrap(f"no change: {', '.join(idle)}", _WIDTH) if idle else []),
            ],
            "memory": [
                *(f"{kind:<21}{amount(size, 'B'):>9}" for kind, size in self.bytes_at_peak.items()),
                f"{'peak per rank':<21}{amount(self.peak_bytes_per_rank, 'B'):>9}  {self.peak_at}",
            ],
            "collectives": [line for entry in self.collectives for line in self._described(entry)],
            "matmuls": [f"{amount(self.flops, 'FLOP')} per rank"],
            "kernels": [f"{len(self.kernels)} fused, launched {self.kernel_launches} times"],
            "left to ATen": [listed(self.aten_operators, "{} x {}")],
        }
        for axis, share in self.split_flops.items():
            also = f" and {self.split_parameters:.0%} of the parameters" if axis == TENSOR else ""
            work = "the work evenly" if axis == "pipeline" else "the matmuls' FLOPs"
            rows[f"{axis} axis"] = [f"splits {share:.0%} of {work}{also}"]
        for stage, names in self.chunks:
            held = " to ".join(dict.fromkeys(names[:1] + names[-1:])) or "weights that it has read before"
            rows["pipeline axis"].append(f"stage {stage}{' (shown)' * (stage == self.stage)} runs {held}")
        if self.without_rule:
            rows["replicated"] = [
                f"{name} has no sharding rule, and runs replicated" for name in self.without_rule
            ]
        if self.extra_forward:
            reasons = [f"{name} {reason}" for name, reason in self.extra_forward.items()]
            rows["extra forward"] = ["of each micro-batch but the last in a step, because", *reasons]
        return "\n".join(
            f"{'' if at else key:<14}{line}"
            for key, lines in rows.items()
            for at, line in enumerate(lines or ["none"])
        )

    def _described(self, entry: Collective) -> list[str]:
        head = f"{entry.group:<9}{entry.kind:<14}{amount(entry.bytes, 'B'):>9}  in {entry.count}"
        reasons = self.reasons[f"{entry.group} {entry.kind}"]
        if len(reasons) == 1 and len(line := f"{head}, because {next(iter(reasons))}") <= _WIDTH:
            return [line]
        return [head, *(f"  {count} because {reason}" for reason, count in reasons.items())]

    def changed(self, name: str) -> str:
        """The pass's largest changes in a few words, those to ATen's operators last."""
        if name == next(iter(self.passes)):
            return "operators traced"
        changes = sorted(self.changes[name].items(), key=lambda item: (item[0][:5] == "aten.", -abs(item[1])))
        words = [f"{count:+} {key.split('.')[1] if '.' in key else key}" for key, count in changes]
        shown = max(n for n in range(len(words) + 1) if len(", ".join(words[:n])) <= _CHANGE_WIDTH)
        return ", ".join([*words[:shown], *["..."][: len(words) - shown]]) or "reordered"


def amount(value: float, unit: str) -> str:
    rounded = float(f"{value:.3g}")
    power = min(int(math.log10(max(rounded, 1))) // 3, 6)
    return f"{rounded / 1000**power:.3g} {['', 'k', 'M', 'G', 'T', 'P', 'E'][power]}{unit}"


def tally(transfers: Iterable[Transfer]) -> list[Collective]:
    calls: dict[tuple[str, str], list[int]] = {}
    for kind, group, size in transfers:
        calls.setdefault((group, kind), []).append(size)
    return [Collective(kind, group, len(sizes), sum(sizes)) for (group, kind), sizes in sorted(calls.items())]


def make_report(
    step: Step,
    memory: MemoryModel,
    scenario: Scenario,
    batch_sizes: dict[str, int],
    operators: Mapping[str, list[str]],
    accumulating: bool,
) -> Report:
    """`operators` lists what the step calls after each pass."""
    layout, graph = step.layout, memory.graph
    held, fullest = max(
        zip(memory.usage(scenario, accumulating), graph.nodes, strict=True), key=lambda pair: sum(pair[0])
    )
    micro_batches = layout.mesh.model_ranks
    explained = [(transfer, why(node) or "") for node, transfer in scenario.transfers(graph).items()]
    explained = explained * micro_batches + once_a_step(layout, step.stage, step.differentiated)
    if layout.mesh.ranks > 1 and step.terms:
        sums = Transfer("all_reduce", "all", len(step.terms) * torch.float64.itemsize)
        explained.append((sums, "the loss is that of all ranks"))
    reasons: dict[str, Counter[str]] = {}
    for transfer, reason in explained:
        reasons.setdefault(f"{transfer.group} {transfer.kind}", Counter())[reason] += 1
    work = {node: scenario.value(flops(node)) for node in graph.nodes}
    sizes = [(info.numel, info.split is not None) for info in _parameters_read(graph, layout)]
    own_nodes = (
        node for entry in step.functions() if entry is not step.prepare for node in entry.graph.nodes
    )
    aten_calls = [node for node in own_nodes if isinstance(node.target, OpOverload) and not is_view(node)]
    launches = [node.target.name for node in graph.nodes if isinstance(node.target, Kernel)]
    return Report(
        mesh=layout.mesh.sizes,
        sizes=batch_sizes,
        passes={name: len(names) for name, names in operators.items()},
        changes={
            name: _difference(before, after)
            for (_, before), (name, after) in pairwise([("", list[str]()), *operators.items()])
            if before != after
        },
        parameter_bytes_per_rank=held[0],
        peak_bytes_per_rank=sum(held),
        bytes_at_peak=dict(zip(KINDS, held, strict=True)),
        peak_at=f"in the {fullest.meta.get('phase', 'step')} of {fullest.meta.get('module') or 'the model'}",
        flops=micro_batches * sum(work.values()),
        collectives=tally(transfer for transfer, _ in explained),
        kernels=sorted(set(launches)),
        kernel_launches=micro_batches * len(launches),
        aten_operators=dict(Counter(str(node.target) for node in aten_calls)),
        extra_forward={
            term.name: _LATE if term.late else _STATISTICS
            for term in step.terms
            if term.late or term.statistics
        },
        reasons={key: dict(counts) for key, counts in reasons.items()},
        split_flops=_split_flops(layout, work),
        split_parameters=sum(size * split for size, split in sizes) / max(sum(size for size, _ in sizes), 1),
        without_rule=step.without_rule,
        stage=step.stage,
        chunks=[
            (chunk.stage, [bucket.name for bucket in layout.buckets if bucket.chunk == at])
            for at, chunk in enumerate(layout.chunks)
        ],
    )


def _split_flops(layout: Layout, work: Mapping[fx.Node, int]) -> dict[str, float]:
    """On a pipeline, it is the share of the cost that is spread evenly over the stages."""
    shares = {}
    for axis in layout.mesh.sizes.keys() & {TENSOR, CONTEXT}:
        is_split = {node: any(own.on(axis) for own in tensor_specs(node.meta.get("spec"))) for node in work}
        split = layout.group_size(axis) * sum(count for node, count in work.items() if is_split[node])
        shares[axis] = split / max(
            split + sum(count for node, count in work.items() if not is_split[node]), 1
        )
    if layout.chunks:
        loads = stage_loads(segments_of(layout), layout.mesh.pipeline)
        shares["pipeline"] = min(loads) * len(loads) / max(sum(loads), 1)
    return dict(sorted(shares.items()))


def _parameters_read(graph: fx.Graph, layout: Layout) -> set[ParameterInfo]:
    return {
        layout.bucket_named[arguments(gather)[0]].parameters[arguments(item)[1]]
        for gather in graph.find_nodes(op="call_function", target=ops.gather)
        for wait in gather.users
        for item in wait.users
        if item.users
    }


def _difference(before: list[str], after: list[str]) -> dict[str, int]:
    counts = Counter(after)
    counts.subtract(before)
    return {name: count for name, count in sorted(counts.items()) if count}
