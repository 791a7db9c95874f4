"""Every private torch API that the project uses, so that a torch upgrade is checked in one place."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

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

from ruda_compile.support.patches import patched

__all__ = ["FakeTensor", "OpOverload", "TorchDispatchMode", "pytree"]

# As it is before any patch.
torch_check: Any = torch._check_with
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
# Copies lists of tensors, in one launch on a GPU.
copy_together: Any = torch._foreach_copy_
# The attributes that hold a module's children, parameters and buffers.
CHILDREN, PARAMETERS, BUFFERS = "_modules", "_parameters", "_buffers"
MODULE_TABLES = (CHILDREN, PARAMETERS, BUFFERS, "_non_persistent_buffers_set")
# Those that a call of a module looks at. A hook's key is unique to its registration.
HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
HOOK_OPTIONS = (
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)
FORWARD_HOOK_TABLES = (*HOOK_TABLES[:2], *HOOK_OPTIONS)
VALUE_DEPENDENT_ERRORS = (DataDependentOutputException, DynamicOutputShapeException)
_MODULE_CONTAINERS = [
    name for name, value in vars(torch.nn.Module()).items() if isinstance(value, dict | set)
]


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


def symbolic_int(shape_env: Any, name: str, hint: int, may_be_zero: bool = False) -> Any:
    """A new size that is taken to be at least 2, and is never merged with another of equal value.

    sympy decides `size > 0` at once, unless it `may_be_zero`.
    """
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    source = ConstantSource(name)
    expression = shape_env.create_symbol(
        hint, source, DimDynamic.DYNAMIC, positive=None if may_be_zero else True
    )
    if may_be_zero:
        shape_env.constrain_symbol_range(expression, 2, sys.maxsize - 1)
    return shape_env.create_symintnode(expression, hint=hint, source=source)


def expression_of(value: Any) -> Any:
    """The sympy expression of a symbolic number."""
    return value.node.expr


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

    with patched("torch.autograd.function:_SingleLevelFunction", apply=classmethod(apply)):
        yield


def outside_its_dispatch(function: type) -> AbstractContextManager[Any]:
    """Lets the autograd function that torch makes for a custom operator run after the operator's call.

    Its forward would go on with that call's dispatch, whose state torch 2.11 needs, so it starts a new one.
    """
    if not function.__name__.startswith("GeneratedBackwardFor_"):
        return nullcontext()
    return patched("torch._ops:OpOverload", redispatch=lambda op, _, /, *args, **kwargs: op(*args, **kwargs))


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
            patched("torch.autograd:Function", apply=classmethod(_hooked_apply)),
            patched("torch.autograd.function:FunctionMeta", __getattribute__=look_up),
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
        with patched(
            "torch.nn.modules.transformer",
            _detect_is_causal_mask=lambda mask, is_causal=None, size=None: is_causal is True,
        ):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_on)


@contextmanager
def unscripted_functions() -> Iterator[None]:
    """Run a `torch.jit.script` function as the Python that it was made from, which takes symbolic sizes."""
    scripted = torch.jit.ScriptFunction.__call__

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        source = getattr(function, "_torchdynamo_inline", None)
        return scripted(function, *args, **kwargs) if source is None else source(*args, **kwargs)

    with patched("torch.jit:ScriptFunction", __call__=call):
        yield


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """The live table behind a module's parameters; writing to it skips nn.Module's type checks."""
    return module._parameters


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


def own_modules(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


def has_backward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def module_tables(module: torch.nn.Module) -> list[Any]:
    """The containers that `nn.Module` itself keeps in a module."""
    return [vars(module)[name] for name in _MODULE_CONTAINERS if name in vars(module)]


def global_hooks() -> tuple[dict[int, Any], ...]:
    """The tables of the hooks on all modules, in the order of `HOOK_TABLES`."""
    return tuple(getattr(torch.nn.modules.module, f"_global{name}") for name in HOOK_TABLES)


def forward_hook_tables(model: torch.nn.Module) -> Iterator[tuple[str, dict[int, Any]]]:
    """Each with its module's name."""
    yield from (("every module", table) for table in global_hooks()[:2])
    for name, module in model.named_modules():
        yield from ((name, vars(module)[table]) for table in HOOK_TABLES[:2])


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    """Whether it is of a subclass that stands for other tensors, as fake and sharded ones do."""
    return torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def version_of(tensor: torch.Tensor) -> int:
    """Counts the writes in place that autograd knows of. A tensor made under inference_mode has none."""
    return 0 if tensor.is_inference() else tensor._version


def accumulates_gradients() -> bool:
    """In a backward: whether it is a plain one, and not `torch.autograd.grad` or `backward(inputs=...)`."""
    return bool(torch.autograd._is_checkpoint_valid())


def inside_ddp() -> bool:
    return torch.nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None


def tensor_without_storage(kind: type, like: torch.Tensor, *layout: Any) -> Any:
    """An instance of a tensor subclass with this shape, and optionally strides and offset."""
    return torch.Tensor._make_wrapper_subclass(kind, *layout, dtype=like.dtype, device=like.device)  # type: ignore[misc]


def allow_foreach(kind: Any) -> None:
    """Let torch's optimizers and clipping use one call for many tensors of this subclass."""
    from torch.optim.optimizer import _foreach_supported_types as optimizer_types
    from torch.utils._foreach_utils import _foreach_supported_types as utility_types

    for types in (optimizer_types, utility_types):
        types.append(kind)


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
