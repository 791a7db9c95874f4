"""Which elements of a parameter each rank's shard holds, and how shards are gathered."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ruda_compile.distributed.groups import Ranks
from ruda_compile.errors import RudaError
from ruda_compile.ir.layout import Ownership, ParameterInfo
from ruda_compile.ir.parts import Part
from ruda_compile.ir.sharding import Split
from ruda_compile.kernels.library import KernelLibrary
from ruda_compile.runtime.moments import Moments
from ruda_compile.runtime.resharding import all_gather_along
from ruda_compile.support.allocator import empty

# The latest program's cuts, with whose ranks a shard from a file can be gathered again.
_live: WeakValueDictionary[tuple[Any, ...], Cut] = WeakValueDictionary()


@dataclass(frozen=True)
class Cut:
    """A parameter is flattened and cut into ranges of ceil(n / ranks) elements.

    It lies on one stage of a pipeline. Before the cut it is split over the tensor axis, and a stack of
    experts is dealt to its owners. Each replica holds all of it. Gradients and optimizer state are cut in the
    same way.
    """

    info: ParameterInfo
    world: int
    rank: int
    replicas: int = 1
    ranks: Ranks | None = field(default=None, compare=False)
    kernels: KernelLibrary | None = field(default=None, compare=False)
    moments: Moments | None = field(default=None, compare=False)

    @staticmethod
    def on(ranks: Ranks, kernels: KernelLibrary, moments: Moments, info: ParameterInfo) -> Cut:
        cut = Cut(info, ranks.control.world, ranks.rank, ranks.mesh.replicas, ranks, kernels, moments)
        _live[cut.description] = cut
        return cut

    @staticmethod
    def described(name: str, description: tuple[Any, ...], dtype: Any) -> Cut:
        (shape, boundaries, model_shape, experts_last, *other_axes), world, rank = description
        replicas, parts, split, *stage = other_axes or (1, 1, None)
        ownership, split = boundaries and Ownership(boundaries), split and Split(*split)
        info = ParameterInfo(
            name, shape, dtype, dtype, ownership, model_shape, experts_last, parts, split, *stage
        )
        if description in _live:
            return replace(_live[description], info=info)
        return Cut(info, world, rank, replicas)

    @cached_property
    def pattern(self) -> tuple[Any, ...]:
        """Equal for tensors whose elements are dealt to the ranks in the same way."""
        info = self.info
        own = info.shape, info.ownership and info.ownership.boundaries, info.model_shape, info.experts_last
        other_axes = self.replicas, info.parts, info.split and tuple(info.split), info.stages, info.stage
        return own if self.replicas == info.parts == info.stages == 1 else (*own, *other_axes)

    @cached_property
    def description(self) -> tuple[Any, ...]:
        return self.pattern, self.world, self.rank

    @property
    def shape(self) -> tuple[int, ...]:
        return self.info.model_shape or self.info.shape

    @cached_property
    def span(self) -> range:
        return self.span_of(self.rank)

    @property
    def part(self) -> Part:
        return self.info.part(self.rank)

    def span_of(self, rank: int) -> range:
        """That rank's elements of its flattened part of the parameter."""
        info, degree, shards = self.info, self._degree, self._replica_ranks // self.info.parts
        if rank // (self.replicas * self._replica_ranks) != info.stage:
            return range(0)
        group, shape = rank // info.parts % shards, info.owned_shape(rank)
        size, index = info.shard_size(rank, shards // degree), group // degree
        first = info.ownership.span(group).start * math.prod(shape[1:]) if info.ownership else 0
        return range(first, first + math.prod(shape))[index * size : (index + 1) * size]

    def is_original_on(self, rank: int) -> bool:
        """Whether that rank is the first of those that hold copies of its shard."""
        return rank // self._replica_ranks % self.replicas == 0 and rank % self.info.copies == 0

    @cached_property
    def is_original(self) -> bool:
        return self.is_original_on(self.rank)

    @cached_property
    def holders(self) -> list[int]:
        """The ranks that between them hold every element once."""
        return [rank for rank in range(self.world) if self.is_original_on(rank) and self.span_of(rank)]

    def own_part(self, full: Tensor) -> Tensor:
        """Of a tensor in the model's shape."""
        flat, part = self.info.as_sharded(full).reshape(-1), self.part
        flat = flat if part.is_full else part.take(flat.contiguous(), flat.new_empty(part.numel))
        return flat[self.span.start : self.span.stop]

    def follow_original(self, local: Tensor) -> None:
        """Collective. Copies of a shard take the values of the first, so that they never drift apart."""
        ranks = self.joined()
        for axis, copies in (("tensor", self.info.copies), ("replicas", self.replicas)):
            if copies > 1:
                every = local.expand(copies, -1).clone(memory_format=torch.contiguous_format)
                ranks.groups[axis].all_gather([every.view(-1)])()
                local.copy_(every[0])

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
        is_held = ranks.stage == info.stage
        full = self._gathered(local) if is_held else empty((info.numel,), local.dtype, ranks.device)
        ranks.groups["pipeline"].broadcast([full.view(-1)], info.stage)
        return info.as_in_model(full).contiguous()

    def _gathered(self, local: Tensor) -> Tensor:
        info, ranks = self.info, self.joined()
        group = ranks.groups[ranks.mesh.axes(self._degree).data if info.ownership else ranks.mesh.shard_group]
        size, shape = info.shard_size(self.rank, group.size), info.owned_shape(self.rank)
        owned = empty((size * group.size,), local.dtype, ranks.device)
        owned[group.index * size :][: len(local)].copy_(local)
        group.all_gather([owned])()
        owned = owned[: math.prod(shape)]
        if self._degree > 1:
            group = ranks.expert_group(self._degree)
            counts = [info.owned_shape(position * info.parts)[0] for position in range(group.size)]
            copies = owned.view(shape[0], math.prod(shape[1:])).repeat(group.size, 1)
            owned = group.all_to_all(copies, [shape[0]] * group.size, counts)()
        if info.split:
            owned = all_gather_along(ranks.groups["tensor"], owned, info.split, info.shape)
        return owned

    @property
    def _replica_ranks(self) -> int:
        """Those of one replica of one stage."""
        return self.world // (self.replicas * self.info.stages)

    @property
    def _degree(self) -> int:
        return self.info.ownership.degree if self.info.ownership else 1
