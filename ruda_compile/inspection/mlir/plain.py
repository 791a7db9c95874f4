"""A flat graph with numbers for its sizes, shards for its inputs, and torch's functional collectives."""

import math
import operator
from typing import Any

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.analysis.flatten import flat_graph
from ruda_compile.analysis.scenario import Scenario
from ruda_compile.ir.graph import add_input, add_node, map_sizes
from ruda_compile.ir.layout import ParameterInfo
from ruda_compile.ir.specs import TensorSpec, arguments, spec_of
from ruda_compile.ir.step import Step, input_of
from ruda_compile.ops.collectives import received_pairs
from ruda_compile.support.torch_private import functional_collectives as collectives

aten = torch.ops.aten


class PlainStep:
    """Every node of `graph` but a call with several results is one tensor, and has a `phase`.

    `results` holds, by name, what each phase is for: the loss's sums, a flag for each check of values, and
    the gradients' shards.
    """

    def __init__(self, step: Step, sizes: dict[str, int]) -> None:
        flat = flat_graph(step)
        self.graph, self.results = fx.Graph(), {"forward": dict[str, fx.Node](), "backward": {}}
        self._layout, self._scenario = step.layout, Scenario.of(flat, step.layout, sizes)
        self._values: dict[fx.Node, Any] = {}
        self._shards: dict[str, fx.Node] = {}
        self._phase = "forward"
        self._faults: list[fx.Node] = []
        handlers: dict[Any, Any] = {
            ops.gather: self._gather,
            ops.reduce_scatter: self._reduce_scatter,
            ops.reduce_rows: self._reduce_rows,
            ops.all_to_all_counts: self._all_to_all_counts,
            ops.start_all_to_all: self._all_to_all,
            ops.step_total: self._all_reduce,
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
                self._values[node] = add_input(self.graph, name, self._fixed(node.meta["spec"]))
            elif node.op == "call_function" and node.meta["phase"] != "prepare":
                self._phase = node.meta["phase"]
                args = fx.map_arg(self._fixed(node.args), self._values.__getitem__)
                self._values[node] = handlers.get(node.target, self._copy)(node, *args)
        returned = arguments(flat.output_node())[0][len(step.prepare.outputs) if step.prepare else 0 :]
        names = [f"{term.name}_sum" for term in step.terms]
        names += [f"{term.name}_{part}" for term in step.terms if term.late for part in ("count", "weight")]
        for name, value in zip([*names, *step.updated_buffers], returned, strict=False):
            if isinstance(value, fx.Node):
                self.results["forward"][name] = self._values[value]
        for number, found in enumerate(self._faults):
            self.results[found.meta.get("phase", "forward")][f"fault_{number}"] = found

    def _fixed(self, value: Any) -> Any:
        return map_sizes(value, self._scenario.value)

    def _add(self, target: Any, args: tuple[Any, ...], spec: Any, kwargs: Any = None) -> fx.Node:
        node = add_node(self.graph, target, args, spec, kwargs=kwargs)
        node.meta["phase"] = self._phase
        return node

    def _copy(self, node: fx.Node, *args: Any) -> Any:
        kwargs = fx.map_arg(self._fixed(node.kwargs), self._values.__getitem__)
        call = self._add(node.target, args, spec := self._fixed(node.meta["spec"]), kwargs)
        if not isinstance(spec, tuple):
            return call
        return [part and self._add(operator.getitem, (call, index), part) for index, part in enumerate(spec)]

    def _reshaped(self, value: fx.Node, *shape: int) -> fx.Node:
        """Cut short, or padded with zeros, to fit."""
        spec, count = spec_of(value), math.prod(shape)
        if spec.numel != count:
            flat = self._reshaped(value, int(str(spec.numel)))
            value = self._add(
                aten.constant_pad_nd.default,
                (flat, [0, count - spec.numel]),
                TensorSpec((count,), spec.dtype),
            )
        return self._add(aten.view.default, (value, list(shape)), TensorSpec(shape, spec.dtype))

    def _cast(self, value: fx.Node, dtype: torch.dtype) -> fx.Node:
        spec = TensorSpec(spec_of(value).shape, dtype)
        return (
            value
            if spec == spec_of(value)
            else self._add(aten._to_copy.default, (value,), spec, {"dtype": dtype})
        )

    def _start(self, target: Any, value: fx.Node, rows: int, group: str, *options: Any) -> fx.Node:
        """A group of one needs no collective."""
        if self._layout.group_size(group) == 1:
            return value
        spec = TensorSpec((rows, *spec_of(value).shape[1:]), spec_of(value).dtype)
        return self._add(target, (value, *options, group), spec)

    def _finish(self, values: list[fx.Node]) -> list[fx.Node]:
        wait = collectives.wait_tensor.default
        return [
            self._add(wait, (value,), spec_of(value)) if is_collective(value) else value for value in values
        ]

    def _all_gather(self, values: list[fx.Node], group: str) -> list[fx.Node]:
        size, target = self._layout.group_size(group), collectives.all_gather_into_tensor.default
        return [self._start(target, value, size * _rows(value), group, size) for value in values]

    def _shard(self, info: ParameterInfo, shards: int) -> fx.Node:
        if info.name not in self._shards:
            spec = TensorSpec((info.largest_shard(shards),), info.stored_dtype)
            self._shards[info.name] = add_input(self.graph, f"shard_{info.name}", spec)
        return self._cast(self._shards[info.name], info.compute_dtype)

    def _gather(self, node: fx.Node, name: str) -> Any:
        bucket = self._layout.bucket_named[name]
        shards = self._layout.group_size(bucket.group)
        started = self._all_gather([self._shard(info, shards) for info in bucket.parameters], bucket.group)
        shapes = [self._fixed(info.spec).shape for info in bucket.parameters]
        return lambda _: [
            self._reshaped(full, *shape) for full, shape in zip(self._finish(started), shapes, strict=True)
        ]

    def _reduce_scatter(self, node: fx.Node, name: str, names: list[str], gradients: list[fx.Node]) -> Any:
        group = self._layout.bucket_named[name].group
        size, target = self._layout.group_size(group), collectives.reduce_scatter_tensor.default
        shards = [self._layout.parameters[key].largest_shard(size) for key in names]
        unsharded = [
            self._reshaped(value, shard * size) for value, shard in zip(gradients, shards, strict=True)
        ]
        started = [self._start(target, full, _rows(full) // size, group, "sum", size) for full in unsharded]
        return lambda _: self._keep_gradients(names, self._finish(started))

    def _reduce_rows(
        self, node: fx.Node, name: str, names: list[str], rows: fx.Node, ids: fx.Node, skipped: int
    ) -> Any:
        """Rows that travel are summed into this rank's shard of the table, which is rank 0's."""
        (height, width), transfer = self._layout.parameters[names[0]].shape, self._scenario.transfer(node)

        def table(rows: fx.Node, ids: fx.Node, height: int) -> fx.Node:
            spec = TensorSpec((height, width), ops.accumulation_dtype(spec_of(rows).dtype))
            return self._add(ops.embedding_gradient, (rows, ids, height, skipped, None), spec)

        if not transfer or transfer.kind != "all_gather":
            return self._reduce_scatter(node, name, names, [table(rows, ids, height)])
        started, own = self._all_gather([rows, ids], "all"), height // self._layout.mesh.ranks

        def finish(_: fx.Node) -> None:
            all_rows, all_ids = self._finish(started)
            self._keep_gradients(names, [self._reshaped(table(all_rows, all_ids, own), own * width)])

        return finish

    def _keep_gradients(self, names: list[str], shards: list[fx.Node]) -> None:
        self.results["backward"].update(zip(names, shards, strict=True))

    def _exchange(self, node: fx.Node, rows: fx.Node) -> fx.Node:
        """With tokens spread evenly, a rank gets as many rows as it sends."""
        transfer = self._scenario.transfer(node)
        assert transfer is not None
        size = self._layout.group_size(transfer.group)
        splits = [(_rows(rows) + index) // size for index in range(size)]
        return self._start(
            collectives.all_to_all_single.default, rows, _rows(rows), transfer.group, splits, splits
        )

    def _all_to_all_counts(self, node: fx.Node, counts: fx.Node, *_: object) -> Any:
        return [*self._finish([self._exchange(node, counts)]), *self._fixed(node.meta["spec"][1:])]

    def _record_fault(self, node: fx.Node, found: fx.Node, *_: object) -> None:
        self._faults.append(found)

    def _received_pairs(self, node: fx.Node, arrived: fx.Node, counts: fx.Node) -> fx.Node:
        return self._add(aten.select.int, (arrived, 1, 1), self._fixed(node.meta["spec"]))

    def _all_to_all(self, node: fx.Node, rows: fx.Node, *_: object) -> Any:
        started = self._exchange(node, rows)
        return lambda _: self._finish([started])[0]

    def _all_reduce(self, node: fx.Node, sums: fx.Node) -> fx.Node:
        return self._finish([self._start(collectives.all_reduce.default, sums, _rows(sums), "all", "sum")])[0]


def is_collective(node: fx.Node) -> bool:
    return getattr(node.target, "namespace", None) == collectives.name


def _rows(value: fx.Node) -> int:
    return int(str(spec_of(value).shape[0]))
