"""Runs an operator that mixes samples on those of the whole step."""

import operator
from typing import Any

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.ir.function import Function
from ruda_compile.ir.graph import add_node, ancestors, symbols_of
from ruda_compile.ir.sizes import symbol, symbol_name, symbols_in
from ruda_compile.ir.specs import TensorSpec, arguments, is_tensor, spec_of
from ruda_compile.ir.step_sizes import first_of, in_step, total_of
from ruda_compile.ops.base import OwnFunction
from ruda_compile.ops.step_samples import among_step, of_step, own_samples

aten = torch.ops.aten

_LAYERS = {aten.mm, aten.addmm, aten.bmm, aten.convolution}


class InseparableError(Exception):
    """The samples can neither be kept apart nor gathered."""


def marked(value: fx.Node) -> fx.Node:
    with value.graph.inserting_after(value):
        return add_node(value.graph, of_step, (value,), value.meta["spec"], value)


class Gathering:
    """Rewrites from `start`, the node at which samples meet."""

    def __init__(self, start: fx.Node, samples: frozenset[str], in_block: bool) -> None:
        self._start, self._graph, self._samples = start, start.graph, samples
        self._whole: dict[fx.Node, fx.Node] = {}
        self.lengths = symbols_of([own.meta["spec"] for own in start.all_input_nodes]) - samples
        self.ends_the_loss = not in_block and self._is_light_to_the_end()

    def run(self) -> None:
        """What follows stays gathered if it is light, as a loss is. Otherwise each rank takes its own."""
        pending, replaced = {self._start}, []
        for node in list(self._graph.nodes):
            if node not in pending:
                continue
            if node.op == "output":
                raise InseparableError
            with self._graph.inserting_before(node):
                whole = self._whole[node] = self._copy(node)
                if not self._has_samples(node):
                    node.replace_all_uses_with(whole)
                elif self.ends_the_loss or (dim := self._sample_dim(node)) is None:
                    pending.update(node.users)
                else:
                    name = str(spec_of(node).shape[dim])
                    args = (marked(whole), dim, symbol(first_of(name)), symbol(name))
                    own = add_node(self._graph, own_samples, args, spec_of(node), node)
                    node.replace_all_uses_with(own)
            replaced.append(node)
        for node in reversed(replaced):
            self._graph.erase_node(node)

    def _is_light_to_the_end(self) -> bool:
        """Whether no layer follows while the values have samples, and no other length joins them."""
        pending, seen = [self._start], set()
        while pending:
            if (node := pending.pop()) in seen:
                continue
            seen.add(node)
            specs = [own.meta["spec"] for own in node.all_input_nodes if self._has_samples(own)]
            has_weights = len(specs) < len(node.all_input_nodes)
            is_layer = getattr(node.target, "overloadpacket", None) in _LAYERS and has_weights
            if isinstance(node.target, Function | OwnFunction) or node.op == "output":
                return False
            if (is_layer and node is not self._start) or symbols_of(specs) - self._samples - self.lengths:
                return False
            pending += node.users if self._has_samples(node) else ()
        return True

    def _of(self, node: fx.Node) -> fx.Node:
        """`node`'s value for all samples. Like any sum over samples, it is completed later."""
        if node.target is of_step:
            return self._of(arguments(node)[0])
        if node.target is own_samples:
            return self._of(arguments(node)[0])
        if node in self._whole or not self._has_samples(node):
            return self._whole.get(node, node)
        dim = self._sample_dim(node)
        if dim is not None and not self._numbers_samples(node):
            self._whole[node] = self._gathered(node, dim)
        elif any(own.target is ops.draw_seed for own in node.all_input_nodes):
            raise InseparableError  # it would not draw what the rank's own samples got
        else:
            self._whole[node] = self._copy(node)
        return self._whole[node]

    def _gathered(self, node: fx.Node, dim: int) -> fx.Node:
        spec, name = spec_of(node), str(spec_of(node).shape[dim])
        if spec.dtype.is_complex:
            raise InseparableError
        order = list(self._graph.nodes).index
        for user in node.users:
            if user.target is among_step and order(user) < order(self._start):
                return user
        whole = in_step(spec, self._samples)
        # As floats, the samples' own numbers cannot slip past `check_sample_order`.
        floating = node if spec.dtype.is_floating_point else self._cast(node, torch.float64)
        args = (floating, dim, symbol(first_of(name)), symbol(total_of(name)))
        placed = add_node(
            self._graph, among_step, args, TensorSpec(whole.shape, spec_of(floating).dtype), node
        )
        placed.meta["source"] = self._start.meta.get("source", "")
        return placed if floating is node else self._cast(placed, spec.dtype)

    def _cast(self, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        spec = TensorSpec(spec_of(node).shape, dtype)
        cast = add_node(self._graph, aten._to_copy.default, (node,), spec, self._start, {"dtype": dtype})
        cast.meta["gathers"] = True
        return cast

    def _copy(self, node: fx.Node) -> fx.Node:
        if node.target is among_step:
            return self._of(arguments(node)[0])
        # A backward that is written by hand need not be linear, so it must see the whole gradient.
        if node.op == "placeholder" or isinstance(node.target, Function | OwnFunction):
            raise InseparableError
        args, kwargs = fx.map_arg(in_step((node.args, node.kwargs), self._samples), self._of)
        target: Any = node.target
        copy = add_node(self._graph, target, args, None, node, kwargs)
        copy.meta = {**node.meta, "spec": in_step(node.meta["spec"], self._samples)}
        return copy

    def _has_samples(self, node: fx.Node) -> bool:
        return bool(self._samples & symbols_of(node.meta["spec"]))

    def _sample_dim(self, node: fx.Node) -> int | None:
        """The dimension with one entry for each sample, if no other follows the samples."""
        sizes = enumerate(spec_of(node).shape) if is_tensor(node) else ()
        found = [(dim, size) for dim, size in sizes if self._samples & symbols_in(size)]
        return found[0][0] if len(found) == 1 and symbol_name(found[0][1]) else None

    def _numbers_samples(self, node: fx.Node) -> bool:
        """`arange(rows)` counts from 0 on every rank, and what follows from sizes alone needs no gather."""

        def is_float(own: fx.Node) -> bool:
            return is_tensor(own) and spec_of(own).dtype.is_floating_point

        def is_given(own: fx.Node) -> bool:
            is_result = own.target is operator.getitem and isinstance(arguments(own)[0].target, Function)
            return own.op == "placeholder" or is_result

        sources = ancestors(node, stop=is_given)
        if not any(is_given(own) or own.target is ops.draw_seed for own in sources):
            return True
        return any(
            getattr(own.target, "overloadpacket", None) is aten.arange and self._has_samples(own)
            for own in ancestors(node, stop=lambda own: is_float(own) or is_given(own))
        )
