"""A model's parameters and buffers, as one rank holds them."""

from __future__ import annotations

import os
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ruda_compile.errors import RudaError
from ruda_compile.ir.layout import is_adapter
from ruda_compile.runtime.shards import Shards
from ruda_compile.storage.lazy import Lazy, in_memory
from ruda_compile.storage.loading import load_checkpoint
from ruda_compile.storage.saving import as_folder, save_checkpoint
from ruda_compile.storage.streaming import on_rank_0
from ruda_compile.torch_private import own_buffers, own_modules, own_parameters

if TYPE_CHECKING:
    from ruda_compile.driver import Compiler


class ShardedState(nn.Module):
    """The part of a `Program` that needs no generated step."""

    def __init__(self, compiler: Compiler, shards: Shards) -> None:
        super().__init__()
        self._compiler, self._shards = compiler, shards
        self._control = shards.ranks.control
        self._buffer_table = _BufferTable(self)
        for name, parameter in shards.parameters.items():
            own_parameters(_holder(self, name))[name.rpartition(".")[2]] = parameter
        for name, buffer in compiler.model.named_buffers():
            self._buffer_table[name] = buffer.to(shards.ranks.device, copy=True)
        self.training = compiler.model.training

    def full_state_dict(self) -> dict[str, Tensor]:
        """Whole tensors on every rank's host, named as in `model.state_dict()`, with rank 0's buffers."""
        self._meet("full_state_dict")
        with self._running():
            wholes = {
                name: self._shards.whole(name, shard.data) for name, shard in self._shards.parameters.items()
            }
        wholes |= {name: self._control.broadcast(buffer) for name, buffer in self._buffer_table.items()}
        model = self._compiler.model
        names = {id(value): name for name, value in (*model.named_parameters(), *model.named_buffers())}
        entries = model.state_dict(keep_vars=True)
        return {
            key: wholes[names[id(value)]] if id(value) in names else value for key, value in entries.items()
        }

    def full_gradients(self) -> dict[str, Tensor | None]:
        """Whole gradients on the host of every rank; None for a frozen or unused parameter."""
        shards = self._shards.parameters
        present = self._meet("full_gradients", [shard.grad is not None for shard in shards.values()])
        gradients: dict[str, Tensor | None] = dict.fromkeys(shards)
        with self._running():
            for (name, shard), by_rank in zip(shards.items(), zip(*present, strict=True), strict=True):
                if any(by_rank):
                    piece = torch.zeros_like(shard.data) if shard.grad is None else shard.grad
                    gradients[name] = self._shards.whole(name, piece)
        return gradients

    def named_shards(self, kind: str) -> dict[str, nn.Parameter]:
        """This rank's "floating" or "packed" shards, or those of the floating ones that are an "adapter"."""
        if kind not in ("floating", "packed", "adapter"):
            raise RudaError(f'There is no kind of shard {kind!r}. Choose "floating", "packed" or "adapter".')
        return {
            name: shard
            for name, shard in self._shards.parameters.items()
            if (is_adapter(name) if kind == "adapter" else shard.is_floating_point() == (kind == "floating"))
        }

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Scale the gradients so that their norm over all ranks is at most `max_norm`; returns that norm."""
        self._meet("clip_grad_norm_")
        kernels, ranks = self._shards.kernels, self._shards.ranks
        gradients = [shard.grad for shard in self._shards.parameters.values() if shard.grad is not None]
        squares = kernels.sum_squares(gradients) if gradients else self._scalar(0).double()
        with self._running():
            norm = ranks.groups["all"].all_reduce(squares.reshape(1))[0].sqrt().to(self._compiler.loss_dtype)
        ratio = (max_norm / (norm + 1e-6)).clamp(max=1.0)
        for gradient in gradients:
            kernels.rescale(gradient, ratio)
        return norm

    def save(
        self, path: str | os.PathLike[str], optimizer: Optimizer | None = None, extra: Any = None
    ) -> None:
        """Write a checkpoint that loads on any mesh. It replaces the folder's last one whole, or not at all.

        `extra` is anything that JSON can hold, such as the position in the data. It may differ by rank.
        """
        save_checkpoint(self._shards, self._buffer_table, path, optimizer, extra)

    def load(self, path: str | os.PathLike[str], optimizer: Optimizer | None = None) -> Any:
        """Restore what `save` wrote, and return its `extra`. A refused checkpoint changes nothing."""
        return load_checkpoint(self._shards, self._buffer_table, path, optimizer)

    def save_pretrained(
        self,
        path: str | os.PathLike[str],
        *,
        tokenizer: Any = None,
        merge: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        """Write a folder that transformers loads, streaming the weights through rank 0.

        A peft model gives its adapter alone, or with `merge` a whole model. Without `tokenizer`, the one
        beside the model's first weights is saved. `dtype` converts the parameters.
        """
        trainable = [name for name, shard in self._shards.parameters.items() if shard.requires_grad]

        def write(parameters: dict[str, Lazy]) -> None:
            buffers = {name: in_memory(buffer) for name, buffer in self._buffer_table.items()}
            export = self._compiler.export(parameters | buffers, trainable)
            export.write(as_folder(path), tokenizer, merge, dtype)

        on_rank_0(self._shards, "save_pretrained", write)

    def _scalar(self, value: float) -> Tensor:
        return torch.full((), value, dtype=self._compiler.loss_dtype, device=self._shards.ranks.device)

    def _meet(self, action: str, message: Any = None) -> list[Any]:
        return self._control.agree(action, lambda: (None, message))[1]

    @contextmanager
    def _running(self) -> Iterator[None]:
        # A caller's autocast must not reach the ATen calls of a program whose dtypes are already fixed.
        with self._control.guarding(), torch.autocast(self._shards.ranks.device.type, enabled=False):
            yield


class _BufferTable(MutableMapping[str, Tensor]):
    """The program's buffers by their full names, read from its modules so that a user's changes count."""

    def __init__(self, program: ShardedState) -> None:
        self._program = program

    def __getitem__(self, name: str) -> Tensor:
        return own_buffers(_holder(self._program, name))[name.rpartition(".")[2]]

    def __setitem__(self, name: str, value: Tensor) -> None:
        own_buffers(_holder(self._program, name))[name.rpartition(".")[2]] = value

    def __delitem__(self, name: str) -> None:
        del own_buffers(_holder(self._program, name))[name.rpartition(".")[2]]

    def __iter__(self) -> Iterator[str]:
        return (name for name, _ in self._program.named_buffers(remove_duplicate=False))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _holder(root: nn.Module, name: str) -> nn.Module:
    """The empty module that stands where the owner of `name` does in the model."""
    for part in name.split(".")[:-1]:
        if part not in own_modules(root):
            own_modules(root)[part] = nn.Module()
        root = own_modules(root)[part]
    return root
