"""Runs a model's own initialisation on one tensor at a time, each from a seed that follows from its name."""

import hashlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ruda_compile.errors import UnsupportedError
from ruda_compile.hf.bare import is_adapted, is_pretrained, like, table_of
from ruda_compile.hf.peft_settings import configs_of
from ruda_compile.storage.lazy import Lazy, in_memory, made_whole
from ruda_compile.support.patches import replaced_items

Step = Callable[[], object]


class NoInitialiserError(UnsupportedError):
    """Nothing that can be called gives the tensor its values."""


def initial_values(root: nn.Module, name: str, seed: int) -> Lazy:
    """`root` is wholly on the meta device, where the initialisers' work on other tensors costs nothing."""
    table, key = table_of(root, name)
    return made_whole({name: table[key]}, lambda: {name: _initialised(root, name, seed)})[name]


@contextmanager
def seeded(seed: int, name: str) -> Iterator[None]:
    """Draws the same numbers on every rank, and leaves the caller's generator alone."""
    own_seed = int.from_bytes(hashlib.sha256(f"{seed} {name}".encode()).digest()[:7], "little")
    with torch.random.fork_rng([]), torch.no_grad(), torch.device("cpu"):
        torch.default_generator.manual_seed(own_seed)
        yield


def _initialised(root: nn.Module, name: str, seed: int) -> Tensor:
    parts = name.split(".")[:-1]
    lineage = [root.get_submodule(".".join(parts[:depth])) for depth in range(len(parts), -1, -1)]
    table, key = table_of(root, name)
    floating = table[key].is_floating_point() or table[key].is_complex()

    def attempt(steps: list[Step], blank: float) -> Tensor:
        dtype = torch.promote_types(table[key].dtype, torch.float32) if floating else table[key].dtype
        with seeded(seed, name), replaced_items(table):
            table[key] = like(table[key], torch.full(table[key].shape, blank, dtype=dtype))
            for step in steps:
                step()
            values: Tensor = table[key].detach()
            return values

    for steps in _recipes(lineage, name):
        try:
            values = attempt(steps, torch.nan if floating else 0)
            # What the steps leave out stays NaN, or in integers shows what was there before.
            if not has_nan(values) if floating else torch.equal(values, attempt(steps, 1)):
                return values
        except Exception as error:
            raise NoInitialiserError(
                f"{name} has no values, and initialising it alone failed: {type(error).__name__}: {error}. "
                "Give it values before compiling."
            ) from error
    raise NoInitialiserError(
        f"{name} has no values, and nothing initialises it. Set it in a reset_parameters() method of "
        f"{type(lineage[0]).__name__}, or give it values before compiling."
    )


def has_nan(values: Tensor) -> bool:
    return any(chunk.isnan().any() for chunk in in_memory(values).chunks())


def _recipes(lineage: list[Any], name: str) -> Iterator[list[Step]]:
    """`lineage` runs from the tensor's owner up to the root, which is the order of their constructors."""
    if (adapted := next(filter(is_adapted, lineage), None)) is not None:
        ((adapter, config),) = configs_of(lineage[-1], name).items()
        yield [
            *_resets(lineage[:1]),
            partial(adapted.reset_lora_parameters, adapter, config.init_lora_weights),
        ]
        return
    setters: list[Step] = []
    for depth, module in enumerate(lineage):
        # As in transformers, the nearest model around a module initialises it.
        models = (each for each in lineage[depth:] if _takes(each, "_init_weights", module))
        if (model := next(models, None)) is not None:
            setters.append(partial(model._init_weights, module))
        if not is_pretrained(module) and _takes(module, "init_weights"):
            setters.append(module.init_weights)
    if is_pretrained(lineage[-1]):
        yield setters  # nearly always enough, and the resets would double the time
    yield [*_resets(lineage), *setters]


def _resets(modules: list[Any]) -> list[Step]:
    methods = ("reset_parameters", "_reset_parameters")
    return [getattr(module, method) for module in modules for method in methods if _takes(module, method)]


def _takes(module: nn.Module, method: str, *arguments: object) -> bool:
    try:
        inspect.signature(getattr(type(module), method)).bind(module, *arguments)
    except (AttributeError, TypeError):
        return False
    return True
