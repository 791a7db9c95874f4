"""This rank's shard of every parameter: how it is filled, gathered, and given its gradient."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from ruda_compile.codegen.library import KernelLibrary
from ruda_compile.ir.layout import Bucket, Layout
from ruda_compile.memory import carve, empty, lasting_zeros
from ruda_compile.runtime.cuts import Cut
from ruda_compile.runtime.ranks import Ranks
from ruda_compile.runtime.sharded_tensor import ShardedTensor, shard_like
from ruda_compile.storage.lazy import Lazy, in_memory


class Shards:
    def __init__(
        self, layout: Layout, ranks: Ranks, kernels: KernelLibrary, weightless: Mapping[str, Tensor]
    ) -> None:
        """The shards start as zeros. `weightless` gives their order, and which are trainable."""
        self.layout, self.ranks, self.kernels = layout, ranks, kernels
        self.cuts = {name: Cut.on(ranks, kernels, layout.parameters[name]) for name in weightless}
        pieces = {name: piece for bucket in layout.buckets for name, piece in self._allocate(bucket).items()}
        self.parameters: dict[str, Any] = {
            name: nn.Parameter(ShardedTensor(pieces[name], self.cuts[name]), whole.requires_grad)
            for name, whole in weightless.items()
        }

    def span(self, name: str) -> range:
        return self.cuts[name].span

    def local(self, name: str) -> Tensor:
        """This rank's elements of the parameter, flat."""
        values: Tensor = self.parameters[name].local
        return values

    def fill(self, name: str, whole: Lazy) -> None:
        """Read this rank's part of `whole`."""
        span, info = self.span(name), self.layout.parameters[name]
        if info.experts_last and span:
            whole = in_memory(info.as_sharded(whole.whole()))
        whole.copy_to(self.local(name), span.start)

    def gather(self, bucket: Bucket) -> Callable[[], tuple[Tensor, ...]]:
        """Start gathering the bucket's parameters, in their compute dtypes."""
        group, infos, rank = self.ranks.groups[bucket.group], bucket.parameters, self.ranks.rank
        wholes = pieces = [self.local(info.name) for info in infos]
        dtypes = [info.compute_dtype for info in infos]
        if group.size > 1 or dtypes != [piece.dtype for piece in pieces]:
            sizes = [info.piece_size(rank, group.size) * group.size for info in infos]
            wholes = carve(sizes, dtypes, lambda size: empty((size,), torch.uint8, self.ranks.device))
            for whole, piece in zip(wholes, pieces, strict=True):
                start = group.index * len(whole) // group.size
                own = whole[start : start + len(piece)]
                if own.dtype == piece.dtype:
                    own.copy_(piece)
                else:
                    self.kernels.sum_into(own, [piece])
        gathered = group.all_gather(wholes)

        def finish() -> tuple[Tensor, ...]:
            gathered()
            shapes = (info.owned_shape(rank) for info in infos)
            return tuple(
                whole[: math.prod(shape)].view(shape) for whole, shape in zip(wholes, shapes, strict=True)
            )

        return finish

    def reduce(self, bucket: Bucket, gradients: Mapping[str, Tensor | None]) -> Callable[[], None]:
        """Start adding the sums of whole `gradients` to the shards' `.grad`. None stands for zeros."""
        wholes = [self._flat_gradient(name, gradient) for name, gradient in gradients.items()]
        reduced, names = self.ranks.groups[bucket.group].reduce_scatter(wholes), list(gradients)

        def finish() -> None:
            for name, padded in zip(names, reduced(), strict=True):
                piece, total = padded[: len(self.span(name))], local_gradient(self.parameters[name])
                if total is None:
                    self.set_gradient(name, piece)
                else:
                    self.kernels.sum_into(total, [total, piece])
                    increment_version(total)

        return finish

    def set_gradient(self, name: str, piece: Tensor) -> None:
        parameter = self.parameters[name]
        parameter.grad = ShardedTensor(piece.to(parameter.dtype), self.cuts[name])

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
        pieces = lasting_zeros(
            [len(self.span(info.name)) for info in bucket.parameters],
            [info.stored_dtype for info in bucket.parameters],
            self.ranks.device,
        )
        # `.data` gives each its own version counter, as separate parameters have.
        return {info.name: piece.data for info, piece in zip(bucket.parameters, pieces, strict=True)}


def local_gradient(parameter: Any) -> Tensor | None:
    """This rank's elements of `.grad`. Collective where the caller has put a plain tensor there."""
    if (gradient := parameter.grad) is None:
        return None
    if (cut := shard_like(parameter, gradient)) is not gradient:
        parameter.grad = cut
    return cut.local
