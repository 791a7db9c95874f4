"""This rank's piece of every parameter: how it is cut, gathered, and given its gradient."""

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from ruda_compile.codegen.library import KernelLibrary
from ruda_compile.ir.layout import Bucket, Layout, ParameterInfo
from ruda_compile.memory import carve, empty, lasting_zeros
from ruda_compile.runtime.ranks import Ranks
from ruda_compile.storage.lazy import Lazy, in_memory


class Shards:
    """A parameter of n elements is flattened and cut into pieces of ceil(n / ranks), zero-padded."""

    def __init__(
        self, layout: Layout, ranks: Ranks, kernels: KernelLibrary, weightless: Mapping[str, Tensor]
    ) -> None:
        """The pieces start as zeros. `weightless` gives their order, and which are trainable."""
        self.layout, self.ranks, self.kernels = layout, ranks, kernels
        pieces = {name: piece for bucket in layout.buckets for name, piece in self._allocate(bucket).items()}
        self.parameters = {
            name: nn.Parameter(pieces[name], whole.requires_grad) for name, whole in weightless.items()
        }

    def span(self, name: str) -> range:
        """The elements of the flattened parameter that this rank's piece starts with. The rest is padding."""
        info, rank = self.layout.parameters[name], self.ranks.rank
        index, size = self.ranks.groups[self.layout.bucket_of[name].group].index, len(self.parameters[name])
        first = info.ownership.span(rank).start * math.prod(info.shape[1:]) if info.ownership else 0
        return range(first, first + math.prod(info.owned_shape(rank)))[index * size : (index + 1) * size]

    def fill(self, name: str, piece: Tensor, whole: Lazy) -> None:
        """Read this rank's part of `whole` into `piece`, which is cut as parameter `name` is."""
        span, info = self.span(name), self.layout.parameters[name]
        if info.experts_last and span:
            whole = in_memory(info.as_sharded(whole.whole()))
        whole.copy_to(piece.detach()[: len(span)], span.start)

    def gather(self, bucket: Bucket) -> Callable[[], tuple[Tensor, ...]]:
        """Start gathering the bucket's parameters, in their compute dtypes."""
        pieces = [self.parameters[info.name].data for info in bucket.parameters]
        return self._gather(
            bucket, bucket.parameters, pieces, [info.compute_dtype for info in bucket.parameters]
        )

    def whole(self, name: str, piece: Tensor) -> Tensor:
        """Collective. The whole tensor of which `piece` is this rank's part, on the host."""
        info = self.layout.parameters[name]
        (owned,) = self._gather(self.layout.bucket_of[name], [info], [piece], [piece.dtype])()
        if info.ownership is not None:
            group, width = self.ranks.expert_group(info.ownership.degree), math.prod(info.shape[1:])
            counts = [info.owned_shape(position)[0] for position in range(group.size)]
            copies = owned.reshape(len(owned), width).repeat(group.size, 1)
            owned = group.all_to_all(copies, [len(owned)] * group.size, counts)()
        return info.as_in_model(owned).to("cpu", copy=True, memory_format=torch.contiguous_format)

    def reduce(self, bucket: Bucket, gradients: Mapping[str, Tensor | None]) -> Callable[[], None]:
        """Start adding the sums of whole `gradients` to the shards' `.grad`. None stands for zeros."""
        wholes = [self._flat_gradient(name, gradient) for name, gradient in gradients.items()]
        reduced = self.ranks.groups[bucket.group].reduce_scatter(wholes)
        parameters = [self.parameters[name] for name in gradients]

        def finish() -> None:
            for parameter, piece in zip(parameters, reduced(), strict=True):
                if parameter.grad is None:
                    parameter.grad = piece.to(parameter.dtype)
                else:
                    parameter.grad = parameter.grad.contiguous()
                    self.kernels.sum_into(parameter.grad, [parameter.grad, piece])

        return finish

    def _flat_gradient(self, name: str, gradient: Tensor | None) -> Tensor:
        if gradient is not None:
            return gradient.contiguous().view(-1)
        info = self.layout.parameters[name]
        size = math.prod(info.owned_shape(self.ranks.rank))
        return empty(
            (size,), torch.promote_types(info.compute_dtype, torch.float32), self.ranks.device
        ).zero_()

    def _allocate(self, bucket: Bucket) -> dict[str, Tensor]:
        group = self.ranks.groups[bucket.group]
        pieces = lasting_zeros(
            [info.piece_size(self.ranks.rank, group.size) for info in bucket.parameters],
            [info.stored_dtype for info in bucket.parameters],
            self.ranks.device,
        )
        # `.data` gives each its own version counter, as separate parameters have.
        return {info.name: piece.data for info, piece in zip(bucket.parameters, pieces, strict=True)}

    def _gather(
        self, bucket: Bucket, infos: Sequence[ParameterInfo], pieces: list[Tensor], dtypes: list[torch.dtype]
    ) -> Callable[[], tuple[Tensor, ...]]:
        group = self.ranks.groups[bucket.group]
        wholes = pieces
        if group.size > 1 or dtypes != [piece.dtype for piece in pieces]:
            sizes = [len(piece) * group.size for piece in pieces]
            wholes = carve(sizes, dtypes, lambda size: empty((size,), torch.uint8, self.ranks.device))
            for whole, piece in zip(wholes, pieces, strict=True):
                own = whole[group.index * len(piece) : (group.index + 1) * len(piece)]
                if own.dtype == piece.dtype:
                    own.copy_(piece)
                else:
                    self.kernels.sum_into(own, [piece])
        gathered = group.all_gather(wholes)

        def finish() -> tuple[Tensor, ...]:
            gathered()
            shapes = (info.owned_shape(self.ranks.rank) for info in infos)
            return tuple(
                whole[: math.prod(shape)].view(shape) for whole, shape in zip(wholes, shapes, strict=True)
            )

        return finish
