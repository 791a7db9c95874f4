"""A program's sharded state: full tensors, clipping, checkpoints and export."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ruda_compile.checkpoint.background import (
    PendingSave,
    finish_pending_save,
    has_pending_save,
    save_in_background,
)
from ruda_compile.checkpoint.loading import load_checkpoint
from ruda_compile.checkpoint.saving import as_folder, begin_save, complete_save
from ruda_compile.checkpoint.streaming import on_rank_0
from ruda_compile.compiler.compiler import Compiler
from ruda_compile.errors import RudaError
from ruda_compile.ir.layout import is_adapter
from ruda_compile.program.hidden_matrices import mark_hidden_matrices
from ruda_compile.program.module import ShardedModule
from ruda_compile.runtime.buffers import Buffers
from ruda_compile.runtime.gradient_norm import GradientNorm
from ruda_compile.runtime.shards import Shards, local_gradient
from ruda_compile.storage.lazy import Lazy, in_memory


class ShardedState(ShardedModule):
    """The part of a `Program` that needs no generated step."""

    def __init__(self, compiler: Compiler, shards: Shards) -> None:
        super().__init__(compiler, shards)
        mark_hidden_matrices(compiler.model, shards.parameters)

    def full_state_dict(self) -> dict[str, Tensor]:
        """Whole tensors on every rank's host, named as in `model.state_dict()`."""
        self._meet("full_state_dict")
        with self._running():
            unsharded = {id(each): _whole(each, each.local) for each in self._shards.parameters.values()}
        unsharded |= {id(buffer): self._shards.ranks.control.broadcast(buffer) for buffer in self.buffers()}
        return {
            key: unsharded.get(id(value), value) for key, value in self.state_dict(keep_vars=True).items()
        }

    def full_gradients(self) -> dict[str, Tensor | None]:
        """Whole gradients on the host of every rank; None for a frozen or unused parameter."""
        shards = self._shards.parameters
        present = self._meet("full_gradients", [shard.grad is not None for shard in shards.values()])
        gradients: dict[str, Tensor | None] = dict.fromkeys(shards)
        for (name, shard), by_rank in zip(shards.items(), zip(*present, strict=True), strict=True):
            if any(by_rank):
                local = torch.zeros_like(shard.local) if shard.grad is None else local_gradient(shard)
                with self._running():
                    gradients[name] = _whole(shard, local)
        return gradients

    def named_shards(self, kind: str) -> dict[str, nn.Parameter]:
        """The "floating" or "packed" parameters, or those of the floating ones that are an "adapter"."""
        if kind not in ("floating", "packed", "adapter"):
            raise RudaError(f'There is no kind of shard {kind!r}. Choose "floating", "packed" or "adapter".')
        return {
            name: shard
            for name, shard in self._shards.parameters.items()
            if (is_adapter(name) if kind == "adapter" else shard.is_floating_point() == (kind == "floating"))
        }

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Scale the gradients so that their norm over all ranks is at most `max_norm`; returns that norm."""
        parameters = list(self._shards.parameters.values())
        norm = GradientNorm(parameters, "clip_grad_norm_")
        ratio = norm.clipping(max_norm).to(self._compiler.loss_dtype)
        for gradient in map(local_gradient, parameters):
            if gradient is not None:
                self._shards.kernels.rescale(gradient, ratio)
        return norm.value.to(self._compiler.loss_dtype)

    def save(
        self,
        path: str | os.PathLike[str],
        optimizer: Optimizer | None = None,
        extra: Any = None,
        *,
        frozen: bool = True,
        wait: bool = True,
    ) -> PendingSave | None:
        """Write a checkpoint that loads on any mesh. It replaces the folder's last one whole, or not at all.

        `extra` is anything that JSON can hold, such as the position in the data. It may differ by rank.
        Without `frozen`, frozen parameters are left out, and `load` refuses a program in which they differ.

        Without `wait`, this returns once the state is copied to host memory, and threads write it. The
        result's `wait()` finishes that, as does the next `save` or `load`, or a normal exit.
        """
        self._meet_after_saves("save" if wait else "save with wait=False")
        save = begin_save(self._shards, Buffers(self), path, optimizer, extra, frozen)
        if not wait:
            return save_in_background(self._shards, save)
        complete_save(self._shards.ranks.control, save)
        return None

    def load(self, path: str | os.PathLike[str], optimizer: Optimizer | None = None) -> Any:
        """Restore what `save` wrote, and return its `extra`. A refused checkpoint changes nothing."""
        self._meet_after_saves("load")
        return load_checkpoint(self._shards, Buffers(self), path, optimizer)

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
        self._export(path, tokenizer, merge, dtype, with_weights=True)

    def try_save_pretrained(
        self,
        path: str | os.PathLike[str],
        *,
        tokenizer: Any = None,
        merge: bool = False,
        dtype: torch.dtype | None = None,
    ) -> int:
        """As `save_pretrained`, but its files of weights stay empty. Gives the bytes that they would take."""
        return self._export(path, tokenizer, merge, dtype, with_weights=False)

    def _export(self, path: Any, tokenizer: Any, merge: bool, dtype: Any, with_weights: bool) -> int:
        self._meet("save_pretrained")
        trainable = [name for name, shard in self._shards.parameters.items() if shard.requires_grad]

        def write(parameters: dict[str, Lazy]) -> int:
            buffers = {name: in_memory(buffer) for name, buffer in self.named_buffers()}
            with self._compiler.export(parameters | buffers, trainable) as export:
                return export.write(as_folder(path), tokenizer, merge, dtype, with_weights)

        return on_rank_0(self._shards, "save_pretrained", write)

    def _meet(self, action: str, message: Any = None) -> list[Any]:
        def check() -> tuple[None, Any]:
            self._compiler.copy.check()
            return None, message

        return self._shards.ranks.control.agree(action, check)[1]

    def _meet_after_saves(self, action: str) -> None:
        if any(self._meet(action, has_pending_save())):
            finish_pending_save(self._shards.ranks.control)

    @contextmanager
    def _running(self) -> Iterator[None]:
        # A caller's autocast must not reach the ATen calls of a program whose dtypes are already fixed.
        with (
            self._shards.ranks.control.guarding(),
            torch.autocast(self._shards.ranks.device.type, enabled=False),
        ):
            yield


def _whole(parameter: Any, shard: Tensor | None) -> Tensor:
    full: Tensor = parameter.cut.full(shard)
    return full.to("cpu", copy=True)
