"""This rank's shard of every parameter: how it is filled, gathered, and given its gradient."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from ruda_compile.distributed.groups import Ranks
from ruda_compile.ir.layout import Bucket, Layout
from ruda_compile.kernels.library import KernelLibrary
from ruda_compile.runtime.cuts import Cut
from ruda_compile.runtime.moments import Moments
from ruda_compile.runtime.sharded_tensor import ShardedTensor, shard_like
from ruda_compile.storage import pieces
from ruda_compile.storage.lazy import Lazy, in_memory
from ruda_compile.support.allocator import carve, empty, lasting_zeros


class Shards:
    def __init__(
        self, layout: Layout, ranks: Ranks, kernels: KernelLibrary, weightless: Mapping[str, Tensor]
    ) -> None:
        """The shards start as zeros. `weightless` gives their order, and which are trainable."""
        self.layout, self.ranks, self.kernels = layout, ranks, kernels
        self.moments = Moments()
        self.cuts = {
            name: Cut.on(ranks, kernels, self.moments, layout.parameters[name]) for name in weightless
        }
        shards = {name: shard for bucket in layout.buckets for name, shard in self._allocate(bucket).items()}
        self.parameters: dict[str, Any] = {
            name: nn.Parameter(ShardedTensor(shards[name], self.cuts[name]), full.requires_grad)
            for name, full in weightless.items()
        }

    def span(self, name: str) -> range:
        return self.cuts[name].span

    def local(self, name: str) -> Tensor:
        """This rank's elements of the parameter, flat."""
        values: Tensor = self.parameters[name].local
        return values

    def fill(self, name: str, source: Lazy) -> None:
        """Read this rank's part of `source`."""
        span, info = self.span(name), self.layout.parameters[name]
        if info.experts_last and span:
            source = in_memory(info.as_sharded(source.full()))
        pieces.fill(self.local(name), self.cuts[name].part, span, source)

    def gather(self, bucket: Bucket) -> Callable[[], tuple[Tensor, ...]]:
        """Start gathering the bucket's parameters, in their compute dtypes."""
        group, infos, rank = self.ranks.groups[bucket.group], bucket.parameters, self.ranks.rank
        unsharded = shards = [self.local(info.name) for info in infos]
        dtypes = [info.compute_dtype for info in infos]
        if group.size > 1 or dtypes != [shard.dtype for shard in shards]:
            sizes = [info.shard_size(rank, group.size) * group.size for info in infos]
            unsharded = carve(sizes, dtypes, lambda size: empty((size,), torch.uint8, self.ranks.device))
            pairs = zip(unsharded, shards, strict=True)
            places = [full.narrow(0, group.index * len(full) // group.size, len(own)) for full, own in pairs]
            self.kernels.copy_all(places, shards)
        gathered = group.all_gather(unsharded)

        def finish() -> tuple[Tensor, ...]:
            gathered()
            shapes = (info.owned_shape(rank) for info in infos)
            return tuple(
                full[: math.prod(shape)].view(shape) for full, shape in zip(unsharded, shapes, strict=True)
            )

        return finish

    def reduce(
        self, bucket: Bucket, gradients: Mapping[str, Tensor | None]
    ) -> Callable[[], dict[str, Tensor]]:
        """Start summing unsharded `gradients` into shards. None stands for zeros."""
        unsharded = [self._flat_gradient(name, gradient) for name, gradient in gradients.items()]
        reduced, names = self.ranks.groups[bucket.group].reduce_scatter(unsharded), list(gradients)
        return lambda: {
            name: padded[: len(self.span(name))] for name, padded in zip(names, reduced(), strict=True)
        }

    def add_gradient(self, name: str, shard: Tensor) -> None:
        parameter = self.parameters[name]
        if (total := local_gradient(parameter)) is None:
            parameter.grad = ShardedTensor(shard.to(parameter.dtype), self.cuts[name])
        else:
            self.kernels.sum_into(total, [total, shard])
            increment_version(total)

    @contextmanager
    def apart(self, names: Iterable[str]) -> Iterator[dict[str, Tensor | None]]:
        """Afterwards the result holds what these parameters' gradients gained, and `.grad` is as before."""
        held = {name: self.parameters[name].grad for name in names}
        for name in held:
            self.parameters[name].grad = None
        try:
            yield held
        finally:
            for name, earlier in held.items():
                held[name], self.parameters[name].grad = self.parameters[name].grad, earlier

    def _flat_gradient(self, name: str, gradient: Tensor | None) -> Tensor:
        if gradient is not None:
            return gradient.contiguous().view(-1)
        info = self.layout.parameters[name]
        size = math.prod(info.owned_shape(self.ranks.rank))
        return empty(
            (size,), torch.promote_types(info.compute_dtype, torch.float32), self.ranks.device
        ).zero_()

    def _allocate(self, bucket: Bucket) -> dict[str, Tensor]:
        shards = lasting_zeros(
            [len(self.span(info.name)) for info in bucket.parameters],
            [info.stored_dtype for info in bucket.parameters],
            self.ranks.device,
        )
        # `.data` gives each its own version counter, as separate parameters have.
        return {info.name: shard.data for info, shard in zip(bucket.parameters, shards, strict=True)}


def local_gradient(parameter: Any) -> Tensor | None:
    """This rank's elements of `.grad`. Collective where the caller has put a plain tensor there."""
    if (gradient := parameter.grad) is None:
        return None
    if (cut := shard_like(parameter, gradient)) is not gradient:
        parameter.grad = cut
    return cut.local
