"""The reshards of a plain step, as slices and joins around torch's functional collectives."""

from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.analysis.collectives import why
from ruda_compile.inspection.mlir import split_loss
from ruda_compile.inspection.mlir.building import PlainGraph, aten
from ruda_compile.ir.parts import Part, exchanged_parts, parts_of
from ruda_compile.ir.specs import TensorSpec, spec_of
from ruda_compile.support.torch_private import functional_collectives as collectives


class Reshards:
    """As the last rank on each axis, which has the largest parts."""

    def __init__(self, plain: PlainGraph) -> None:
        self._plain = plain
        self.handlers: dict[Any, Any] = {
            ops.all_gather_along: self._all_gather,
            ops.reduce_scatter_along: self._reduce_scatter,
            ops.own_part: lambda node, full, *where: self._shaped(
                self._taken(full, self._parts(*where)[-1]), node
            ),
            ops.all_to_all_along: self._all_to_all,
            ops.padded_part: self._padded,
            ops.class_range: lambda node, labels, axis, split, count: (
                node,
                axis,
                self._parts(axis, split, [count]),
            ),
            **dict.fromkeys((ops.linear_cross_entropy, ops.linear_row_losses), self._head),
        }

    def _parts(self, axis: str, split: Any, shape: list[int]) -> list[Part]:
        return parts_of(shape, split, self._plain.layout.group_size(axis))

    def _shaped(self, value: fx.Node, like: fx.Node) -> fx.Node:
        return self._plain.reshaped(value, *self._plain.fixed(like.meta["spec"]).shape)

    def _columns(self, value: fx.Node, width: int, start: int, stop: int) -> fx.Node:
        rows, dtype = int(str(spec_of(value).numel)) // width, spec_of(value).dtype
        args = self._plain.reshaped(value, rows, width), 1, start, stop, 1
        return self._plain.add(aten.slice.Tensor, args, TensorSpec((rows, stop - start), dtype))

    def _joined(self, values: list[fx.Node]) -> fx.Node:
        """Matrices, side by side."""
        first, width = spec_of(values[0]), sum(spec_of(value).shape[1] for value in values)
        return self._plain.add(
            aten.cat.default, (values, 1), TensorSpec((first.shape[0], width), first.dtype)
        )

    def _taken(self, full: fx.Node, part: Part) -> fx.Node:
        return self._joined([self._columns(full, part.period, run.start, run.stop) for run in part.runs])

    def _assembled(self, values: list[fx.Node], parts: list[Part]) -> fx.Node:
        runs = {
            run.start: self._columns(
                value, part.width, part.before(run.start), part.before(run.start) + len(run)
            )
            for value, part in zip(values, parts, strict=True)
            for run in part.runs
            if run
        }
        return self._joined([runs[start] for start in sorted(runs)])

    def _all_gather(self, node: fx.Node, own: fx.Node, axis: str, *where: Any) -> fx.Node:
        plain, parts = self._plain, self._parts(axis, *where)
        each = parts[-1].numel
        (every,) = plain.finish(plain.all_gather([plain.reshaped(own, each)], axis))
        values = [
            self._columns(every, each * len(parts), rank * each, rank * each + part.numel)
            for rank, part in enumerate(parts)
        ]
        return self._shaped(self._assembled(values, parts), node)

    def _reduce_scatter(self, node: fx.Node, addend: fx.Node, axis: str, *where: Any) -> fx.Node:
        plain, parts = self._plain, self._parts(axis, *where)
        each, target = parts[-1].numel, collectives.reduce_scatter_tensor.default
        packed = self._joined([plain.reshaped(self._taken(addend, part), 1, each) for part in parts])
        started = plain.start(
            target, plain.reshaped(packed, each * len(parts)), each, axis, "sum", len(parts)
        )
        return self._shaped(plain.finish([started])[0], node)

    def _all_to_all(
        self, node: fx.Node, own: fx.Node, axis: str, split: Any, shape: list[int], wanted: Any
    ) -> fx.Node:
        plain, ranks = self._plain, self._plain.layout.group_size(axis)
        outgoing, incoming = exchanged_parts(tuple(shape), split, wanted, ranks - 1, ranks)
        sent, received = ([part.numel for part in side] for side in (outgoing, incoming))
        packed = self._joined(
            [plain.reshaped(self._taken(own, part), 1, part.numel) for part in outgoing if part.runs]
        )
        target, total = collectives.all_to_all_single.default, sum(received)
        (every,) = plain.finish(
            [plain.start(target, plain.reshaped(packed, sum(sent)), total, axis, received, sent)]
        )
        values = [self._columns(every, total, *span) for span in pairwise(accumulate(received, initial=0))]
        return self._shaped(self._assembled(values, incoming), node)

    def _padded(self, node: fx.Node, own: fx.Node, *where: Any) -> fx.Node:
        parts, dtype = self._parts(*where), spec_of(own).dtype
        zeros = [
            self._plain.add(
                aten.full.default, ([part.numel], 0), TensorSpec((part.numel,), dtype), {"dtype": dtype}
            )
            for part in parts[:-1]
        ]
        return self._shaped(self._assembled([*zeros, own], parts), node)

    def _head(self, node: fx.Node, *args: Any) -> Any:
        plain = self._plain
        if getattr(node.args[-1], "target", None) is not ops.class_range:
            return plain.copy(node, *args)
        (*head, (classes, axis, parts)), hidden = args, spec_of(args[0])
        (own,), rows = parts[-1].runs, int(str(hidden.shape[0]))
        given = [own.start, own.stop], own.stop, *head
        spec = TensorSpec((rows, 2), torch.promote_types(hidden.dtype, torch.float32))
        (started,) = plain.all_gather([plain.add(split_loss.class_statistics, given, spec)], axis)
        started.meta["why"] = why(classes)
        every = plain.reshaped(plain.finish([started])[0], len(parts), rows, 2)
        fused = node.target is ops.linear_cross_entropy
        return plain.copy(
            node,
            every,
            *given,
            target=split_loss.completed_gradients if fused else split_loss.completed_losses,
        )
