"""The state of one trace, and the operators that replace the parts that are not traced through."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

from ruda_compile import ops
from ruda_compile.capture.numbers import Varying, as_tensor
from ruda_compile.capture.outside import Outsiders
from ruda_compile.ir.step import Step
from ruda_compile.ops.base import OwnFunction
from ruda_compile.support.torch_private import pytree
from ruda_compile.tracing.recorder import Differentiable, Recorder
from ruda_compile.tracing.rules import CAPTURE_RULES
from ruda_compile.tracing.shapes import SymbolicSizes
from ruda_compile.tracing.source import model_line


class Session:
    def __init__(
        self,
        model: nn.Module,
        sizes: SymbolicSizes,
        outsiders: Callable[[Callable[[], Recorder]], Outsiders],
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

    def is_cached(self, tensor: Tensor, earlier: Sequence[Any], step: Step) -> bool:
        """Whether the model could keep `tensor` only to save time.

        It must follow from sizes, constants and buffers that stay, and not from its own `earlier` values.
        """
        fixed = [] if step.updated_buffers else self.buffers
        for recorder in self._finished:
            if sources := recorder.made_from(tensor):
                sources -= {node for value in fixed for node in recorder.made_from(value)}
                olds = [old for old in earlier if isinstance(old, Tensor) and old.dtype == tensor.dtype]
                varies = (node.op == "placeholder" and "outside" not in node.meta for node in sources)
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


def _fresh(result: Any) -> Any:
    if isinstance(result, tuple):
        return tuple(map(_fresh, result))
    return torch.empty_like(result) if isinstance(result, Tensor) else result
