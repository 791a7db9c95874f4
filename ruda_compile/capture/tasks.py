"""What is traced with the model: its loss, or one call of one of its methods."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ruda_compile import ops
from ruda_compile.errors import CaptureError
from ruda_compile.hf import models
from ruda_compile.hf.models import takes
from ruda_compile.ir.batch import DOCUMENT_STARTS, LOSS_WEIGHTS
from ruda_compile.ir.trees import Tree, put_together, take_apart
from ruda_compile.objectives.losses import LossTerms

Objective = Callable[[nn.Module, Mapping[str, Any]], Any]


@dataclass(frozen=True, eq=False)
class LossTask:
    """Without an objective, the loss is the model's own."""

    objective: Objective | None = None

    def run(self, model: nn.Module, batch: Mapping[str, Any]) -> tuple[list[Tensor], None]:
        inputs = {key: value for key, value in batch.items() if key != DOCUMENT_STARTS}
        inputs |= models.implied_inputs(model, inputs)
        if self.objective is not None:
            return [_loss_of(self.objective(model, inputs), "objective")], None
        if not takes(model, LOSS_WEIGHTS):
            inputs.pop(LOSS_WEIGHTS, None)
        return [_loss_of(model(**inputs), "model")], None


@dataclass(frozen=True)
class CallTask:
    """`arguments` outlines the keywords of the call, with the positional ones under their positions.

    A `method` that is a function is given the module first.
    """

    module: str
    method: str | Callable[..., Any]
    arguments: Tree

    def run(self, model: nn.Module, batch: Mapping[str, Any]) -> tuple[list[Tensor], Tree]:
        given = put_together(self.arguments, batch)
        args = [given.pop(key) for key in list(given) if isinstance(key, int)]
        owner = model.get_submodule(self.module)
        if isinstance(self.method, str):
            result = (owner if self.method == "forward" else getattr(owner, self.method))(*args, **given)
        else:
            result = self.method(owner, *args, **given)
        outline, tensors = take_apart(result)
        return list(tensors.values()), outline


Task = LossTask | CallTask


def _loss_of(output: Any, maker: str) -> Tensor:
    if isinstance(output, LossTerms):
        return output.mean()
    named = isinstance(output, dict) and not hasattr(output, "loss") and len(output) > 0
    if named and (maker == "objective" or all(isinstance(part, LossTerms) for part in output.values())):
        first, *others = (ops.named_loss(_loss_of(part, maker), str(name)) for name, part in output.items())
        return sum(others, first)
    loss: Any = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    if isinstance(loss, LossTerms | dict):
        return _loss_of(loss, maker)
    if isinstance(loss, tuple | list):
        loss = loss[0] if loss else None
    if loss is None:
        way_out = "Add `labels` to the batch." if maker == "model" else "Return a ruda_compile.LossTerms."
        raise CaptureError(f"The {maker} returned no loss. {way_out}")
    is_scalar = isinstance(loss, Tensor) and all(isinstance(size, int) and size == 1 for size in loss.shape)
    if not is_scalar or not loss.is_floating_point():
        found = (
            f"a {loss.dtype} tensor of {loss.dim()} dimensions"
            if isinstance(loss, Tensor)
            else type(loss).__name__
        )
        raise CaptureError(
            f"The {maker} must return a scalar loss, a LossTerms, or something with `.loss`, but it returned "
            f"{found}. Reduce the loss with .mean(), or wrap it in ruda_compile.LossTerms."
        )
    return loss.view(())
