"""The state of one trace, and the operators that replace the parts that are not traced through."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils.checkpoint import CheckpointFunction

from ruda_compile import ops
from ruda_compile.analysis.sample_order import OF_LIBRARY
from ruda_compile.capture.numbers import Varying, as_tensor
from ruda_compile.capture.outside import Outsiders
from ruda_compile.ir.function import Function
from ruda_compile.ir.specs import TensorSpec
from ruda_compile.ir.step import Step
from ruda_compile.ops.base import OwnFunction
from ruda_compile.support.torch_private import outside_its_dispatch, pytree, real_tensors
from ruda_compile.tracing.recorder import Differentiable, Recorder
from ruda_compile.tracing.rules import CAPTURE_RULES
from ruda_compile.tracing.shapes import SymbolicSizes
from ruda_compile.tracing.source import model_line
from ruda_compile.tracing.values import ValueReader


class Session:
    def __init__(
        self,
        model: nn.Module,
        sizes: SymbolicSizes,
        outsiders: Callable[[Callable[[], Recorder]], Outsiders],
        reader: Callable[["Session"], ValueReader],
        after: "Session | None" = None,
    ) -> None:
        """The tensors of the trace `after` can be read, but the graph is then of no use."""
        self.sizes, self._after = sizes, after
        self.outsiders = outsiders(lambda: self.recorder)
        self.paths = {id(module): name for name, module in model.named_modules()}
        # The ids of the functions that stand in for `forward` methods.
        self.wrappers: set[int] = set()
        self.buffers: list[Tensor] = []
        self._recorders: list[Recorder] = []
        self._finished: list[Recorder] = []
        self.reader = reader(self)
        # For each input of a block whose values were read: the host's node for them.
        self._read: dict[fx.Node, fx.Node | None] = {}

    @property
    def recorder(self) -> Recorder:
        return self._recorders[-1]

    @property
    def depth(self) -> int:
        return len(self._recorders)

    @contextmanager
    def recording(self, name: str, module: nn.Module) -> Iterator[Recorder]:
        """Record a new function, whose nodes name their modules relative to `module`."""
        recorder = Recorder(name, self.sizes, CAPTURE_RULES, keep_detach=True)
        recorder.reader = self.reader
        recorder.origin = lambda: self._origin(self.paths[id(module)])
        if self._after is not None:
            earlier = self._after._finished
            recorder.accepts = lambda tensor: any(each.made_from(tensor) for each in earlier)
        self._recorders.append(recorder)
        try:
            with recorder.active():
                yield recorder
        finally:
            self._finished.append(self._recorders.pop())

    def node_of(self, tensor: Tensor) -> fx.Node:
        return self.recorder.node_of(tensor)

    def plainly(self, op: Any, *args: Any) -> Any:
        with real_tensors(), self.sizes.fake_mode:
            return self.recorder.plainly(op, args, {})

    def fed(self, name: str, spec: TensorSpec, made_by: fx.Node) -> Tensor:
        return self.outsiders.fed(name, spec, made_by)

    def given_for(self, placeholder: fx.Node) -> fx.Node | Tensor | None:
        if "outside" in placeholder.meta:
            self._read[placeholder] = None
            return self.outsiders.value_of(placeholder)
        caller = self._recorders[-2].node_of(self.recorder.inputs[placeholder])
        self._read[placeholder] = self.reader.copy_of(caller)
        return self._read[placeholder]

    def reads_alike(self, block: Function, inputs: Sequence[Tensor]) -> bool:
        """Whether a block's trace holds for other inputs, as far as it has read their values."""
        for at, own in enumerate(block.inputs):
            if own in self._read and at >= len(inputs):
                if own.meta["outside"].host is None:
                    return False  # another block may have its own such tensor
            elif self._read.get(own) and self.reader.local(inputs[at]) is not self._read[own]:
                return False
        return True

    def is_cached(self, tensor: Tensor, earlier: Sequence[Any], step: Step) -> bool:
        """Whether the model could keep `tensor` only to save time.

        It must follow from sizes, constants and buffers that stay, and not from its own `earlier` values.
        """
        fixed = [] if step.updated_buffers else self.buffers
        for recorder in self._finished:
            if sources := recorder.made_from(tensor):
                sources -= {node for value in fixed for node in recorder.made_from(value)}
                olds = [old for old in earlier if isinstance(old, Tensor) and old.dtype == tensor.dtype]
                varies = (node.op == "placeholder" and not _is_steady(node) for node in sources)
                return not (
                    any(varies)
                    or any(node.target is ops.draw_seed for node in sources)
                    or any(sources & recorder.made_from(old) for old in olds)
                )
        return False

    def apply_autograd_function(self, function: Any, apply: Callable[..., Any], *args: Any) -> Any:
        """Keep a model's own autograd function whole until autodiff, which then runs its backward."""
        if function is Differentiable:
            return apply(*args)
        if function is CheckpointFunction:
            return args[0](*args[2:])

        # A graph would give back its own kinds of list and dict.
        leaves, outline = pytree.tree_flatten(args)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if not any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors):
            return apply(*args)  # it has no backward to keep
        dtype = ops.accumulation_dtype(
            next(each.dtype for each in tensors if each.is_floating_point() or each.is_complex())
        )
        leaves = [
            as_tensor(leaf, dtype if isinstance(leaf, float) else torch.int64)
            if type(leaf) is Varying
            else leaf
            for leaf in leaves
        ]
        self.outsiders.run_later += [function, *(leaf for leaf in leaves if not isinstance(leaf, Tensor))]

        def reference(*leaves: Any) -> Any:
            with outside_its_dispatch(function):
                return apply(*pytree.tree_unflatten(leaves, outline))

        reference.__name__ = "autograd_function"
        op = OwnFunction(reference, composite=True)
        op.shape(lambda *leaves: _fresh(reference(*leaves)))
        return op(*leaves)

    def _origin(self, root: str) -> dict[str, str]:
        self.sizes.note_new_guards()
        frame: FrameType | None = sys._getframe(1)
        path = root
        while frame is not None:
            if frame.f_code.co_name == "forward" and id(frame.f_locals.get("self")) in self.paths:
                path = self.paths[id(frame.f_locals["self"])]
                break
            frame = frame.f_back
        return {"module": path.removeprefix(root).lstrip("."), "source": model_line()}


def _is_steady(placeholder: fx.Node) -> bool:
    source = placeholder.meta.get("outside")
    return source is not None and (source.host is None or OF_LIBRARY in placeholder.meta)


def _fresh(result: Any) -> Any:
    if isinstance(result, tuple):
        return tuple(map(_fresh, result))
    return torch.empty_like(result) if isinstance(result, Tensor) else result
