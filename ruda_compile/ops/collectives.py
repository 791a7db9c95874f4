"""The collective operators. `runtime.micro_batch.MicroBatch` implements them."""

from typing import Any, NoReturn

from torch import Tensor

from ruda_compile.errors import GraphError
from ruda_compile.ir.sizes import symbol
from ruda_compile.ops.base import Op, effect

# Sizes that belong to one call of an expert layer: its tokens, and what `all_to_all_counts` gives.
ROUTING_SYMBOLS = ("tokens", "sent", "received", "pairs")


class Handle:
    """Stands for a value that is not a tensor while a graph is recorded."""


def needs_ranks() -> NoReturn:
    raise GraphError("A collective cannot run in one process. Run this graph through a compiled Program.")


@effect
def gather(bucket: str) -> Any:
    """Start gathering a bucket's parameters."""
    needs_ranks()


@effect
def reduce_scatter(bucket: str, names: list[str], gradients: list[Tensor]) -> Any:
    """Start summing unsharded gradients over the ranks, each rank getting its shard to add to `.grad`."""
    needs_ranks()


@effect
def reduce_rows(bucket: str, names: list[str], rows: Tensor, ids: Tensor, skipped_id: int) -> Any:
    """`reduce_scatter` of one table's gradient, given as the `rows` to add at `ids`."""
    needs_ranks()


@effect
def wait(pending: Any) -> Any:
    """Finish a collective and give its result."""
    needs_ranks()


@effect
def all_to_all_counts(counts: Tensor, variant: str) -> tuple[Any, int, int, int]:
    """Tell each expert rank how many tokens and pairs it will get, from `counts` [degree, 2].

    Returns the plan of the layer's all-to-alls, and the tokens sent, tokens received and pairs received.
    `variant` is that of `routed_experts`.
    """
    needs_ranks()


@all_to_all_counts.shape
def _(counts: Tensor, variant: str) -> tuple[Any, ...]:
    return Handle(), *map(symbol, ROUTING_SYMBOLS[1:])


@Op
def received_pairs(plan: Any, counts: Tensor) -> Tensor:
    """[degree]: the pairs that each expert rank announced, in answer to this rank's `counts`."""
    needs_ranks()


@received_pairs.shape
def _(plan: object, counts: Tensor) -> Tensor:
    return counts.new_empty(counts.shape[0])


@effect
def all_to_all(rows: Tensor, plan: Any, phase: str, result_rows: int) -> Tensor:
    """Exchange rows over the expert axis. `phase` is "dispatch" or "return", or the gradient of one."""
    needs_ranks()


@all_to_all.shape
def _(rows: Tensor, plan: object, phase: str, result_rows: int) -> Tensor:
    return rows.new_empty(result_rows, rows.shape[1])


@all_to_all.gradient
def _(args: tuple[Any, ...], results: object, gradient: Tensor) -> dict[int, Tensor]:
    rows, plan, phase, _ = args
    return {0: all_to_all(gradient, plan, f"{phase} gradient", rows.shape[0])}


@effect
def start_all_to_all(rows: Tensor, plan: Any, phase: str) -> Any:
    """The first half of `all_to_all`; `wait` is the second."""
    needs_ranks()


# Each of these is finished by one `wait`.
STARTS: tuple[Op, ...] = (gather, reduce_scatter, reduce_rows, start_all_to_all)
