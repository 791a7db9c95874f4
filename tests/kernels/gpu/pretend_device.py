"""A GPU's separate memory, on the CPU, so that a tensor in the wrong place or a wait for the device shows.

    with pretend_gpu() as gpu:
        rc.compile(model, batch).step(batch)
    assert gpu.waits == []

A tensor "on the GPU" is a CPU tensor whose storage is marked. It says that its device is cuda:0, and what
would raise on a GPU raises here. Kernels run in the CUDA emulator and Triton's interpreter. Tests themselves
may compare tensors of both kinds.
"""

import os
import sys
from contextlib import ExitStack, contextmanager, nullcontext
from functools import wraps
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves

from ruda_compile.codegen import targets
from ruda_compile.distributed.faults.waits import DeviceQueue
from ruda_compile.distributed.faults.watchdog import Watch
from ruda_compile.kernels.gpu import attention as gpu_attention
from ruda_compile.runtime import sharded_ops
from ruda_compile.support.torch_private import tensor_without_storage
from ruda_compile.toolchain.cuda_kernel import CudaKernel
from ruda_compile.toolchain.triton_kernel import TritonKernel
from tests import ROOT
from tests.kernels.gpu.cuda_emulator import emulated_cuda

GPU = torch.device("cuda", 0)
_TORCH, _TESTS = os.path.dirname(torch.__file__), str(ROOT / "tests")
_FACTS = {Tensor.device.__get__: GPU, Tensor.is_cuda.__get__: True, Tensor.is_cpu.__get__: False}
_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "nonzero", "__repr__"}
_TAKE_HOST_TENSORS = {"copy_", "__getitem__", "__setitem__", "view_as", "expand_as", "reshape_as"}
_PROPERTIES = SimpleNamespace(
    name="H100", total_memory=80 * 10**9, uuid="one for all", multi_processor_count=4, major=8, minor=0
)


class PlacementError(RuntimeError):
    pass


def _tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _on_gpu(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.layout == torch.strided and hasattr(tensor.untyped_storage(), "on_gpu")


def _marked(values):
    with torch._C.DisableTorchFunction():
        for tensor in _tensors(values):
            tensor.untyped_storage().on_gpu = True
    return values


def _caller():
    frame = sys._getframe(1)
    while frame.f_code.co_filename.startswith((_TORCH, __file__)):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


class PretendGpu(TorchFunctionMode):
    """`waits` has the line of each call that would have made the host wait for the device."""

    def __init__(self):
        super().__init__()
        self.waits = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if _get_current_dispatch_mode() is not None:  # tracing
            return func(*args, **kwargs)
        tensors = _tensors(args[:1] if name == "__deepcopy__" else (args, kwargs))
        there = [tensor for tensor in tensors if _on_gpu(tensor)]
        if there and func in _FACTS:
            return _FACTS[func]
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._move(name, args, kwargs)
        if name == "pin_memory":
            return args[0].clone()
        if name == "backward":
            return self._backward(*args, **kwargs)
        strays = [tensor for tensor in tensors if tensor.dim() and not _on_gpu(tensor)]
        wrong = name in ("numpy", "__array__") or (strays and name not in _TAKE_HOST_TENSORS)
        wrong = wrong or (name == "__getitem__" and not _on_gpu(args[0]))
        if there and wrong and not _caller().startswith(_TESTS):
            raise PlacementError(f"{name} got a tensor on the GPU where it needs all on one side.")
        asked = kwargs.get("device")
        wanted = bool(there) if asked is None else torch.device(asked).type == "cuda"
        from_host = name in ("tensor", "as_tensor", "new_tensor") and wanted
        if from_host or (there and (name in _READS or (strays and not kwargs.get("non_blocking")))):
            self._wait()
        kwargs.pop("pin_memory", None)
        kwargs |= {"device": "cpu"} if wanted and asked is not None else {}
        if wide := kwargs.pop("out_dtype", None):  # which only cuBLAS has
            args = [operand.to(wide) for operand in args]
        result = func(*args, **kwargs)
        if name == "as_tensor" and wanted != bool(there):
            result = result.clone()
        in_place = any(result is tensor for tensor in tensors) or name == "__get__" or name.endswith("_as")
        return _marked(result) if wanted and not in_place else result

    def _move(self, name, args, kwargs):
        tensor, *rest = args
        others = _tensors(rest)
        places = [own for own in (*rest, kwargs.pop("device", None)) if isinstance(own, str | torch.device)]
        place = torch.device(places[0]).type if places else {"cpu": "cpu", "cuda": "cuda"}.get(name)
        if place == "meta" or tensor.is_meta:
            return tensor.to(place or "meta")
        wanted = place == "cuda" if place else _on_gpu(others[0] if others else tensor)
        dtypes = (getattr(own, "dtype", own) for own in (*rest, kwargs.pop("dtype", None), tensor))
        dtype = next(own for own in dtypes if isinstance(own, torch.dtype))
        if wanted != _on_gpu(tensor):
            kwargs["copy"] = True
            if not kwargs.get("non_blocking"):
                self._wait()
        result = tensor.to(dtype, **kwargs)
        return _marked(result) if wanted else result

    def _backward(self, loss, **_):
        """torch would turn this mode off for the whole of it, and its own formulas never pass through it."""
        nodes = [loss.grad_fn] if _on_gpu(loss) else []
        for node in nodes:
            node.register_prehook(_marked)
            nodes += [source for source, _ in node.next_functions if source and source not in nodes]
        with torch.no_grad():
            seed = torch.ones_like(loss)
        with self:
            torch.autograd.graph._engine_run_backward(
                (loss,), (seed,), False, False, (), allow_unreachable=True, accumulate_grad=True
            )

    def _wait(self):
        if not (line := _caller()).startswith(_TESTS):
            self.waits.append(line)


def _as_kernel(real):
    @wraps(real)
    def launch(*args, **options):
        if not all(map(_on_gpu, _tensors(args))):
            raise PlacementError(f"{getattr(args[0], 'name', real.__name__)} got a tensor on the host.")
        with torch._C.DisableTorchFunction():
            return _marked(real(*args, **options))

    return launch


def _with_real_device(real):
    def make(*args):
        with torch._C.DisableTorchFunction():
            return real(*args)

    return make


def _over_gloo(real):
    def start(watch, group, operation, sends, receives, *rest):
        if any(map(_on_gpu, _tensors((sends, receives)))):
            raise PlacementError(f"gloo got a tensor on the GPU in the {operation}.")
        return real(watch, group, operation, sends, receives, *rest)

    return start


@contextmanager
def _forgetting_collectives():
    """A thread goes on following them, and would ask a real GPU once the emulation has ended."""
    made, add = [], DeviceQueue.add
    with mock.patch.object(DeviceQueue, "add", lambda *args: made.append(add(*args)) or made[-1]):
        try:
            yield
        finally:
            for queued in made:
                queued.device = torch.device("cpu")


@contextmanager
def pretend_gpu():
    """Inside, the default target is "cuda". Ranks share one GPU, and so talk over gloo."""
    mode = PretendGpu()
    stream = SimpleNamespace(synchronize=mode._wait)
    cuda = {
        "current_device": lambda: 0,
        "device_count": lambda: 1,
        "set_device": lambda _: None,
        "device": lambda _: nullcontext(),
        "get_device_properties": lambda _: _PROPERTIES,
        "current_stream": lambda _: stream,
        "Event": lambda: SimpleNamespace(record=lambda _: None, query=lambda: True),
        "get_rng_state": lambda _: torch.zeros(16, dtype=torch.uint8),
        "set_rng_state": lambda *_: None,
    }
    attention = gpu_attention.GpuAttention
    kernels = [
        (CudaKernel, "launch"),
        (TritonKernel, "launch"),
        (attention, "forward"),
        (attention, "backward"),
    ]
    with ExitStack() as stack:
        for patch in (
            emulated_cuda(),
            mock.patch.dict(os.environ, RUDA_TUNE="0", TRITON_INTERPRET="1"),
            mock.patch.multiple(torch.cuda, **cuda),
            mock.patch.object(targets.Target, "device_type", property(_device_type)),
            mock.patch("ruda_compile.program.api.target_named", _target_named),
            mock.patch.object(
                sharded_ops, "tensor_without_storage", _with_real_device(tensor_without_storage)
            ),
            mock.patch.object(Watch, "start", _over_gloo(Watch.start)),
            *(mock.patch.object(owner, name, _as_kernel(getattr(owner, name))) for owner, name in kernels),
            _forgetting_collectives(),
            mode,
        ):
            stack.enter_context(patch)
        yield mode


def _target_named(name):
    return targets.target_named("cuda" if name == "auto" else name)


def _device_type(target):
    return "cpu" if target.name == "cpu" else "cuda"
