"""The local services that a generated program calls on `step`: buffers, constants and checks."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ruda_compile import ops
from ruda_compile.ir.chunking import CHUNK, Chunking
from ruda_compile.ops.step_samples import among_step, own_samples
from ruda_compile.support.allocator import empty, to_device, to_host

HOST = torch.device("cpu")

_placed_constants: WeakKeyDictionary[ops.Constant, Tensor] = WeakKeyDictionary()


class Check(NamedTuple):
    """The arguments of one `ops.record_fault`."""

    found: Tensor
    what: str
    low: int | None
    high: int | None


class Context:
    restore = staticmethod(ops.restore.reference)
    among_step = staticmethod(among_step.reference)
    own_samples = staticmethod(own_samples.reference)
    to_host = staticmethod(to_host)

    def __init__(self, sizes: Mapping[str, int], device: torch.device) -> None:
        self.sizes, self.device = sizes, device
        self.checks: list[Check] = []
        self.reached: list[tuple[Tensor, Tensor]] = []

    def record_fault(self, found: Tensor, what: str, low: int | None, high: int | None) -> None:
        self.checks.append(Check(found, what, low, high))

    def record_reach(self, parameters: Tensor, *masks: Tensor) -> None:
        self.reached.append((parameters, torch.stack([mask.any() for mask in masks])))

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return empty(shape, dtype, self.device)

    def in_chunks(self, function: Callable[..., Any], chunking: Any, *inputs: Any) -> tuple[Tensor, ...]:
        def on_chunk(queries: int, *own: Any) -> Any:
            self.sizes = {**self.sizes, str(CHUNK): queries}
            return function(self, *own)

        return Chunking(*chunking).run(on_chunk, inputs, self.empty)

    def constant(self, holder: ops.Constant) -> Tensor:
        if holder.tensor.device == self.device:
            return holder.tensor
        if holder not in _placed_constants or _placed_constants[holder].device != self.device:
            _placed_constants[holder] = to_device(holder.tensor, self.device)
        return _placed_constants[holder]

    def from_host(self, value: Tensor) -> Tensor:
        return to_device(value, self.device)

    def padding_mask(self, key_mask: Tensor) -> Tensor | None:
        """Only the host may look at the values; a GPU would have to be waited for."""
        return None if key_mask.is_cpu and key_mask.numpy().all() else key_mask

    @staticmethod
    def contiguous(results: Sequence[Any]) -> list[Any]:
        return [part.contiguous() if isinstance(part, Tensor) else part for part in results]

    @staticmethod
    def stack_rows(*parts: Tensor) -> Tensor:
        first, end = parts[0], parts[0].data_ptr()
        for part in parts:
            if (
                part.data_ptr() != end
                or part.untyped_storage().data_ptr() != first.untyped_storage().data_ptr()
            ):
                return torch.cat(parts)
            end += part.nbytes
        return first.as_strided((sum(map(len, parts)), *first.shape[1:]), first.stride())
