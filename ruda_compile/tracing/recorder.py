"""Records the operators that run on fake tensors, turning in-place writes and views into pure values."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, fx

from ruda_compile import ops
from ruda_compile.errors import CaptureError, UnsupportedError
from ruda_compile.ir.function import Function
from ruda_compile.ir.graph import add_input, add_item, add_node, remove_dead_nodes
from ruda_compile.ir.sizes import Expr
from ruda_compile.ir.specs import TensorSpec
from ruda_compile.ops.base import recording
from ruda_compile.ops.collectives import Handle
from ruda_compile.support.torch_private import (
    FakeTensor,
    TorchDispatchMode,
    is_composite,
    pytree,
    real_tensors,
    schema_of,
    symbolic_kernels,
)
from ruda_compile.tracing.batch_size import takes_float_of_batch_size, with_float_as_tensor
from ruda_compile.tracing.host_selections import VALUE_RULES
from ruda_compile.tracing.shapes import SymbolicSizes
from ruda_compile.tracing.source import model_line
from ruda_compile.tracing.values import ValueReader, constant_value
from ruda_compile.tracing.views import ViewStep, is_view_op, view_steps, write_through

aten = torch.ops.aten
_PLACEMENT = ("device", "layout", "pin_memory", "memory_format", "non_blocking")
_INPUT_NAME = "_ruda_compile_input"


class ForeignTensorError(CaptureError):
    """A tensor reached this graph from another one by some way other than arguments and results."""

    tensor: Tensor


class OutsideTensors(Protocol):
    """Takes care of the real tensors that traced code reads; see `capture.outside`."""

    def tensor(self, recorder: Recorder, tensor: Tensor) -> Tensor | None: ...

    def bake(self, tensor: Tensor) -> Tensor: ...


outside_tensors: ContextVar[OutsideTensors | None] = ContextVar("outside_tensors", default=None)


def as_input(tensor: Tensor, name: str) -> Tensor:
    """Mark a tensor that a placeholder will stand for, so that its present value is never baked in."""
    vars(tensor)[_INPUT_NAME] = name
    return tensor


@dataclass(eq=False)
class _Storage:
    node: fx.Node
    written: bool = False


@dataclass(eq=False)
class _Value:
    """A view of a storage, and the node that held it when the storage's value was `base`."""

    owner: object  # kept alive, so that its id is not reused
    storage: _Storage
    steps: tuple[ViewStep, ...]
    base: fx.Node
    node: fx.Node
    # Set on views of a tensor that needs a gradient. A view made inside a rule has no flag of its own.
    needs_gradient: bool = False


class _ShapesAlone(TorchDispatchMode):
    def __init__(self, sizes: SymbolicSizes) -> None:
        super().__init__()
        self.sizes = sizes

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.sizes.call(op, args, kwargs or {})


class Recorder(TorchDispatchMode):
    """Builds one function. `rules` replace an ATen operator by the torch code that they run.

    With `keep_detach`, whatever cuts a gradient (`detach`, `no_grad`) stays in the graph as `detach`.
    """

    def __init__(
        self, name: str, sizes: SymbolicSizes, rules: Mapping[Any, Callable[..., Any]], keep_detach: bool
    ) -> None:
        super().__init__()
        self.function = Function(name)
        self.sizes = sizes
        self.rules = rules
        self.keep_detach = keep_detach
        self.origin: Callable[[], dict[str, str]] = dict
        # Whether a tensor of an earlier trace may be read, as zeros.
        self.accepts: Callable[[Tensor], bool] = lambda _: False
        self._values: dict[int, _Value] = {}
        self.reader: ValueReader | None = None
        self.inputs: dict[fx.Node, Any] = {}
        self._constants: list[Tensor] = []
        self._operands: dict[fx.Node, list[fx.Node]] = {}

    @property
    def is_recording(self) -> bool:
        return recording.get() == self._apply_op

    @contextmanager
    def active(self) -> Iterator[None]:
        token = recording.set(self._apply_op)
        try:
            with real_tensors(), symbolic_kernels(), self.sizes.fake_mode, self:
                yield
        finally:
            recording.reset(token)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Run torch code for its shapes alone."""
        token = recording.set(lambda op, args: op.shape_rule(*args))
        try:
            with real_tensors(), self.sizes.fake_mode, _ShapesAlone(self.sizes):
                yield
        finally:
            recording.reset(token)

    def add_input(self, name: str, value: Any, feed: Any = None) -> fx.Node:
        node = add_input(self.function.graph, name, self._spec(value), feed)
        self._bind(value, node)
        self.inputs[node] = value
        return node

    def example(self, spec: Any) -> Any:
        """An unrecorded value that fits `spec`."""
        if isinstance(spec, tuple):
            return tuple(self.example(part) for part in spec)
        with real_tensors():
            return self.sizes.tensor(spec) if isinstance(spec, TensorSpec) else Handle()

    def finish(self, outputs: Sequence[Any]) -> Function:
        self.function.graph.output(tuple(self.argument(output) for output in outputs))
        self._operands = {node: node.all_input_nodes for node in self.function.graph.nodes}
        remove_dead_nodes(self.function.graph)
        return self.function

    def made_from(self, tensor: Tensor) -> set[fx.Node]:
        """After `finish`: the nodes behind a tensor, even a dead one. Empty if it is not from this graph."""
        pending = [self._values[id(tensor)].storage.node] if id(tensor) in self._values else []
        found: set[fx.Node] = set()
        while pending:
            found.add(node := pending.pop())
            pending += set(self._operands.get(node, ())) - found
        return found

    def node_of(self, owner: Any) -> fx.Node:
        """The node that holds a tensor's present value."""
        value = self._value(owner)
        if value.base is not value.storage.node:
            value.base = value.storage.node
            value.node = self._follow(value.base, value.steps)[-1]
        return value.node

    def argument(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(self.argument(item) for item in value)
        return self.node_of(value) if isinstance(value, Tensor | Handle) else self.sizes.size(value)

    def record(self, target: Any, args: Sequence[Any], result: Any, kwargs: Any = None) -> fx.Node:
        """Add a call, and make `result` stand for its value from here on."""
        kept = {key: self._read(item) for key, item in (kwargs or {}).items() if key not in _PLACEMENT}
        node = self._emit(target, tuple(self._read(item) for item in args), self._spec(result), kept)
        if isinstance(result, list | tuple):
            for index, part in enumerate(result):
                if isinstance(part, Tensor | Handle):
                    self._bind(part, add_item(node, index))
        elif result is not None:
            self._bind(result, node)
        return node

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace in ("prim", "profiler") or op.__name__.startswith(("sym_", "is_")):
            return op(*args, **kwargs)
        if op in (aten.lift_fresh.default, aten.lift_fresh_copy.default):
            return self._constant(args[0])
        args, kwargs = pytree.tree_map_only(Tensor, self._fake, (args, kwargs))
        rule = self.rules.get(op) or (op.decompose if is_composite(op) else None)
        if self.keep_detach and takes_float_of_batch_size(self.sizes, op, args):
            rule = partial(with_float_as_tensor, self.sizes, op)
        reader = self.reader if op in VALUE_RULES else None
        for attempt in filter(None, (rule, partial(VALUE_RULES[op], reader) if reader else None)):
            with self:
                result = attempt(*args, **kwargs)
            if result is not NotImplemented:
                return result
        if op is aten._local_scalar_dense.default and not reader:
            return constant_value(self.node_of(args[0]), partial(self.sizes.call, op, args, kwargs))
        return self.plainly(op, args, kwargs)

    def plainly(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Records a call with no rule in between. No dispatch mode of this recorder's may be active."""
        if schema_of(op).is_mutable:
            return self._mutate(op, args, kwargs)
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise UnsupportedError(
                f"The random operator {op} has no form that repeats under a seed on ranks."
            )
        result = self.sizes.call(op, args, kwargs)
        if is_view_op(op):
            self._record_views(op, args, result)
        elif any(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(result)):
            self.record(op, args, result, kwargs)
        return result

    def _emit(self, target: Any, args: tuple[Any, ...], spec: Any, kwargs: Any = None) -> fx.Node:
        node = add_node(self.function.graph, target, args, spec, kwargs=kwargs)
        node.meta.update(self.origin())
        return node

    def _spec(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(self._spec(part) for part in value)
        if isinstance(value, Tensor):
            return self.sizes.spec(value)
        return value if isinstance(value, Expr) else None

    def _bind(self, owner: Any, node: fx.Node) -> None:
        self._values[id(owner)] = _Value(owner, _Storage(node), (), node, node)

    def _value(self, owner: Any) -> _Value:
        if id(owner) not in self._values:
            if isinstance(owner, FakeTensor):
                if not self.accepts(owner):
                    error = ForeignTensorError("A tensor left over from another call of the model was used.")
                    error.tensor = owner
                    raise error
                self.record(aten.full.default, (list(owner.shape), 0), owner, {"dtype": owner.dtype})
            else:
                self._constants.append(owner)
                self._values[id(owner)] = self._values[id(self._from_outside(owner))]
        return self._values[id(owner)]

    def _fake(self, tensor: Tensor) -> Any:
        return tensor if isinstance(tensor, FakeTensor) else self._value(tensor).owner

    def _from_outside(self, tensor: Tensor) -> Tensor:
        if name := vars(tensor).get(_INPUT_NAME):
            raise CaptureError(
                f"The model reaches {name} in a way that cannot be traced: through a list or another alias, "
                "or inside an autograd.Function that is not given it. Read it from its module in `forward`, "
                "and pass it as an argument."
            )
        outside = outside_tensors.get()
        fake = None if outside is None else outside.tensor(self, tensor)
        if tensor.requires_grad and torch.is_grad_enabled():
            raise CaptureError(
                f"A tensor at {model_line()} needs a gradient but is no parameter of the model. Register it, "
                "pass it in the batch, or read it under torch.no_grad()."
            )
        return self._constant(tensor) if fake is None else fake

    def _constant(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, FakeTensor):
            return tensor
        with real_tensors():
            result = self.sizes.tensor(TensorSpec(tuple(tensor.shape), tensor.dtype))
            number = tensor.item() if tensor.dim() == 0 and not tensor.is_meta else None
            holder = ops.Constant(tensor.detach().clone(memory_format=torch.contiguous_format))
        if number is None:
            self.record(ops.constant, (holder,), result)
        else:
            self.record(aten.full.default, ([], number), result, {"dtype": tensor.dtype})
        return result

    def _read(self, value: Any) -> Any:
        """`argument`, cut off from the gradient where autograd would not follow."""
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(self._read(item) for item in value)
        read = self.argument(value)
        if self._is_cut(value):
            return self._emit(aten.detach.default, (read,), read.meta["spec"])
        return read

    def _is_cut(self, value: Any) -> bool:
        if not self.keep_detach or not isinstance(value, Tensor):
            return False
        # A write through another alias may have put a differentiable value behind this tensor.
        return (
            not torch.is_grad_enabled() if self._needs_gradient(value) else self._value(value).storage.written
        )

    def _needs_gradient(self, tensor: Tensor) -> bool:
        return tensor.requires_grad or self._value(tensor).needs_gradient

    def _follow(self, base: fx.Node, steps: Sequence[ViewStep]) -> list[fx.Node]:
        nodes = [base]
        for step in steps:
            nodes.append(self._emit(step.target, (nodes[-1], *step.args), step.spec))
        return nodes

    def _record_views(self, op: Any, args: Any, result: Any) -> None:
        node, parent = self.node_of(args[0]), self._value(args[0])
        is_detach, flagged = op is aten.detach.default, self.keep_detach and self._needs_gradient(args[0])
        is_cut = flagged and (is_detach or not torch.is_grad_enabled())
        cut = [ViewStep(aten.detach.default, (), node.meta["spec"])] if is_cut else []
        chains = [cut + chain for chain in ([[]] if is_detach else view_steps(self.sizes, op, args, result))]
        for part, chain in zip(result if isinstance(result, list | tuple) else [result], chains, strict=True):
            steps, viewed = (*parent.steps, *chain), self._follow(node, chain)[-1]
            self._values[id(part)] = _Value(
                part, parent.storage, steps, parent.base, viewed, flagged and not is_cut
            )

    def _mutate(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        target = kwargs.pop("out") if "out" in kwargs else args[0]
        pure = _without_mutation(op)
        if pure is None or not isinstance(target, Tensor):
            raise CaptureError(f"{op} writes in place in a way that cannot be traced. Compute a new tensor.")
        detached = any(step.target is aten.detach.default for step in self._value(target).steps)
        if detached or (target.requires_grad and self._is_cut(target)):
            raise UnsupportedError(
                f"{op} changes a tensor that needs a gradient, hidden from autograd. Compute a new tensor."
            )
        with self:
            written = pure(*args, **kwargs).to(target.dtype)
        if torch.Tag.inplace_view in op.tags:
            with self.paused():
                op(*args, **kwargs)
            self._values[id(target)] = replace(self._value(written), owner=target)
            return target
        value, node = self._value(target), self.node_of(written)
        if any(self._value(tensor).storage is value.storage for tensor in self._constants):
            raise UnsupportedError(f"{op} updates a tensor that is not a buffer. Register it as a buffer.")
        sources = self._follow(value.storage.node, value.steps)
        for step, source in reversed(list(zip(value.steps, sources, strict=False))):
            node = write_through(step, source, node, self._emit)
        value.storage.node, value.storage.written = node, True
        return target

    def _apply_op(self, op: ops.Op, args: tuple[Any, ...]) -> Any:
        def run() -> Any:
            with self.paused():
                result = op.shape_rule(*args)
            self.record(op, args, result)
            if not isinstance(result, tuple):
                return result
            return tuple(self.sizes.symint(part) if isinstance(part, Expr) else part for part in result)

        def gradients(result: Any, *incoming: Any) -> dict[int, Any]:
            return op.gradient_rule(args, result, *incoming) if op.gradient_rule else {}

        if op.gradient_rule is None and not self.keep_detach:
            return run()
        return differentiable(run, gradients, args)


def differentiable(run: Callable[[], Any], gradients: Callable[..., Any], args: Sequence[Any]) -> Any:
    """`run()`, with `gradients(result, *incoming)`, a dict by position in `args`, as its backward."""
    return Differentiable.apply((run, gradients, torch.is_grad_enabled()), *args)


class Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rules: Any, *args: Any) -> Any:
        run, ctx.gradients, grad_enabled = rules
        with torch.set_grad_enabled(grad_enabled):
            ctx.result = run()
        ctx.count = len(args)
        ctx.set_materialize_grads(False)
        return ctx.result

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Any:
        found = {} if all(part is None for part in incoming) else ctx.gradients(ctx.result, *incoming)
        wanted = ctx.needs_input_grad[1:]
        return None, *(found.get(index) if wanted[index] else None for index in range(ctx.count))


def _without_mutation(op: Any) -> Any:
    """The overload that returns what `op` writes, or None."""

    def signature(overload: Any) -> list[tuple[str, str]]:
        return [(part.name, str(part.type)) for part in schema_of(overload).arguments if not part.is_out]

    name = op.overloadpacket.__name__
    for candidate in (name.removesuffix("_"), f"{name}functional", name.replace("__i", "__")):
        packet = getattr(aten, candidate, None)
        for overload in (getattr(packet, key) for key in (packet.overloads() if packet else ())):
            if not schema_of(overload).is_mutable and signature(overload) == signature(op):
                return overload
    return None
