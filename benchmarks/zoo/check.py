"""One architecture's step on the ranks, against eager PyTorch on the whole batch."""

import re
import warnings
from typing import Any

import torch.distributed as dist
import transformers
from torch import nn

import ruda_compile as rc
from benchmarks.zoo.tiny import NoInstanceError, batch_for, tiny_model
from ruda_compile.hf.experts import expert_layers
from ruda_compile.inspection.comparison import compare, eager_outcome
from ruda_compile.inspection.reference import Outcome

_OTHER_ATTENTION = 'Only with attn_implementation="eager"; transformers gives another answer with "sdpa"'
_SHARES = (slice(0, 2), slice(2, 3))
_EXPERT_MODULE = re.compile(r"(?i).*(experts|moe|sparsemlp).*")


def check(name: str) -> dict[str, Any]:
    """Collective, on two ranks. The program is compiled for one shape, and runs on two others."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    whole = batch_for(name, 3, 11)
    try:
        model = tiny_model(name, whole)
    except NoInstanceError as error:
        return {"outcome": "left out", "note": str(error)}
    parallel, note = _experts(model)
    try:
        program = rc.compile(model, batch_for(name, 2, 9), mesh=rc.Mesh(expert=2 if parallel else 1))
        loss = program.step({key: value[_SHARES[dist.get_rank()]] for key, value in whole.items()})
    except rc.RudaError as error:
        return {"outcome": "refused", "note": str(error)}
    ours = Outcome(loss.global_mean(), program.full_gradients())
    found, remark = compare(ours, eager_outcome(model, whole)), {}
    if not found.matches():
        for module in model.modules():
            if isinstance(module, transformers.PreTrainedModel):
                module.config._attn_implementation = "eager"
        found, remark = compare(ours, eager_outcome(model, whole)), {"note": _OTHER_ATTENTION}
    worst = max(found.gradient_errors, key=found.gradient_errors.__getitem__)
    result = {"error": max(found.loss_error, found.gradient_errors[worst]), "experts": note}
    result["aten"] = sorted({key.split(".")[1] for key in program.report().aten_operators})
    if found.matches():
        return {"outcome": "matches", **result, **remark}
    return {"outcome": "differs", "note": f"loss by {found.loss_error:.1e}; most in {worst}", **result}


def _experts(model: nn.Module) -> tuple[bool, str]:
    if expert_layers(model):
        return True, "parallel"
    own = [
        type(module).__name__ for module in model.modules() if _EXPERT_MODULE.fullmatch(type(module).__name__)
    ]
    routed = any(re.search(r"router|experts", name) for name, _ in model.named_parameters())
    return (
        False,
        f"sharded as dense: `{own[-1]}` lacks transformers' common interface" if own and routed else "",
    )
