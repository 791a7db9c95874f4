"""Runs a kernel on CPU tensors in Triton's interpreter, mended where it differs from a GPU.

Importing this module imports Triton.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from ruda_compile.support.patches import patched

_Builder = interpreter.InterpreterBuilder
_plain_cast, _plain_dot = _Builder.cast_impl, _Builder.create_dot
_plain_patch_tensor = interpreter._patch_lang_tensor
_SCALARS = {
    "i1": (np.bool_, tl.int1),
    "i32": (np.int32, tl.int32),
    "i64": (np.int64, tl.int64),
    "fp32": (np.float32, tl.float32),
    "fp64": (np.float64, tl.float64),
}


def _widened(handle: Any) -> Any:
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _cast(builder: Any, handle: Any, target: Any) -> Any:
    """The interpreter holds bfloat16 as integers, and truncates where a GPU rounds to nearest even."""
    if target.scalar != tl.bfloat16:
        return _plain_cast(builder, _widened(handle), target)
    values = _widened(handle).data.astype(np.float32)
    bits = values.view(np.uint32)
    rounded = np.where(np.isnan(values), 0x7FFF, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
    return interpreter.TensorHandle(rounded.astype(np.uint16), tl.bfloat16)


def _dot(builder: Any, left: Any, right: Any, *rest: Any) -> Any:
    return _plain_dot(builder, _widened(left), _widened(right), *rest)


def _patch_tensor(tensor: Any, scope: Any) -> None:
    """Triton 3.6 takes a loop's bound by `int` of an array, which numpy refuses from 2.4 on."""
    _plain_patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda value: int(value.handle.data.item()))


@cache
def _interpreted(function: Callable[..., Any]) -> Any:
    return interpreter.InterpretedFunction(function)


def _call_helper(helper: Any, *args: Any, **keywords: Any) -> Any:
    return _interpreted(helper.fn).rewrite()(*args, **keywords)


@contextmanager
def _mended() -> Iterator[None]:
    with (
        np.errstate(all="ignore"),
        warnings.catch_warnings(action="ignore", category=DeprecationWarning),
        patched("triton.runtime.interpreter:InterpreterBuilder", cast_impl=_cast, create_dot=_dot),
        patched("triton.runtime.interpreter", _patch_lang_tensor=_patch_tensor),
        # Helpers such as tl.sum then work even if Triton was imported before TRITON_INTERPRET was set,
        # and the language is patched once a launch rather than once a call.
        patched("triton.runtime.jit:JITFunction", __call__=_call_helper),
        patched("triton.runtime.interpreter:InterpretedFunction", __call__=_call_helper),
        ExitStack() as stack,
    ):
        stack.callback(interpreter._patch_lang(tl.sum.fn).restore)
        yield


def _typed(value: Any, kind: str) -> Any:
    """Scalars get the width that they have on a GPU."""
    if kind not in _SCALARS:
        return value
    stored, dtype = _SCALARS[kind]
    return tl.tensor(interpreter.TensorHandle(np.array([value], stored), dtype), dtype)


def interpret(
    function: Any,
    grid: Sequence[int],
    args: Sequence[Any],
    kinds: Sequence[str],
    constants: Mapping[str, Any],
) -> None:
    with _mended():
        _interpreted(function.fn)[tuple(grid)](*map(_typed, args, kinds), **constants)
