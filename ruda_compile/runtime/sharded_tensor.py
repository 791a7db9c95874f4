"""A tensor that has a parameter's true shape, and of which each rank holds a part."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ruda_compile.errors import RudaError
from ruda_compile.runtime import chunks
from ruda_compile.runtime.cuts import Cut
from ruda_compile.runtime.sharded_ops import Sharded, gathered, run
from ruda_compile.support.torch_private import allow_foreach


class ShardedTensor(Sharded):
    """Any torch operator on it gives what it gives on the unsharded tensor.

    Elementwise operators and views stay on this rank. All others are collective; see `sharded_ops`.
    """

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return run(op, args, kwargs or {})

    def to_local(self) -> Tensor:
        """This rank's elements, flat. Writing to them changes the tensor."""
        if not self.is_full:
            raise RudaError(f"This is a view of {self.cut.info.name}. Call to_local on the tensor itself.")
        return self.local

    def full_tensor(self) -> Tensor:
        """Collective. A plain copy on every rank, with no gradient."""
        return gathered(self)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        """As on a plain tensor, whoever holds the old `.data` keeps the old values."""
        if (values.shape, values.dtype) != (self.shape, self.dtype) or not self.is_full:
            raise RudaError(
                f"{self.cut.info.name} is {self.dtype} {list(self.shape)}, and cannot become {values.dtype} "
                f"{list(values.shape)} once it is sharded. Change the model, and compile it again."
            )
        self.local = shard_like(self, values).local

    def numpy(self, *, force: bool = False) -> Any:
        """Collective. It is read-only, because a write would not reach the shards."""
        values = self.full_tensor().numpy(force=force)
        values.flags.writeable = False
        return values

    def tolist(self) -> Any:
        return self.full_tensor().tolist()

    def untyped_storage(self) -> Any:
        return self.local.untyped_storage()

    def data_ptr(self) -> NoReturn:
        raise RudaError(
            f"{self.cut.info.name} is sharded over the ranks, so it has no address. Use its full_tensor() "
            "or to_local(), or program.full_state_dict() for the whole model."
        )

    def __deepcopy__(self, memo: dict[Any, Any]) -> Tensor:
        twin = self.detach().clone()
        if isinstance(self, nn.Parameter):
            return nn.Parameter(twin, self.requires_grad)
        twin.grad = copy.deepcopy(self.grad, memo) if self.is_leaf else None
        return twin.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        cut = self.cut
        if cut.world == 1 or not self.is_full:
            return self.full_tensor().__reduce_ex__(protocol)
        warnings.warn(
            f"This file holds only the shards of rank {cut.rank} of {cut.world}, and loads only on that "
            "rank. For the whole model, use program.save or torch.save(program.full_state_dict(), path).",
            stacklevel=1,
        )
        # The storage holds the bucket's other shards too.
        return load_shard, (self.local.clone(), cut.info.name, cut.description, tuple(self.shape))

    def __repr__(self) -> str:  # type: ignore[override]
        cut = self.cut
        return (
            f"ShardedTensor(shape={list(self.shape)}, dtype={self.dtype}, elements {cut.span.start} to "
            f"{cut.span.stop} of {cut.info.name} on rank {cut.rank} of {cut.world}: {self.local})"
        )

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    # What torch.distributed.checkpoint asks of a sharded tensor.

    def __create_write_items__(self, fqn: str, _: object) -> list[Any]:
        return chunks.write_items(fqn, self.to_local(), self.cut, self.shape)

    def __create_chunk_list__(self) -> list[Any]:
        return [chunk for chunk, _ in chunks.chunks_of(self.to_local(), self.cut, self.shape)]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        found = chunks.chunks_of(self.to_local(), self.cut, self.shape)
        return next(values for chunk, values in found if chunk.offsets == index.offset)


def shard_like(like: ShardedTensor, values: Tensor) -> ShardedTensor:
    """`values`, cut as `like` is. Collective unless they are cut so already."""
    if (
        isinstance(values, ShardedTensor)
        and (values.cut is like.cut or values.cut.description == like.cut.description)
        and values.is_full
        and values.local.device == like.local.device
    ):
        return values
    cut: Any = torch.empty_like(like).copy_(values.detach())
    return cut


def load_shard(local: Tensor, name: str, description: tuple[Any, ...], shape: Sequence[int]) -> ShardedTensor:
    """What `torch.load` calls."""
    cut = Cut.described(name, description, local.dtype)
    if (
        local.shape != (len(cut.span),)
        or not local.is_contiguous()
        or torch.Size(shape).numel() != cut.info.numel
    ):
        raise RudaError(f"The saved shard of {name} is damaged: it does not have the size that it states.")
    return ShardedTensor.shaped(local, cut, shape)


# Files name this function, so its name must outlive any move of this module.
load_shard.__module__ = "ruda_compile"
torch.serialization.add_safe_globals([load_shard])
allow_foreach(ShardedTensor)
