"""Moves a model's weights into its program and back, so that no rank holds them twice, or stale."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ruda_compile.errors import RudaError
from ruda_compile.mesh import Mesh
from ruda_compile.program.program import Program
from ruda_compile.runtime.sharded_tensor import ShardedTensor, shard_like
from ruda_compile.support.allocator import trim_heap

_METADATA = {"numel", "nelement", "size", "dim", "element_size", "is_floating_point", "requires_grad_"}
_VALUES = {"data", "T", "mT", "H", "mH", "real"}


class _Lent(nn.Parameter):
    """Has a parameter's shape, dtype and `requires_grad`, and refuses to give values."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_attribute = function.__name__ in ("__get__", "__set__")
        if function.__self__.__name__ in _VALUES if is_attribute else function.__name__ not in _METADATA:
            raise RudaError(
                "This model's weights are sharded in the trainer's program, until train() returns or, with "
                "keep_sharded, for good. Use trainer.program, or the `model` that a callback is given, on "
                "every rank."
            )
        plain: Callable[..., Any] = nn.Parameter.__torch_function__
        return plain(function, types, args, kwargs or {})


class CompiledModel:
    """The user's model and its program. While the weights are lent, only the program has them."""

    def __init__(self, model: nn.Module, program: Program) -> None:
        self.model, self.program, self.is_lent = model, program, False
        self._parameters = dict(model.named_parameters())
        self._kinds = {name: type(each) for name, each in self._parameters.items()}

    @property
    def mesh(self) -> Mesh:
        """Also where the planner chose it."""
        return self.program._shards.ranks.mesh

    def stands_for(self, model: nn.Module) -> bool:
        """False once the model has gained or lost a parameter, as by a merge or a new adapter."""
        now = [(name, id(each)) for name, each in model.named_parameters()]
        return model is self.model and now == [(name, id(each)) for name, each in self._parameters.items()]

    def refresh(self) -> None:
        """Collective. The user may have written to the model since it got its weights back."""
        if not self.is_lent:
            self.program.load_state_dict(self.model.state_dict())

    def lend(self) -> None:
        if self.is_lent:
            return
        for each in self._parameters.values():
            each.data, each.grad = each.new_zeros(()).expand(each.shape), None
            each.__class__ = _Lent
        self.is_lent = True
        trim_heap()

    @torch.no_grad()
    def give_back(self) -> None:
        """Collective. One parameter at a time, to the device and the dtype that it had."""
        if not self.is_lent:
            return
        for name, each in self._parameters.items():
            sharded: Any = self.program.get_parameter(name)
            values = sharded.full_tensor().to(each.device, each.dtype)
            each.__class__ = self._kinds[name]
            each.data, each.requires_grad = values, sharded.requires_grad
        own = dict(self.program.named_buffers())
        for name, buffer in self.model.named_buffers():
            if name in own and own[name].shape == buffer.shape:
                buffer.copy_(own[name])
        self.is_lent = False

    def is_updated_by(self, optimizer: Optimizer) -> bool:
        known = {id(each) for each in self.program.parameters()}
        return all(id(each) in known for group in optimizer.param_groups for each in group["params"])

    def redirect(self, optimizer: Optimizer) -> None:
        """An optimizer of the model's parameters becomes one of the program's, and its state is sharded."""
        names = {id(each): name for name, each in self._parameters.items()}
        known = {id(each) for each in self.program.parameters()}
        for group in optimizer.param_groups:
            for index, old in enumerate(group["params"]):
                if id(old) not in known and id(old) not in names:
                    raise RudaError(
                        "The optimizer holds a tensor that is no parameter of the trainer's model, and so "
                        "would get no gradient. Make it from that model, or pass optimizer_cls_and_kwargs."
                    )
                new: Any = old if id(old) in known else self.program.get_parameter(names[id(old)])
                group["params"][index] = new
                if state := optimizer.state.pop(old, None):
                    optimizer.state[new] = {key: _sharded(new, value) for key, value in state.items()}


def _sharded(parameter: ShardedTensor, value: Any) -> Any:
    is_elementwise = isinstance(value, Tensor) and value.dim() and value.shape == parameter.shape
    return shard_like(parameter, value) if is_elementwise else value
