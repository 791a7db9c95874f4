"""Makes a program an `nn.Module` with the model's submodules and attributes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ruda_compile.compiler.compiler import Compiler
from ruda_compile.errors import RudaError
from ruda_compile.runtime.sharded_tensor import ShardedTensor
from ruda_compile.runtime.shards import Shards
from ruda_compile.support.torch_private import MODULE_TABLES

IN_DDP = (
    "A program cannot be wrapped in DistributedDataParallel: it is sharded, and reduces its own gradients. "
    "Call it directly and not through accelerate's prepare, or give the model to ruda_compile.Trainer."
)


class ShardedModule(nn.Module):
    """Its submodules and attributes are those of the compiler's copy of the model, which each trace runs."""

    _compiler: Compiler
    _shards: Shards

    def __init__(self, compiler: Compiler, shards: Shards) -> None:
        vars(self).update(vars(nn.Module()), _compiler=compiler, _shards=shards)
        compiler.copy.adopt(shards.parameters, shards.ranks.device)
        vars(self).update({name: vars(compiler.model)[name] for name in MODULE_TABLES})
        del vars(self)["training"]

    def __getattr__(self, name: str) -> Any:
        if name == "_ddp_params_and_buffers_to_ignore":  # the first thing that DDP asks of a module
            raise RudaError(IN_DDP)
        if name.startswith("__") or "_compiler" not in vars(self):
            raise AttributeError(name)
        return getattr(self._compiler.model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        model = self._compiler.model
        if name in vars(self) or (hasattr(type(self), name) and name not in vars(model)):
            vars(self)[name] = value
        else:
            # An earlier change to the user's model must not overwrite this one later.
            self._compiler.copy.follow()
            setattr(model, name, value)

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise RudaError(
            "A program cannot be copied or pickled, because it holds one rank's part of the model. Use "
            "program.save, or load program.full_state_dict() into a copy of the model."
        )

    @property
    def device(self) -> torch.device:
        """Of this rank's shards. A batch may be there or on the host."""
        return self._shards.ranks.device

    def train(self, mode: bool = True) -> Any:
        self._compiler.copy.follow()
        self._compiler.model.train(mode)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The model's, with a `ShardedTensor` for each parameter."""
        return self._compiler.model.state_dict(*args, **kwargs)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Collective. Each tensor is either whole, or this rank's own shard."""
        control = self._shards.ranks.control

        def check() -> tuple[None, None]:
            self._compiler.copy.check()
            if assign:
                raise RudaError("A program's shards stay where they are. Load without assign=True.")
            for cut in (each.cut for each in state_dict.values() if isinstance(each, ShardedTensor)):
                if (cut.world, cut.rank) != (control.world, control.rank):
                    raise cut.foreign()
            return None, None

        control.agree("load_state_dict", check)
        return self._compiler.model.load_state_dict(state_dict, strict)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        for dtype in {each.dtype for each in self._shards.parameters.values()}:
            probe = torch.empty(0, dtype=dtype, device=self._shards.ranks.device)
            if fn(probe) is not probe:
                raise RudaError(
                    "A program's shards keep their dtype and device. Choose them with compile's `precision` "
                    "and `target`."
                )
        return self
