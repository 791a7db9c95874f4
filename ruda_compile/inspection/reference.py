"""The reference implementation of a step: runs its graphs node by node in one process."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from ruda_compile import ops
from ruda_compile.compiler.executable import checked_total
from ruda_compile.errors import UnsupportedError
from ruda_compile.ir.batch import BatchForm
from ruda_compile.ir.function import Function, Interpreter
from ruda_compile.ir.step import Step, input_of
from ruda_compile.runtime.loss import Totals
from ruda_compile.tracing.recorder import differentiable


class Outcome(NamedTuple):
    """The loss, and its gradient for each of the model's parameters; None where it has none."""

    loss: Tensor
    gradients: dict[str, Tensor | None]


class Evaluation:
    """One run of a step that was planned for one rank, on the model's own weights."""

    def __init__(self, step: Step, model: nn.Module, batch: Mapping[str, Any]) -> None:
        if step.layout.mesh.ranks != 1:
            raise UnsupportedError("Only a step for one rank runs in one process. Leave the mesh out.")
        self.step, self._sizes = step, step.example_sizes | BatchForm.of(batch)[1]
        self._sizes |= step.assumed_sizes(self._sizes)
        infos = step.layout.parameters
        self._parameters = {
            name: infos[name].as_sharded(value.detach()).to(infos[name].compute_dtype)
            for name, value in model.named_parameters()
        }
        for name, *bounds in step.clamps:
            self._parameters[name] = self._parameters[name].clamp(*bounds)
        for name in step.trainable if step.backward is None else ():
            self._parameters[name].requires_grad_()
        self._reduced: dict[str, Tensor] = {}
        self._sources: dict[str, Any] = {
            "batch": batch,
            "outside": step.outside,
            "parameter": self._parameters,
            "buffer": dict(model.named_buffers()),
        }
        self.prepared = self._call(step.prepare) if step.prepare else ()
        self._sources["prepared"] = dict(enumerate(self.prepared[2 * len(step.terms) + len(step.checks) :]))
        self.results = self._call(step.forward)

    def outcome(self) -> Outcome:
        step, scales = self.step, self._scales()
        with torch.enable_grad():
            loss = sum(part * scale for part, scale in zip(self.results, scales, strict=False))
        assert isinstance(loss, Tensor)
        if step.backward is not None:
            seeds = [part.new_full((), scale) for part, scale in zip(self.results, scales, strict=False)]
            returned = self._call(step.backward, [self.results[-1]], seeds)
            found = self._reduced | dict(zip(step.differentiated, returned, strict=False))
        else:
            leaves = {name: self._parameters[name] for name in step.trainable if loss.requires_grad}
            returned = torch.autograd.grad(loss, [*leaves.values()], allow_unused=True) if leaves else ()
            found = dict(zip(leaves, returned, strict=True))
        infos = step.layout.parameters
        found = {
            name: infos[name].as_in_model(own)
            for name, own in found.items()
            if name in infos and own is not None
        }
        return Outcome(loss.detach(), {name: found.get(name) for name in self._parameters})

    def _scales(self) -> list[float]:
        """What multiplies each of the forward's sums. Before the loss pass it returns the loss itself."""
        scales, late = [], iter(self.results[len(self.step.terms) :])
        for index, term in enumerate(self.step.terms):
            total = (next(late), next(late)) if term.late else self.prepared[2 * index : 2 * index + 2]
            count, weight = checked_total(*total)
            scales.append(Totals(term, count, count, weight, weight).scale())
        return scales or [1.0]

    def _call(self, function: Function, first: Any = (), last: Any = ()) -> tuple[Any, ...]:
        feeds = filter(None, map(input_of, function.inputs))
        fed = [torch.ones(()) if kind == "scale" else self._sources[kind][key] for kind, key, _ in feeds]
        with torch.set_grad_enabled(self.step.backward is None):
            return _OneRank(self._sizes, self).run(function, [*first, *fed, *last])


class _OneRank(Interpreter):
    """Gives the collectives the results that they have in a group of one."""

    def __init__(self, sizes: Mapping[str, int], owner: Evaluation) -> None:
        super().__init__(sizes)
        self.owner = owner

    def call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        target, layout = node.target, self.owner.step.layout
        if isinstance(target, Function):
            return _OneRank(self.sizes, self.owner).run(target, args)
        if target is ops.gather:
            return [self.owner._parameters[info.name] for info in layout.bucket_named[args[0]].parameters]
        if target is ops.reduce_scatter:
            return self.owner._reduced.update(zip(args[1], args[2], strict=True))
        if target is ops.reduce_rows:
            _, (name,), rows, ids, skipped_id = args
            table = ops.embedding_gradient(rows, ids, layout.parameters[name].shape[0], skipped_id, None)
            return self.owner._reduced.update({name: table})
        if target is ops.wait:
            return args[0]
        if isinstance(target, ops.Op) and (rule := target.gradient_rule) and torch.is_grad_enabled():
            return differentiable(lambda: _detached(target(*args)), lambda *rest: rule(args, *rest), args)
        return super().call(node, args, kwargs)


def _detached(results: Any) -> Any:
    return fx.node.map_aggregate(results, lambda part: part.detach() if isinstance(part, Tensor) else part)
