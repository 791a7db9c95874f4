"""LayerDrop with one graph for all patterns: a dropped layer runs, and its input replaces its result."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, fx, nn

from ruda_compile.errors import UnsupportedError
from ruda_compile.support.patches import replaced
from ruda_compile.tracing.source import model_line, running_module
from ruda_compile.tracing.values import ValueReader


@contextmanager
def gated_layers(model: nn.Module, reader: ValueReader) -> Iterator[list[int]]:
    """In transformers' stacks, the draw decides on the layer that is called next. Gives the wrappers' ids."""
    stacks = [module for module in model.modules() if _drops_layers(module)]
    pending: list[Tensor] = []

    def takes_draw(happens: fx.Node) -> bool:
        if any(running_module() is stack for stack in stacks):
            pending[:] = [reader.feed(reader.add(torch.tensor, (happens,)), [])]
        return bool(pending)

    def gated(forward: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if not pending:
                return forward(*args, **kwargs)
            dropped, result = pending.pop(), forward(*args, **kwargs)
            given = args[0] if args else kwargs.get("hidden_states")
            first = result[0] if isinstance(result, tuple) else result
            if not (isinstance(given, Tensor) and isinstance(first, Tensor) and given.shape == first.shape):
                raise UnsupportedError(
                    f"The layer at {model_line()} cannot be dropped. Set `layerdrop` to 0."
                )
            kept = torch.where(dropped, given, first)
            return (kept, *result[1:]) if isinstance(result, tuple) else kept

        return call

    reader.takes_draw = takes_draw
    layers = {layer: gated(layer.forward) for stack in stacks for layer in _layers(stack)}
    with ExitStack() as patches:
        for layer, wrapper in layers.items():
            patches.enter_context(replaced(layer, "forward", wrapper))
        yield list(map(id, layers.values()))
    if pending:
        raise UnsupportedError(
            "The model draws for LayerDrop, but then calls no layer. Set `layerdrop` to 0."
        )


def droppable_layers(model: nn.Module) -> list[tuple[str, ...]]:
    """The names of each one's parameters."""
    layers = [layer for stack in model.modules() if _drops_layers(stack) for layer in _layers(stack)]
    names = {id(own): name for name, own in model.named_parameters()} if layers else {}
    return [tuple(names[id(own)] for own in layer.parameters()) for layer in layers]


def _layers(stack: nn.Module) -> list[nn.Module]:
    return [layer for own in stack.children() if isinstance(own, nn.ModuleList) for layer in own]


def _drops_layers(module: nn.Module) -> bool:
    if not type(module).__module__.startswith("transformers.") or not module.training:
        return False
    fields = vars(module)
    chance = fields.get("layerdrop", getattr(fields.get("config"), "__dict__", {}).get("layerdrop"))
    return bool(chance) and bool(_layers(module))
