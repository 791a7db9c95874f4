"""Which elements of a parameter each rank's shard holds, and how shards are gathered."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor

from ruda_compile.distributed.groups import Ranks
from ruda_compile.errors import RudaError
from ruda_compile.ir.layout import Ownership, ParameterInfo
from ruda_compile.kernels.library import KernelLibrary
from ruda_compile.support.allocator import empty

# The latest program's cuts, with whose ranks a shard from a file can be gathered again.
_live: WeakValueDictionary[tuple[Any, ...], Cut] = WeakValueDictionary()


@dataclass(frozen=True)
class Cut:
    """A parameter is flattened and cut into ranges of ceil(n / ranks) elements.

    A stack of experts is first dealt to its owners. Gradients and optimizer state are cut in the same way.
    """

    info: ParameterInfo
    world: int
    rank: int
    ranks: Ranks | None = field(default=None, compare=False)
    kernels: KernelLibrary | None = field(default=None, compare=False)

    @staticmethod
    def on(ranks: Ranks, kernels: KernelLibrary, info: ParameterInfo) -> Cut:
        cut = Cut(info, ranks.control.world, ranks.rank, ranks, kernels)
        _live[cut.description] = cut
        return cut

    @staticmethod
    def described(name: str, description: tuple[Any, ...], dtype: Any) -> Cut:
        (shape, boundaries, model_shape, experts_last), world, rank = description
        ownership = boundaries and Ownership(boundaries)
        info = ParameterInfo(name, shape, dtype, dtype, ownership, model_shape, experts_last)
        return replace(_live[description], info=info) if description in _live else Cut(info, world, rank)

    @cached_property
    def pattern(self) -> tuple[Any, ...]:
        """Equal for tensors whose elements are dealt to the ranks in the same way."""
        info = self.info
        return info.shape, info.ownership and info.ownership.boundaries, info.model_shape, info.experts_last

    @cached_property
    def description(self) -> tuple[Any, ...]:
        return self.pattern, self.world, self.rank

    @property
    def shape(self) -> tuple[int, ...]:
        return self.info.model_shape or self.info.shape

    @cached_property
    def span(self) -> range:
        return self.span_of(self.rank)

    def span_of(self, rank: int) -> range:
        """That rank's elements of the flattened parameter."""
        info, degree = self.info, self._degree
        size, index = info.shard_size(rank, self.world // degree), rank // degree
        first = info.ownership.span(rank).start * math.prod(info.shape[1:]) if info.ownership else 0
        return range(first, first + math.prod(info.owned_shape(rank)))[index * size : (index + 1) * size]

    def own_part(self, full: Tensor) -> Tensor:
        """Of a tensor in the model's shape."""
        return self.info.as_sharded(full).reshape(-1)[self.span.start : self.span.stop]

    def joined(self) -> Ranks:
        if self.ranks is None:
            raise self.foreign()
        return self.ranks

    def foreign(self) -> RudaError:
        return RudaError(
            f"This is the shard of {self.info.name} that rank {self.rank} of {self.world} saved, and only "
            "that rank of a program on the same mesh can use it. torch.save writes one rank's shards. Use "
            "program.save and program.load, or torch.save(program.full_state_dict(), path)."
        )

    def full(self, local: Tensor) -> Tensor:
        """Collective. A new tensor in the model's shape, on the ranks' device."""
        info, ranks = self.info, self.joined()
        group = ranks.groups[ranks.mesh.axes(self._degree).data if info.ownership else "all"]
        size, shape = info.shard_size(self.rank, group.size), info.owned_shape(self.rank)
        owned = empty((size * group.size,), local.dtype, ranks.device)
        owned[group.index * size :][: len(local)].copy_(local)
        group.all_gather([owned])()
        owned = owned[: math.prod(shape)]
        if self._degree > 1:
            group = ranks.expert_group(self._degree)
            counts = [info.owned_shape(position)[0] for position in range(group.size)]
            copies = owned.view(shape[0], math.prod(shape[1:])).repeat(group.size, 1)
            owned = group.all_to_all(copies, [shape[0]] * group.size, counts)()
        return info.as_in_model(owned).contiguous()

    @property
    def _degree(self) -> int:
        return self.info.ownership.degree if self.info.ownership else 1
