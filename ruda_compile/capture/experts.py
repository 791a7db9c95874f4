"""Finds a model's expert layers, and records each as one operator."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ruda_compile import ops
from ruda_compile.capture.expert_recipes import names_in, recipe_body
from ruda_compile.hf.adapters import parameters as adapters
from ruda_compile.hf.experts import expert_body, expert_layers, forms_in
from ruda_compile.ir.function import Function
from ruda_compile.ir.layout import Layout, Ownership
from ruda_compile.ir.sizes import Size, symbol
from ruda_compile.ir.specs import TensorSpec
from ruda_compile.ir.step import Input, Step
from ruda_compile.tracing import trace_function
from ruda_compile.tracing.recorder import Recorder
from ruda_compile.tracing.shapes import SymbolicSizes


def stand_ins(model: nn.Module, layout: Layout, sizes: SymbolicSizes) -> dict[tuple[nn.Module, str], Any]:
    """What replaces a method, by module and method name, while the model is traced."""
    replaced: dict[tuple[nn.Module, str], Any] = {
        (module, "forward"): partial(adapters.adapted_forward, module)
        for module in filter(adapters.is_parameter_wrapper, model.modules())
    }
    for form in forms_in(model):
        replaced |= form.stand_ins
    for name, layer in expert_layers(model).items():
        ownership = layout.bucket_named[name].ownership
        assert ownership is not None
        replaced[layer, "forward"] = _whole_layer(layer, ownership, sizes)
    return replaced


def _whole_layer(layer: nn.Module, ownership: Ownership, sizes: SymbolicSizes) -> Callable[..., Tensor]:
    def forward(
        hidden_states: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor | None = None,
        count_rows: bool = False,
    ) -> Any:
        if top_k_weights is None:
            top_k_weights = hidden_states.new_ones(top_k_index.shape)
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
    names = [name for name, _ in layer.named_parameters()]
    return _traced(expert_body(layer, variant), names, specs, specs[2].shape[0], sizes)


def recipe_function(recipe: str, specs: list[TensorSpec]) -> Function:
    roles = names_in(recipe)
    owned = sum(spec.shape[0] for spec in specs[2 : 2 + len(roles[0])])
    names = [name for role in roles for name in role]
    return _traced(recipe_body(recipe), names, specs, owned, SymbolicSizes({}))


def _traced(
    body: Callable[..., Tensor], names: list[str], specs: list[TensorSpec], owned: Size, sizes: SymbolicSizes
) -> Function:
    """`specs` are those of the layer's tokens, its routing weights and its parameters."""
    tokens, weights, *parameters = specs
    pairs = symbol("pairs")
    inputs = [
        TensorSpec((pairs, tokens.shape[1]), tokens.dtype),
        TensorSpec((pairs, 1), weights.dtype),
        TensorSpec((owned + 1,), torch.int64),
        *parameters,
    ]
    return trace_function(body, inputs, names=["rows", "row_weights", "offsets", *names], sizes=sizes)


def capture_expert_layer(
    layer: nn.Module, layout: Layout, name: str, variant: str, inputs: list[TensorSpec]
) -> Step:
    """A step that is one expert layer on tokens, ids and weights, for a rank that only serves its experts."""
    sizes = SymbolicSizes({})
    bucket = layout.bucket_named[name]
    is_loop = bucket.parameters[0].looped
    infos = (
        bucket.parameters if is_loop else [layout.parameters[key] for key, _ in layer.named_parameters(name)]
    )
    specs = [inputs[0], inputs[2], *(info.spec for info in infos)]
    body = recipe_function(variant, specs) if is_loop else _trace_body(layer, variant, specs, sizes)
    recorder = Recorder("forward", sizes, {}, keep_detach=True)
    feeds = [Input("batch", key) for key in ("tokens", "ids", "weights")]
    feeds += [Input("parameter", info.name) for info in infos]
    values = [recorder.example(spec) for spec in (*inputs, *(info.spec for info in infos))]
    for feed, value in zip(feeds, values, strict=True):
        recorder.add_input(feed.key, value, feed)
    with recorder.active():
        result, _, _ = ops.routed_experts(body, bucket.ownership, variant, *values)
    return Step(recorder.finish([result]), layout)
