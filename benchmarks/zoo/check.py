"""One architecture's step on the ranks, against eager PyTorch on the whole batch."""

import re
import warnings
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
import transformers
from torch import Tensor, fx, nn

import ruda_compile as rc
from benchmarks.zoo.tiny import NoInstanceError, instance
from ruda_compile.analysis.costs import result_bytes
from ruda_compile.compiler.report import Report
from ruda_compile.inspection.comparison import compare, eager_outcome
from ruda_compile.inspection.in_process import InProcess
from ruda_compile.inspection.reference import Outcome
from ruda_compile.ir.sizes import evaluate

Batch = dict[str, Tensor]
# Those that split the work on a micro-batch.
AXES = ("tensor", "context", "pipeline")
_OTHER_ATTENTION = 'Only with attn_implementation="eager"; transformers gives another answer with "sdpa"'
_UNSPLIT = "The samples cannot be split"
_EXPERT_MODULE = re.compile(r"(?i).*(experts|moe|sparsemlp).*")


def check(name: str, axis: str | None = None) -> dict[str, Any]:
    """Collective, on two ranks. The program is compiled for one shape, and runs on two others."""

    def run(model: nn.Module, example: Batch, shares: list[Batch]) -> tuple[Outcome, Report, fx.Graph]:
        mesh = rc.Mesh(**{axis or "expert": 2})
        program = rc.compile(model, example, mesh=mesh)
        loss = program.step(shares[dist.get_rank()])
        return Outcome(loss.global_mean(), program.full_gradients()), program.report(), program.graph()

    return _judged(name, run)


def check_in_process(name: str, axis: str) -> dict[str, Any]:
    """The same for two ranks on `axis`, with no kernels."""

    def run(model: nn.Module, example: Batch, shares: list[Batch]) -> tuple[Outcome, Report, fx.Graph]:
        job = InProcess(model, example, rc.Mesh(**{"data": 1, axis: 2}))
        return job.step(shares), job.plan.report(), job.plan.memory.graph

    return _judged(name, run)


def _judged(
    name: str, run: Callable[[nn.Module, Batch, list[Batch]], tuple[Outcome, Report, fx.Graph]]
) -> dict[str, Any]:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    try:
        model, (example, shares, whole) = instance(name)
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", _UNSPLIT)
            ours, report, graph = run(model, example, shares)
    except NoInstanceError as error:
        return {"outcome": "left out", "note": str(error)}
    except rc.RudaError as error:
        return {"outcome": "refused", "note": str(error)}
    found, remark = compare(ours, eager_outcome(model, whole)), {}
    if not found.matches():
        for module in model.modules():
            if isinstance(module, transformers.PreTrainedModel):
                module.config._attn_implementation = "eager"
        found, remark = compare(ours, eager_outcome(model, whole)), {"note": _OTHER_ATTENTION}
    worst = max(found.gradient_errors, key=found.gradient_errors.__getitem__)
    result = {
        "error": max(found.loss_error, found.gradient_errors[worst]),
        "experts": _experts(model, graph),
        "aten": sorted({key.split(".")[1] for key in report.aten_operators}),
        "split": min(report.split_flops.values(), default=0),
        "squared": any(map(_grows_with_the_square, graph.nodes)),
    }
    if found.matches() and (unsplit := [str(own.message) for own in caught if _UNSPLIT in str(own.message)]):
        return {"outcome": "unsplit", **result, "note": unsplit[0]}
    if found.matches():
        return {"outcome": "matches", **result, **remark}
    return {"outcome": "differs", "note": f"loss by {found.loss_error:.1e}; most in {worst}", **result}


def _grows_with_the_square(node: fx.Node) -> bool:
    def size_at(length: int) -> int:
        return int(evaluate(result_bytes(node), lambda name: length if name.startswith("length") else 4))

    return size_at(2**17) > 3 * size_at(2**16) > 0


def _experts(model: nn.Module, graph: fx.Graph) -> str:
    if any("grouped_matmul" in str(node.target) for node in graph.nodes):
        return "parallel"
    own = [
        type(module).__name__ for module in model.modules() if _EXPERT_MODULE.fullmatch(type(module).__name__)
    ]
    routed = any(re.search(r"router|experts", name) for name, _ in model.named_parameters())
    return f"sharded as dense: `{own[-1]}` is not recognised" if own and routed else ""
