"""A flat graph with numbers for its sizes, shards for its inputs, and torch's functional collectives."""

import math
import operator
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.analysis.flatten import flat_graph
from ruda_compile.analysis.scenario import Scenario
from ruda_compile.inspection.mlir.building import PlainGraph, rows_of
from ruda_compile.inspection.mlir.resharding import Reshards
from ruda_compile.ir.graph import add_input
from ruda_compile.ir.layout import ParameterInfo
from ruda_compile.ir.specs import TensorSpec, arguments, is_tensor, spec_of
from ruda_compile.ir.step import Step, input_of
from ruda_compile.ops.collectives import received_pairs
from ruda_compile.ops.step_samples import among_step, own_samples, sum_over_ranks
from ruda_compile.support.torch_private import functional_collectives as collectives

aten = torch.ops.aten


class PlainStep(PlainGraph):
    """Every node of `graph` but a call with several results is one tensor, and has a `phase`.

    `results` holds, by name, what each phase is for: the loss's sums, a flag for each check of values, and
    the gradients' shards.
    """

    def __init__(self, step: Step, sizes: dict[str, int]) -> None:
        flat = flat_graph(step)
        super().__init__(Scenario.of(flat, step.layout, sizes))
        self.results = {"forward": dict[str, fx.Node](), "backward": {}}
        self._shards: dict[str, fx.Node] = {}
        self._faults: list[fx.Node] = []
        handlers: dict[Any, Any] = {
            ops.gather: self._gather,
            ops.reduce_scatter: self._reduce_scatter,
            ops.reduce_rows: self._reduce_rows,
            ops.all_to_all_counts: self._all_to_all_counts,
            ops.start_all_to_all: self._all_to_all,
            ops.step_total: self._all_reduce,
            sum_over_ranks: self._all_reduce,
            among_step: self._among_step,
            own_samples: self._own_samples,
            ops.all_reduce: self._all_reduce,
            **Reshards(self).handlers,
            **dict.fromkeys((ops.begin_segment, ops.record_reach), lambda *_: None),
            ops.send: self._send,
            ops.receive: self._receive,
            **dict.fromkeys((ops.to_host, ops.from_host), lambda node, value: value),
            ops.record_fault: self._record_fault,
            received_pairs: self._received_pairs,
            ops.wait: lambda node, finish: finish(node),
            operator.getitem: lambda node, parts, index: parts[index],
        }
        host_inputs = flat.find_nodes(op="placeholder")[: len(step.prepare.inputs) if step.prepare else 0]
        seeds = (f"gradient_of_{term.name}" for term in step.terms)
        for node in flat.nodes:
            if node.op == "placeholder" and node not in host_inputs:
                feed = input_of(node)
                name = "_".join(str(part) for part in feed[:2] if part is not None) if feed else next(seeds)
                self.values[node] = add_input(self.graph, name, self.fixed(node.meta["spec"]))
            elif node.op == "call_function" and node.meta["phase"] != "prepare":
                self.source = node
                args = fx.map_arg(self.fixed(node.args), self.values.__getitem__)
                made = self.values[node] = handlers.get(node.target, self.copy)(node, *args)
                if is_tensor(made) and is_tensor(node):
                    made.meta["spec"] = replace(spec_of(made), sharding=spec_of(node).sharding)
        returned = arguments(flat.output_node())[0][len(step.prepare.outputs) if step.prepare else 0 :]
        names = [f"{term.name}_sum" for term in step.terms]
        names += [f"{term.name}_{part}" for term in step.terms if term.late for part in ("count", "weight")]
        for name, value in zip([*names, *step.updated_buffers], returned, strict=False):
            if isinstance(value, fx.Node):
                self.results["forward"][name] = self.values[value]
        for number, found in enumerate(self._faults):
            self.results[found.meta.get("phase", "forward")][f"fault_{number}"] = found

    def _shard(self, info: ParameterInfo, shards: int) -> fx.Node:
        if info.name not in self._shards:
            spec = TensorSpec((info.largest_shard(shards),), info.stored_dtype)
            self._shards[info.name] = add_input(self.graph, f"shard_{info.name}", spec)
        return self.cast(self._shards[info.name], info.compute_dtype)

    def _gather(self, node: fx.Node, name: str) -> Any:
        bucket = self.layout.bucket_named[name]
        shards = self.layout.group_size(bucket.group)
        started = self.all_gather([self._shard(info, shards) for info in bucket.parameters], bucket.group)
        shapes = [self.fixed(info.local_spec).shape for info in bucket.parameters]
        return lambda _: [
            self.reshaped(full, *shape) for full, shape in zip(self.finish(started), shapes, strict=True)
        ]

    def _reduce_scatter(self, node: fx.Node, name: str, names: list[str], gradients: list[fx.Node]) -> Any:
        group = self.layout.bucket_named[name].group
        size, target = self.layout.group_size(group), collectives.reduce_scatter_tensor.default
        shards = [self.layout.parameters[key].largest_shard(size) for key in names]
        unsharded = [
            self.reshaped(value, shard * size) for value, shard in zip(gradients, shards, strict=True)
        ]
        started = [self.start(target, full, rows_of(full) // size, group, "sum", size) for full in unsharded]
        return lambda _: self._keep_gradients(names, self.finish(started))

    def _reduce_rows(
        self, node: fx.Node, name: str, names: list[str], rows: fx.Node, ids: fx.Node, skipped: int
    ) -> Any:
        """Rows that travel are summed into the first shard of the table."""
        height, width = self.fixed(self.layout.parameters[names[0]].local_spec).shape
        transfer = self.scenario.transfer(node)

        def table(rows: fx.Node, ids: fx.Node, height: int) -> fx.Node:
            spec = TensorSpec((height, width), ops.accumulation_dtype(spec_of(rows).dtype))
            return self.add(ops.embedding_gradient, (rows, ids, height, skipped, None), spec)

        if transfer.kind != "all_gather":
            return self._reduce_scatter(node, name, names, [table(rows, ids, height)])
        started, own = self.all_gather([rows, ids], transfer.group), height // self.layout.mesh.shards

        def finish(_: fx.Node) -> None:
            all_rows, all_ids = self.finish(started)
            self._keep_gradients(names, [self.reshaped(table(all_rows, all_ids, own), own * width)])

        return finish

    def _keep_gradients(self, names: list[str], shards: list[fx.Node]) -> None:
        self.results["backward"].update(zip(names, shards, strict=True))

    def _exchange(self, node: fx.Node, rows: fx.Node) -> fx.Node:
        """With tokens spread evenly, a rank gets as many rows as it sends."""
        transfer = self.scenario.transfer(node)
        size = self.layout.group_size(transfer.group)
        splits = [(rows_of(rows) + index) // size for index in range(size)]
        return self.start(
            collectives.all_to_all_single.default, rows, rows_of(rows), transfer.group, splits, splits
        )

    def _all_to_all_counts(self, node: fx.Node, counts: fx.Node, *_: object) -> Any:
        return [*self.finish([self._exchange(node, counts)]), *self.fixed(node.meta["spec"][1:])]

    def _send(self, node: fx.Node, source: int, destination: int, values: list[fx.Node]) -> None:
        sent = {f"to_segment_{destination}_from_{source}_{at}": value for at, value in enumerate(values)}
        self.results[node.meta["phase"]].update(sent)

    def _receive(self, node: fx.Node, source: int, destination: int) -> list[fx.Node]:
        specs = enumerate(self.fixed(node.meta["spec"]))
        return [
            add_input(self.graph, f"to_segment_{destination}_from_{source}_{at}", spec) for at, spec in specs
        ]

    def _record_fault(self, node: fx.Node, found: fx.Node, *_: object) -> None:
        self._faults.append(found)

    def _received_pairs(self, node: fx.Node, arrived: fx.Node, counts: fx.Node) -> fx.Node:
        return self.add(aten.select.int, (arrived, 1, 1), self.fixed(node.meta["spec"]))

    def _all_to_all(self, node: fx.Node, rows: fx.Node, *_: object) -> Any:
        started = self._exchange(node, rows)
        return lambda _: self.finish([started])[0]

    def _among_step(self, node: fx.Node, own: fx.Node, dim: int, first: int, total: int) -> fx.Node:
        spec = self.fixed(node.meta["spec"])
        after = total - first - spec_of(own).shape[dim]
        padding = [*[0, 0] * (len(spec.shape) - dim - 1), first, after]
        return self.add(aten.constant_pad_nd.default, (own, padding), spec)

    def _own_samples(self, node: fx.Node, whole: fx.Node, dim: int, first: int, count: int) -> fx.Node:
        return self.add(
            aten.slice.Tensor, (whole, dim, first, first + count, 1), self.fixed(node.meta["spec"])
        )

    def _all_reduce(self, node: fx.Node, addend: fx.Node, *_: object) -> fx.Node:
        shape, group = self.fixed(node.meta["spec"]).shape, self.scenario.transfer(node).group
        flat = self.reshaped(addend, math.prod(shape))
        started = self.start(collectives.all_reduce.default, flat, rows_of(flat), group, "sum")
        return self.reshaped(self.finish([started])[0], *shape)
