"""Every private torch API that the project uses, so that a torch upgrade is checked in one place."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = ["FakeTensor", "OpOverload", "TorchDispatchMode", "pytree"]

VALUE_DEPENDENT_ERRORS = (DataDependentOutputException, DynamicOutputShapeException)


@contextmanager
def real_tensors() -> Iterator[None]:
    """Leave every tracing mode for a while."""
    with _disable_current_modes():
        yield


@contextmanager
def symbolic_kernels() -> Iterator[None]:
    """Prefer torch's Python shape rules, which keep sizes symbolic where the C++ ones would fix them."""
    with enable_python_dispatcher():
        yield


@contextmanager
def plain_kernels() -> Iterator[None]:
    """Run operators on real tensors with nothing in between, in the middle of a trace."""
    with real_tensors(), no_python_dispatcher(), torch._C.DisableTorchFunction():
        yield


def fake_like(mode: FakeTensorMode, layout: torch.Tensor) -> torch.Tensor:
    """A new fake CPU tensor laid out as the meta tensor `layout`, with a version counter of its own."""
    with torch._C._AutoDispatchBelowADInplaceOrView():
        return FakeTensor(mode, layout, torch.device("cpu"))


def schema_of(op: OpOverload) -> Any:
    return op._schema


def core_decompositions() -> dict[Any, Callable[..., Any]]:
    return dict(torch._decomp.core_aten_decompositions())


def current_raw_stream(device_index: int) -> int:
    """The CUDA handle of torch's current stream, without the cost of making a `Stream`."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def fake_mode(shape_env: Any) -> FakeTensorMode:
    mode = FakeTensorMode(shape_env=shape_env, allow_non_fake_inputs=True)
    # Its cache rebuilds every result from symbolic strides, which takes twice as long as having no cache.
    mode.cache_enabled = False
    return mode


def symbolic_int(shape_env: Any, name: str, hint: int) -> Any:
    """A new size that is taken to be at least 2, and is never merged with another of equal value."""
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    source = ConstantSource(name)
    expression = shape_env.create_symbol(hint, source, DimDynamic.DYNAMIC)
    return shape_env.create_symintnode(expression, hint=hint, source=source)


def unreplaced_expression(value: Any) -> Any:
    """The sympy expression of a SymInt or SymBool, without the equalities learnt since it was made."""
    return value.node._expr


def is_composite(op: OpOverload) -> bool:
    """Whether ATen defines `op` by other operators."""
    return bool(op._can_decompose())


@contextmanager
def intercepted_autograd_functions(hook: Callable[..., Any]) -> Iterator[None]:
    """Send every `torch.autograd.Function.apply` to `hook(function class, real apply, *args)`."""
    if not isinstance(vars(torch.autograd.Function)["apply"], classmethod):
        with _intercepted_native_apply(hook):
            yield
        return
    base: Any = torch.autograd.function._SingleLevelFunction

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        return hook(cls, super(base, cls).apply, *args, **kwargs)

    base.apply = classmethod(apply)
    try:
        yield
    finally:
        del base.apply


_apply_hooks: list[Callable[..., Any]] = []


def _native_apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
    return vars(torch._C._FunctionBase)["apply"](cls, *args, **kwargs)


def _hooked_apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
    if not _apply_hooks:  # through an alias that was taken during a trace
        return _native_apply(cls, *args, **kwargs)
    if torch.autograd.function._is_setup_context_defined(cls.setup_context):
        bound = inspect.signature(cls.forward).bind(*args, **kwargs)
        bound.apply_defaults()
        args, kwargs = bound.args, bound.kwargs
    return _apply_hooks[-1](cls, partial(_native_apply, cls), *args, **kwargs)


@contextmanager
def _intercepted_native_apply(hook: Callable[..., Any]) -> Iterator[None]:
    """For a torch whose `apply` is all C++, so that an alias like `gelu = Gelu.apply` misses any patch of it.

    Such a call shows when it looks up `_backward_cls`, and the `forward` that it then gets goes to the hook.
    """
    grad_modes: dict[type, bool] = {}

    def look_up(cls: type, name: str) -> Any:
        if name == "_backward_cls" and sys._getframe(1).f_code is not _native_apply.__code__:
            grad_modes[cls] = torch.is_grad_enabled()
        elif name == "forward" and cls in grad_modes:
            return partial(forward, cls, grad_modes.pop(cls))
        return type.__getattribute__(cls, name)

    def forward(cls: Any, grad_enabled: bool, *args: Any, **kwargs: Any) -> Any:
        contexts = 0 if torch.autograd.function._is_setup_context_defined(cls.setup_context) else 1
        with torch.set_grad_enabled(grad_enabled):
            return _hooked_apply(cls, *args[contexts:], **kwargs)

    _apply_hooks.append(hook)
    try:
        with (
            mock.patch.object(torch.autograd.Function, "apply", classmethod(_hooked_apply)),
            mock.patch.object(torch.autograd.function.FunctionMeta, "__getattribute__", look_up),
        ):
            yield
    finally:
        _apply_hooks.pop()


@contextmanager
def plain_transformer_layers() -> Iterator[None]:
    """Keep `nn.Transformer` from reading its masks' values in search of a faster kernel."""
    was_on = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with mock.patch.object(
            torch.nn.modules.transformer,
            "_detect_is_causal_mask",
            lambda mask, is_causal=None, size=None: is_causal is True,
        ):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_on)


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """The live table behind a module's parameters; writing to it skips nn.Module's type checks."""
    return module._parameters


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


def own_modules(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


def has_backward_hooks(module: torch.nn.Module) -> bool:
    parameters = module.parameters(recurse=False)
    return bool(
        module._backward_hooks or module._backward_pre_hooks or any(p._backward_hooks for p in parameters)
    )


def coalesced(group: Any) -> Any:
    """A context that sends its collectives as one; afterwards its value has their `works`."""
    return torch.distributed.distributed_c10d._coalescing_manager(group, async_ops=True)


def nccl_has_failed(group: Any) -> bool:
    """Whether torch's watchdog has seen an asynchronous error in this NCCL group. It makes no CUDA call."""
    return group._get_backend(torch.device("cuda")).get_error().name != "SUCCESS"


def fake_store() -> Any:
    """The store of torch's fake process group. The import registers the "fake" back end."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    return FakeStore()


functional_collectives = torch.ops._c10d_functional
profiler_is_on: Callable[[], bool] = torch._C._autograd._profiler_enabled

# The vendors' attention kernels, with their softmax statistics. Tensors are [batch, head, position, channel].
flash_attention = torch.ops.aten._scaled_dot_product_flash_attention.default
flash_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_backward.default
cudnn_attention = torch.ops.aten._scaled_dot_product_cudnn_attention.default
cudnn_attention_backward = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default
efficient_attention = torch.ops.aten._scaled_dot_product_efficient_attention.default
efficient_attention_backward = torch.ops.aten._scaled_dot_product_efficient_attention_backward.default
