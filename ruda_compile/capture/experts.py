"""Finds a model's expert layers, and records each as one operator."""

import json
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from ruda_compile import ops
from ruda_compile.capture import adapters
from ruda_compile.ir.graph import Function, TensorSpec
from ruda_compile.ir.layout import Layout, Ownership
from ruda_compile.ir.sizes import symbol
from ruda_compile.ir.step import Input, Step
from ruda_compile.torch_private import own_parameters
from ruda_compile.tracing import trace_function
from ruda_compile.tracing.recorder import Recorder
from ruda_compile.tracing.shapes import SymbolicSizes

PROJECTIONS = ("gate_up_proj", "up_proj", "down_proj")


def holds_experts(module: nn.Module) -> bool:
    """Whether it follows transformers' common interface for experts."""
    if not (hasattr(module, "_apply_gate") and hasattr(module, "has_gate")):
        return False
    names = [name for name, _ in module.named_parameters()]
    # A bias, or a part of a packed weight, has its projection's name and a suffix.
    return bool(names) and all(
        name in PROJECTIONS or name.rpartition("_")[0] in PROJECTIONS for name in names
    )


def expert_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Each includes the adapters that are wrapped around it."""
    layers: dict[nn.Module, tuple[str, nn.Module]] = {}
    for name, module in model.named_modules():
        if holds_experts(base := adapters.unwrapped(module)[0]):
            layers.setdefault(base, (name, module))
    return dict(layers.values())


def expert_body(layer: nn.Module, variant: str) -> Callable[..., Tensor]:
    """The layer's computation on rows sorted by expert; see `ops.routed_experts`."""
    base, wrappers = adapters.unwrapped(layer)
    updates = [adapters.Update(*update) for update in json.loads(variant or "[]")]

    def project(name: str, inputs: Tensor, offsets: Tensor, bias_weights: Tensor) -> Tensor:
        def through(rows: Tensor, matrix: Tensor) -> Tensor:
            matrix = matrix if base.is_transposed else matrix.transpose(1, 2)
            result: Tensor = ops.grouped_matmul(rows.to(matrix.dtype), matrix, offsets)
            return result

        result = through(inputs, getattr(base, name))
        for _, adapter, scale in (update for update in updates if update.parameter == name):
            wrapper = wrappers[name]
            pair = adapters.factors(wrapper, wrapper.lora_A[adapter].weight, wrapper.lora_B[adapter].weight)
            first, second = pair if base.is_transposed else pair[::-1]
            result = result + through(through(inputs, first) * scale, second).to(result.dtype)
        if not base.has_bias:
            return result
        bias = getattr(base, f"{name}_bias").unsqueeze(1)
        return result + ops.grouped_matmul(bias_weights.to(bias.dtype), bias, offsets)

    def experts(rows: Tensor, row_weights: Tensor, offsets: Tensor, *values: Tensor) -> Tensor:
        with ExitStack() as stack:
            for (name, _), value in zip(list(layer.named_parameters()), values, strict=True):
                path, _, key = name.rpartition(".")
                stack.enter_context(mock.patch.dict(own_parameters(layer.get_submodule(path)), {key: value}))
            first = "gate_up_proj" if base.has_gate else "up_proj"
            hidden = project(first, rows, offsets, torch.ones_like(row_weights))
            hidden = base._apply_gate(hidden) if base.has_gate else base.act_fn(hidden)
            if getattr(base, "has_post_expert_norm", False):
                # It has no parameters here, and so no use for the experts' ids.
                results = project("down_proj", hidden, offsets, torch.ones_like(row_weights))
                return (base._apply_post_expert_norm(results, None) * row_weights).to(rows.dtype)
            # Weighting before the last, linear step joins the activation's kernel and saves less.
            return project("down_proj", hidden * row_weights, offsets, row_weights).to(rows.dtype)

    return experts


def stand_ins(model: nn.Module, layout: Layout, sizes: SymbolicSizes) -> dict[tuple[nn.Module, str], Any]:
    """What replaces a method, by module and method name, while the model is traced."""
    replaced: dict[tuple[nn.Module, str], Any] = {
        (module, "forward"): partial(adapters.adapted_forward, module)
        for module in filter(adapters.is_parameter_wrapper, model.modules())
    }
    for name, layer in expert_layers(model).items():
        ownership = layout.bucket_named[name].ownership
        assert ownership is not None
        replaced[layer, "forward"] = _whole_layer(layer, ownership, sizes)
    return replaced


def _whole_layer(layer: nn.Module, ownership: Ownership, sizes: SymbolicSizes) -> Callable[..., Tensor]:
    def forward(
        hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, count_rows: bool = False
    ) -> Any:
        # Exchanged rows have one width on every rank, even if the batch supplies them.
        for part in (hidden_states, top_k_index, top_k_weights):
            int(part.shape[1])
        parameters, wrappers = list(layer.parameters()), adapters.unwrapped(layer)[1].values()
        updates = [update for wrapper in wrappers for update in adapters.updates_of(wrapper)]
        variant = json.dumps(updates) if updates else ""
        specs = [sizes.spec(value) for value in (hidden_states, top_k_weights, *parameters)]
        body = _trace_body(layer, variant, specs, sizes)
        results = ops.routed_experts(
            body, ownership, variant, hidden_states, top_k_index.long(), top_k_weights, *parameters
        )
        return results if count_rows else results[0]

    return forward


def _trace_body(layer: nn.Module, variant: str, specs: list[TensorSpec], sizes: SymbolicSizes) -> Function:
    """`specs` are those of the layer's tokens, its routing weights and its parameters."""
    tokens, weights, *parameters = specs
    pairs = symbol("pairs")
    inputs = [
        TensorSpec((pairs, tokens.shape[1]), tokens.dtype),
        TensorSpec((pairs, 1), weights.dtype),
        TensorSpec((parameters[0].shape[0] + 1,), torch.int64),
        *parameters,
    ]
    names = ["rows", "row_weights", "offsets", *(name for name, _ in layer.named_parameters())]
    return trace_function(expert_body(layer, variant), inputs, names=names, sizes=sizes)


def capture_expert_layer(
    layer: nn.Module, layout: Layout, name: str, variant: str, inputs: list[TensorSpec]
) -> Step:
    """A step that is one expert layer on tokens, ids and weights, for a rank that only serves its experts."""
    sizes = SymbolicSizes({})
    infos = [layout.parameters[f"{name}.{key}"] for key, _ in layer.named_parameters()]
    body = _trace_body(layer, variant, [inputs[0], inputs[2], *(info.spec for info in infos)], sizes)
    recorder = Recorder("forward", sizes, {}, keep_detach=True)
    feeds = [Input("batch", key) for key in ("tokens", "ids", "weights")]
    feeds += [Input("parameter", info.name) for info in infos]
    values = [recorder.example(spec) for spec in (*inputs, *(info.spec for info in infos))]
    for feed, value in zip(feeds, values, strict=True):
        recorder.add_input(feed.key, value, feed)
    with recorder.active():
        result, _, _ = ops.routed_experts(body, infos[0].ownership, variant, *values)
    return Step(recorder.finish([result]), layout)
