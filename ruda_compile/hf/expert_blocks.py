"""Blocks that route to stacked experts without transformers' common interface.

A block is taken for one of these forms if it has the form's parts, and a miniature of it gives the same
results and gradients both ways.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ruda_compile.hf.adapters.parameters import unwrapped
from ruda_compile.hf.bare import Bare, rebuilt
from ruda_compile.support.patches import replaced
from ruda_compile.support.torch_private import FORWARD_HOOK_TABLES, pytree

StandIns = dict[tuple[nn.Module, str], Callable[..., Any]]

_SMALLEST_SHRUNK = 16
_verdicts: dict[Any, bool] = {}


class Form(NamedTuple):
    """With the `stand_ins`, the block calls each of its `layers` on tokens, ids and perhaps weights."""

    layers: list[nn.Module]
    stand_ins: StandIns


def form_of(block: nn.Module, as_experts: Callable[[nn.Module], Callable[..., Tensor]]) -> Form | None:
    """`as_experts` gives a layer's forward as the compiler would compute it."""
    if (form := _guess(block)) is None or any("forward" in vars(module) for module in block.modules()):
        return None
    key = tuple((type(own), *(each.shape for each in own.parameters(False))) for own in block.modules())
    if key not in _verdicts:
        _verdicts[key] = _behaves_so(_miniature(block, len(next(form.layers[0].parameters()))), as_experts)
    return form if _verdicts[key] else None


def _guess(block: Any) -> Form | None:
    children = dict(block.named_children())
    if (router := children.get("router")) is None:
        return None
    if _stacks_of(children.get("experts")) == {"gate_up_proj", "down_proj"} and "shared_expert" in children:
        is_common = hasattr(unwrapped(block.experts)[0], "_apply_gate")
        return (
            None if is_common else Form([block.experts], {(block, "forward"): partial(_weigh_inputs, block)})
        )
    layers = [child for child in children.values() if _stacks_of(child) == {"weight"}]
    return Form(layers, {(router, "forward"): partial(_leave_unsorted, router)}) if layers else None


def _stacks_of(layer: nn.Module | None) -> set[str]:
    parameters = dict(unwrapped(layer)[0].named_parameters()) if layer is not None else {}
    return set(parameters) if all(own.dim() == 3 for own in parameters.values()) else set()


def _weigh_inputs(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """Llama 4 runs every expert on every token, scaled by a score that is 0 for all but the chosen."""
    tokens = hidden_states.reshape(-1, hidden_states.shape[-1])
    scores, logits = block.router(tokens)
    ids = logits.topk(block.top_k).indices
    return block.shared_expert(tokens) + block.experts(tokens, ids, scores.gather(1, ids)), logits


def _leave_unsorted(router: Any, hidden_states: Tensor) -> tuple[Tensor, ...]:
    """JetMoE sorts the (token, expert) pairs, and counts each expert's. Here each pair has its id instead."""
    logits = router.layer(hidden_states).float()
    best, ids = logits.topk(router.top_k, 1)
    pairs = torch.arange(ids.numel())
    return (
        pairs,
        pairs // router.top_k,
        best.softmax(1).type_as(hidden_states).flatten(),
        ids.view(-1, 1),
        logits,
    )


def _miniature(block: nn.Module, experts: int) -> nn.Module:
    """With random weights. A width that is twice another stays so."""
    bare, generator, small = Bare(block).model, torch.Generator().manual_seed(0), dict[int, int]()
    for size in sorted({size for own in bare.parameters() for size in own.shape} - {experts}):
        if size >= _SMALLEST_SHRUNK:
            small[size] = 2 * small[size // 2] if size / 2 in small else 6 + 4 * len(small)
    halves = {size // 2: own // 2 for size, own in small.items() if size // 2 != experts} | small

    def drawn(tensor: Tensor) -> Tensor:
        values = torch.randn(
            [small.get(size, size) for size in tensor.shape], generator=generator, device="cpu"
        )
        return nn.Parameter(values / 2)

    twin = rebuilt(bare, drawn, lambda same, _: same).eval()
    for fields in map(vars, twin.modules()):
        fields |= {
            key: halves.get(own, own) for key, own in fields.items() if type(own) is int and key != "top_k"
        }
        fields |= {table: {} for table in FORWARD_HOOK_TABLES}
    return twin


def _behaves_so(block: Any, as_experts: Callable[[nn.Module], Callable[..., Tensor]]) -> bool:
    def outcome() -> list[Tensor]:
        width = next(block.router.parameters()).shape[-1]
        tokens = torch.randn(2, 5, width, generator=torch.Generator().manual_seed(0))
        if hasattr(block, "reduce"):  # around an attention
            queries, logits, routing = block.map(tokens)
            results = [block.reduce(queries.sin(), routing), logits]
        else:
            results = pytree.tree_leaves(block(tokens))
        loss = torch.stack([own.sin().sum() for own in results]).sum()
        return [*results, *torch.autograd.grad(loss, list(block.parameters()))]

    try:
        with torch.device("cpu"), torch.inference_mode(False), torch.enable_grad(), ExitStack() as stack:
            expected, form = outcome(), _guess(block)
            assert form is not None
            layers = {(layer, "forward"): as_experts(layer) for layer in form.layers}
            for (module, method), stand_in in (form.stand_ins | layers).items():
                stack.enter_context(replaced(module, method, stand_in))
            torch.testing.assert_close(outcome(), expected, rtol=1e-3, atol=1e-3)
    except Exception:  # it is another kind of block, and is traced as it is
        return False
    return True
