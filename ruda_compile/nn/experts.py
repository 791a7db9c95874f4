"""A routed expert layer."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ruda_compile.errors import RudaError
from ruda_compile.nn.routing import Routing, expert_loads


class RoutingDetails(NamedTuple):
    """One routing pass over T tokens.

    `sent_rows` and `received_rows` count (token, expert) pairs, with one entry for each rank that the
    layer's experts are spread over. In eager PyTorch that is one entry.
    """

    output: Tensor
    router_logits: Tensor
    selected_experts: Tensor
    sent_rows: Tensor
    received_rows: Tensor


class Router(nn.Linear):
    """A linear layer that computes in the dtype of its input."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, self.weight.to(input.dtype))


class Experts(nn.Module):
    """Expert e computes down_e(silu(gate_e x) * up_e x). `gate_up_proj[e]` holds gate_e above up_e."""

    # With `_apply_gate`, these make up transformers' common interface for experts.
    has_gate, has_bias, is_transposed = True, False, False

    def __init__(self, hidden_size: int, intermediate_size: int, num_experts: int) -> None:
        super().__init__()
        self.num_experts = num_experts
        self.gate_up_proj = nn.Parameter(torch.empty(num_experts, 2 * intermediate_size, hidden_size))
        self.down_proj = nn.Parameter(torch.empty(num_experts, hidden_size, intermediate_size))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for matrices in (self.gate_up_proj, self.down_proj):
            bound = matrices.shape[2] ** -0.5
            nn.init.uniform_(matrices, -bound, bound)

    def forward(self, tokens: Tensor, selected: Tensor, weights: Tensor, count_rows: bool = False) -> Any:
        """Each token's weighted sum over its experts; with `count_rows`, the rows sent and received too."""
        output = torch.zeros_like(tokens, dtype=torch.promote_types(tokens.dtype, weights.dtype))
        for expert, (gate_up, down) in enumerate(zip(self.gate_up_proj, self.down_proj, strict=True)):
            rows, slots = torch.where(selected == expert)
            result = self._apply_gate(tokens[rows] @ gate_up.T) @ down.T
            output = output.index_add(0, rows, result * weights[rows, slots, None])
        output, pairs = output.to(tokens.dtype), selected.new_full((1,), selected.numel())
        return (output, pairs, pairs) if count_rows else output

    def _apply_gate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return functional.silu(gate) * up


class RoutedExperts(nn.Module):
    """Sends each token of [..., hidden_size] to its experts. It adds no residual and drops no token.

    A `correction_bias` shifts the scores of sigmoid selection, never the weights. It gets no gradient: in
    training mode the layer counts its selections, and `ruda_compile.update_correction_bias` moves the bias
    against them. `router_input_dtype` is the dtype that the router computes in.
    """

    # Compiling leaves these parameters as they are stored, whatever the precision.
    exact_parameters = ("correction_bias",)
    correction_bias: nn.Parameter | None
    selection_counts: Tensor | None

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        routing: Routing,
        *,
        correction_bias: bool = False,
        router_input_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if min(hidden_size, intermediate_size, num_experts) < 1:
            raise RudaError(
                f"An expert layer cannot have {num_experts} experts of {hidden_size} x {intermediate_size}. "
                "Give sizes of 1 or more."
            )
        routing.check(num_experts)
        if correction_bias and routing.selection == "softmax":
            raise RudaError('A correction bias needs selection="sigmoid". Choose it, or leave the bias out.')
        self.num_experts, self.routing, self.router_input_dtype = num_experts, routing, router_input_dtype
        self.router: nn.Module = Router(hidden_size, num_experts, bias=False)
        self.experts: nn.Module = Experts(hidden_size, intermediate_size, num_experts)
        bias = nn.Parameter(torch.zeros(num_experts, dtype=torch.float32), requires_grad=False)
        counts = torch.zeros(num_experts, dtype=torch.int64)
        self.register_parameter("correction_bias", bias if correction_bias else None)
        self.register_buffer("selection_counts", counts if correction_bias else None, persistent=False)

    def reset_parameters(self) -> None:
        for state in (self.correction_bias, self.selection_counts):
            if state is not None:
                nn.init.zeros_(state)

    def forward(self, hidden: Tensor, valid: Tensor | None = None) -> Tensor:
        """Tokens that are not `valid` [...] are routed like the others, but not counted."""
        return self.detailed(hidden, valid).output

    def detailed(self, hidden: Tensor, valid: Tensor | None = None) -> RoutingDetails:
        tokens = hidden.reshape(-1, hidden.shape[-1])
        logits = self.router(tokens.to(self.router_input_dtype or tokens.dtype))
        selected = self.routing.select(logits, self.correction_bias)
        if self.training and self.selection_counts is not None:
            self.selection_counts.add_(expert_loads(selected, self.num_experts, valid))
        weights = self.routing.weigh(logits, selected)
        output, sent, received = self.experts(tokens, selected, weights, count_rows=True)
        return RoutingDetails(output.reshape(hidden.shape), logits, selected, sent, received)
