"""Finds a model's expert layers, and records each as one operator."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ruda_compile import ops
from ruda_compile.ir.graph import Function, TensorSpec
from ruda_compile.ir.layout import Layout, Ownership
from ruda_compile.ir.sizes import symbol
from ruda_compile.ir.step import Input, Step
from ruda_compile.torch_private import own_parameters
from ruda_compile.tracing import trace_function
from ruda_compile.tracing.recorder import Recorder
from ruda_compile.tracing.shapes import SymbolicSizes

_PROJECTIONS = {"gate_up_proj", "up_proj", "down_proj"}


def expert_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that follow transformers' common interface for experts."""

    def qualifies(module: nn.Module) -> bool:
        names = {name.removesuffix("_bias") for name, _ in module.named_parameters()}
        return (
            hasattr(module, "_apply_gate") and hasattr(module, "has_gate") and set() < names <= _PROJECTIONS
        )

    return {name: module for name, module in model.named_modules() if qualifies(module)}


def expert_body(layer: Any) -> Callable[..., Tensor]:
    """The layer's computation on rows sorted by expert; see `ops.routed_experts`."""
    names = [name for name, value in own_parameters(layer).items() if value is not None]

    def experts(rows: Tensor, row_weights: Tensor, offsets: Tensor, *values: Tensor) -> Tensor:
        parameters = dict(zip(names, values, strict=True))

        def project(name: str, inputs: Tensor, bias_weights: Tensor) -> Tensor:
            matrix = parameters[name] if layer.is_transposed else parameters[name].transpose(1, 2)
            result: Tensor = ops.grouped_matmul(inputs, matrix, offsets)
            if not layer.has_bias:
                return result
            bias = parameters[f"{name}_bias"].unsqueeze(1)
            return result + ops.grouped_matmul(bias_weights.to(bias.dtype), bias, offsets)

        hidden = project("gate_up_proj" if layer.has_gate else "up_proj", rows, torch.ones_like(row_weights))
        hidden = layer._apply_gate(hidden) if layer.has_gate else layer.act_fn(hidden)
        # Weighting before the last, linear step joins the activation's kernel and spares saving the result.
        return project("down_proj", (hidden * row_weights).to(rows.dtype), row_weights)

    return experts


def stand_ins(model: nn.Module, layout: Layout, sizes: SymbolicSizes) -> dict[tuple[nn.Module, str], Any]:
    """What replaces a method, by module and method name, while the model is traced."""
    replaced = {}
    for name, layer in expert_layers(model).items():
        ownership = layout.bucket_named[name].ownership
        assert ownership is not None
        replaced[layer, "forward"] = _whole_layer(layer, ownership, sizes)
    return replaced


def _whole_layer(layer: nn.Module, ownership: Ownership, sizes: SymbolicSizes) -> Callable[..., Tensor]:
    def forward(
        hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, count_rows: bool = False
    ) -> Any:
        parameters = list(layer.parameters())
        specs = [sizes.spec(value) for value in (hidden_states, top_k_weights, *parameters)]
        body = trace_expert_body(layer, specs, sizes)
        results = ops.routed_experts(
            body, ownership, hidden_states, top_k_index.long(), top_k_weights, *parameters
        )
        return results if count_rows else results[0]

    return forward


def trace_expert_body(layer: nn.Module, specs: list[TensorSpec], sizes: SymbolicSizes) -> Function:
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
    return trace_function(expert_body(layer), inputs, names=names, sizes=sizes)


def capture_expert_layer(layer: nn.Module, layout: Layout, name: str, inputs: list[TensorSpec]) -> Step:
    """A step that is one expert layer on tokens, ids and weights, for a rank that only serves its experts."""
    sizes = SymbolicSizes({})
    infos = [layout.parameters[f"{name}.{key}"] for key, _ in layer.named_parameters()]
    body = trace_expert_body(layer, [inputs[0], inputs[2], *(info.spec for info in infos)], sizes)
    recorder = Recorder("forward", sizes, {}, keep_detach=True)
    feeds = [Input("batch", key) for key in ("tokens", "ids", "weights")]
    feeds += [Input("parameter", info.name) for info in infos]
    values = [recorder.example(spec) for spec in (*inputs, *(info.spec for info in infos))]
    for feed, value in zip(feeds, values, strict=True):
        recorder.add_input(feed.key, value, feed)
    with recorder.active():
        result, _, _ = ops.routed_experts(body, infos[0].ownership, *values)
    return Step(recorder.finish([result]), layout)
