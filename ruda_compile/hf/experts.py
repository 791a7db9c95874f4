"""Expert layers with stacked weights, as transformers has them: how to find them, and what they compute."""

import json
from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from ruda_compile import ops
from ruda_compile.hf.adapters import parameters
from ruda_compile.hf.expert_blocks import Form, form_of
from ruda_compile.ir.layout import Ownership
from ruda_compile.support.patches import replaced_items
from ruda_compile.support.torch_private import own_parameters

PROJECTIONS = ("gate_up_proj", "up_proj", "down_proj")
_NORM = "post_expert_norm."


def holds_experts(module: nn.Module) -> bool:
    """Whether it follows transformers' common interface for experts."""
    if not (hasattr(module, "_apply_gate") and hasattr(module, "has_gate")):
        return False
    # A norm after the experts belongs to them if each has its own weights.
    counts = {own.shape[:1] if own.dim() > 1 else None for own in module.parameters()}
    names = [
        name for name, _ in module.named_parameters() if not (name.startswith(_NORM) and len(counts) == 1)
    ]
    # A bias, or a part of a packed weight, has its projection's name and a suffix.
    return bool(names) and all(
        name in PROJECTIONS or name.rpartition("_")[0] in PROJECTIONS for name in names
    )


def forms_in(model: nn.Module) -> list[Form]:
    return list(filter(None, (form_of(module, _as_experts) for module in model.modules())))


def _as_experts(layer: nn.Module) -> Callable[..., Tensor]:
    def forward(tokens: Tensor, ids: Tensor, weights: Tensor | None = None) -> Tensor:
        body, stacks = expert_body(layer, ""), list(layer.parameters())
        weights = tokens.new_ones(ids.shape) if weights is None else weights
        owner = Ownership.even(len(stacks[0]), 1)
        result: Tensor = ops.routed_experts(
            lambda *args: [body(*args)], owner, "", tokens, ids, weights, *stacks
        )[0]
        return result

    return forward


def expert_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Each includes the adapters that are wrapped around it."""
    layers: dict[nn.Module, tuple[str, nn.Module]] = {}
    others = {layer for form in forms_in(model) for layer in form.layers}
    for name, module in model.named_modules():
        if holds_experts(base := parameters.unwrapped(module)[0]) or module in others:
            layers.setdefault(base, (name, module))
    return dict(layers.values())


def expert_body(layer: nn.Module, variant: str) -> Callable[..., Tensor]:
    """The layer's computation on rows sorted by expert; see `ops.routed_experts`."""
    base, wrappers = parameters.unwrapped(layer)
    updates = [parameters.Update(*update) for update in json.loads(variant or "[]")]
    is_common, is_one_matrix = hasattr(base, "_apply_gate"), "weight" in own_parameters(base)
    is_transposed = base.is_transposed if is_common else not is_one_matrix

    def project(name: str, inputs: Tensor, offsets: Tensor, bias_weights: Tensor) -> Tensor:
        def through(rows: Tensor, matrix: Tensor) -> Tensor:
            matrix = matrix if is_transposed else matrix.transpose(1, 2)
            result: Tensor = ops.grouped_matmul(rows.to(matrix.dtype), matrix, offsets)
            return result

        result = through(inputs, getattr(base, name))
        for _, adapter, scale in (update for update in updates if update.parameter == name):
            wrapper = wrappers[name]
            pair = parameters.factors(wrapper, wrapper.lora_A[adapter].weight, wrapper.lora_B[adapter].weight)
            first, second = pair if is_transposed else pair[::-1]
            result = result + through(through(inputs, first) * scale, second).to(result.dtype)
        if not (is_common and base.has_bias):
            return result
        bias = getattr(base, f"{name}_bias").unsqueeze(1)
        return result + ops.grouped_matmul(bias_weights.to(bias.dtype), bias, offsets)

    def experts(rows: Tensor, row_weights: Tensor, offsets: Tensor, *values: Tensor) -> Tensor:
        with ExitStack() as stack:
            for (name, _), value in zip(list(layer.named_parameters()), values, strict=True):
                path, _, key = name.rpartition(".")
                stack.enter_context(replaced_items(own_parameters(layer.get_submodule(path)), {key: value}))
            # These two are the layers of `expert_blocks`.
            if is_one_matrix:
                return (project("weight", rows, offsets, row_weights) * row_weights).to(rows.dtype)
            if not is_common:
                gate, up = project("gate_up_proj", rows * row_weights, offsets, row_weights).chunk(2, -1)
                return project("down_proj", up * base.act_fn(gate), offsets, row_weights).to(rows.dtype)
            first = "gate_up_proj" if base.has_gate else "up_proj"
            hidden = project(first, rows, offsets, torch.ones_like(row_weights))
            hidden = base._apply_gate(hidden) if base.has_gate else base.act_fn(hidden)
            if getattr(base, "has_post_expert_norm", False):
                ids = (torch.arange(rows.shape[0])[:, None] >= offsets[1:]).sum(1)
                results = project("down_proj", hidden, offsets, torch.ones_like(row_weights))
                return (base._apply_post_expert_norm(results, ids) * row_weights).to(rows.dtype)
            # Weighting before the last, linear step joins the activation's kernel and saves less.
            return project("down_proj", hidden * row_weights, offsets, row_weights).to(rows.dtype)

    return experts
