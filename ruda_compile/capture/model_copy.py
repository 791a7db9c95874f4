"""The copy of the user's model that is traced, and that a program stands for."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ruda_compile.capture.following import Follower
from ruda_compile.capture.outside import Knowledge
from ruda_compile.capture.skeleton import copier_of
from ruda_compile.errors import UnsupportedError
from ruda_compile.support.torch_private import own_buffers, own_parameters
from ruda_compile.tracing.recorder import as_input


class ModelCopy:
    """Its parameters are on the meta device until it adopts a program's."""

    def __init__(self, source: nn.Module, precision: str, original: nn.Module | None = None) -> None:
        """`original` is the user's model, if `source` is a copy of it in the form that its weights have."""
        original = source if original is None else original
        copier = copier_of(source, precision)
        copier.count_as_copy_of(original, source)
        self.model: nn.Module = copier.copy_of(source)
        trained = ((name, each) for name, each in source.named_parameters() if each.requires_grad)
        self.known = Knowledge(
            left_behind=WeakKeyDictionary({each.untyped_storage(): name for name, each in trained})
        )
        self._follower = Follower(original, copier, self.known.written)
        self.updated_buffers = self._follower.updated
        self._weightless = self._parameters = dict(self.model.named_parameters())
        self._places = self._present_places()

    def adopt(self, parameters: Mapping[str, Any], device: torch.device) -> None:
        self._put({id(old): as_input(parameters[name], name) for name, old in self._weightless.items()})
        self._put({id(old): as_input(old.to(device), name) for name, old in self.model.named_buffers()})
        self._parameters, self._places = dict(parameters), self._present_places()

    @contextmanager
    def weightless(self) -> Iterator[nn.Module]:
        pairs = [(self._parameters[name], stand_in) for name, stand_in in self._weightless.items()]
        self._put({id(own): stand_in.requires_grad_(own.requires_grad) for own, stand_in in pairs})
        try:
            yield self.model
        finally:
            self._put({id(stand_in): own for own, stand_in in pairs})

    def follow(self) -> list[str]:
        """Take over what the user has changed on the source. Returns what cannot be."""
        return self._follower.follow(self._parameters)

    def check(self) -> None:
        """`follow`, and refuse the changes that shards cannot."""
        if faults := self.follow():
            raise UnsupportedError(faults[0])
        if (places := self._present_places()) != self._places:
            name = min(name for name, _ in places.items() ^ self._places.items())
            raise UnsupportedError(
                f"{name} was replaced, added or removed after compiling, and a program's shards are fixed. "
                "Write new values into it with copy_, or change the model and compile it again."
            )

    def _present_places(self) -> dict[str, int]:
        return {name: id(each) for name, each in self.model.named_parameters(remove_duplicate=False)}

    def _put(self, replacements: Mapping[int, Tensor]) -> None:
        for module in self.model.modules():
            for table in (own_parameters(module), own_buffers(module)):
                table.update(
                    {key: replacements[id(old)] for key, old in table.items() if id(old) in replacements}
                )
