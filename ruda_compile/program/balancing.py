"""Balances the load on experts with no loss term, by moving each layer's correction bias."""

import math

from torch import Tensor, nn

from ruda_compile.distributed.control import on_every_rank
from ruda_compile.errors import MeshError, RudaError
from ruda_compile.nn import RoutedExperts
from ruda_compile.program.program import Program


def update_correction_bias(model: nn.Module, rate: float = 1e-3) -> dict[str, Tensor]:
    """Lower by `rate` the bias of each expert that was selected more than its layer's mean, and raise it for
    those below. Returns each layer's selections since the last update, and starts counting again.

    `model` is an eager module, or a `Program`: then the call is collective, and counts over all ranks.
    """
    if not isinstance(model, Program):
        loads = _take_counts(model, _biased_layers(model, rate))
        for name, load in loads.items():
            bias = model.get_parameter(_member(name, "correction_bias"))
            bias.data += rate * _direction(load)
        return loads
    shards = model._shards
    names, rates = shards.ranks.control.agree(
        "update_correction_bias", lambda: (_biased_layers(model._compiler.model, rate), rate)
    )
    if len(set(rates)) > 1:
        raise on_every_rank(MeshError(f"The ranks were given the rates {rates}. Give all the same."))
    loads = _take_counts(model, names)
    for name, load in loads.items():
        bias = shards.parameters[_member(name, "correction_bias")]
        bias.local += rate * bias.cut.own_part(_direction(load))
    return loads


def _biased_layers(model: nn.Module, rate: float) -> list[str]:
    if not (isinstance(rate, int | float) and 0 <= rate < math.inf):
        raise RudaError(f"rate is {rate!r}. Give a finite number of 0 or more.")
    names = [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, RoutedExperts) and layer.correction_bias is not None
    ]
    if not names:
        raise RudaError("The model has no correction bias. Build RoutedExperts with correction_bias=True.")
    return names


def _take_counts(model: nn.Module, names: list[str]) -> dict[str, Tensor]:
    taken = {}
    for name in names:
        counts = model.get_buffer(_member(name, "selection_counts"))
        taken[name] = counts.clone()
        counts.zero_()
    return taken


def _direction(load: Tensor) -> Tensor:
    """In integers, so that a load equal to the mean is seen as such."""
    return (load.sum() - load * len(load)).sign()


def _member(module: str, name: str) -> str:
    return f"{module}.{name}".lstrip(".")
