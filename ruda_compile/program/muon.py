"""Muon for a program's hidden matrices, with AdamW for its other parameters."""

import math
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from ruda_compile.errors import RudaError
from ruda_compile.program.hidden_matrices import is_hidden_matrix
from ruda_compile.program.optimizer import adamw_update, check_adamw
from ruda_compile.program.sharded_optimizer import (
    Group,
    ShardedOptimizer,
    advance_state,
    moments_on_host,
    require_not_negative,
)
from ruda_compile.runtime.matrix_owners import Piece
from ruda_compile.runtime.shards import local_gradient
from ruda_compile.runtime.whole_matrices import WholeMatrices
from ruda_compile.support.allocator import to_device, to_host

_MOMENTUM = "momentum_buffer"
_ADAMW_SETTINGS = ("lr", "betas", "eps", "weight_decay")
# For each `adjust_lr_fn`, the factor on the learning rate of a matrix with these rows and columns.
_LR_FACTORS = {
    "original": lambda rows, columns: math.sqrt(max(rows / columns, 1)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
}


class Muon(ShardedOptimizer):
    """`torch.optim.Muon` for the hidden matrices of a program, and AdamW for embeddings, heads and vectors.

    A group with both kinds becomes two `param_groups`, whose `use_muon` tells them apart. Giving that key
    overrides the choice. `adamw_lr` and `adamw_weight_decay` default to `lr` and `weight_decay`.

    `step` is collective, and orthogonalises each matrix, or each expert of a stack, on one rank. It clips to
    `max_grad_norm` and skips updates as `ShardedOptimizer` describes.
    """

    def __init__(
        self,
        params: nn.Module | Iterable[Any],
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        adamw_lr: float | Tensor | None = None,
        adamw_betas: tuple[float, float] = (0.9, 0.999),
        adamw_eps: float = 1e-8,
        adamw_weight_decay: float | None = None,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = True,
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
            "adamw_lr": adamw_lr,
            "adamw_betas": adamw_betas,
            "adamw_eps": adamw_eps,
            "adamw_weight_decay": adamw_weight_decay,
        }
        super().__init__(params, defaults, max_grad_norm, skip_nonfinite)
        # For each program: the names of the matrices that last had gradients, and how they are dealt.
        self._deals: dict[int, tuple[list[str], WholeMatrices]] = {}

    def add_param_group(self, param_group: Group) -> None:
        # torch fills in the defaults, which would look given to the next optimizer that gets this group.
        super().add_param_group(dict(param_group) if isinstance(param_group, dict) else param_group)

    def _checked_groups(self, group: Group, given: set[str]) -> list[Group]:
        forced = group.get("use_muon")
        chosen = [is_hidden_matrix(each) if forced is None else bool(forced) for each in group["params"]]
        kinds = sorted(set(chosen), reverse=True) or [bool(forced)]
        groups = []
        for use_muon in kinds:
            own = {key: value for key, value in group.items() if not key.startswith("adamw_")}
            for key in {"params", "param_names"} & own.keys():
                own[key] = [each for each, kind in zip(own[key], chosen, strict=True) if kind == use_muon]
            own["use_muon"] = use_muon
            if use_muon:
                _check_muon(own)
            else:
                own |= _adamw_settings(group, given, alone=len(kinds) == 1)
                check_adamw(own)
            # Schedulers write into a tensor, so two groups cannot share one.
            groups.append(own | {"lr": own["lr"].clone()} if isinstance(own["lr"], Tensor) else own)
        return groups

    def _update(self, scale: Tensor | float, taken: Tensor | bool) -> None:
        by_program: dict[int, list[tuple[Any, Group]]] = {}
        for group in self.param_groups:
            for parameter in group["params"] if _uses_muon(group) else ():
                by_program.setdefault(id(parameter.cut.ranks), []).append((parameter, group))
        for members in by_program.values():
            self._update_matrices(members, scale, taken)
        for group in self.param_groups:
            if not _uses_muon(group):
                adamw_update(self.state, group, scale, taken)

    def _update_matrices(
        self, members: Sequence[tuple[Any, Group]], scale: Tensor | float, taken: Tensor | bool
    ) -> None:
        ranks = members[0][0].cut.ranks
        by_name = {each.cut.info.name: (each, group) for each, group in members if each.grad is not None}
        names = sorted(by_name)
        # Ranks with different matrices would exchange messages that do not fit.
        action = f"Muon's step of {len(names)} matrices ({zlib.crc32(repr(names).encode()):08x})"
        ranks.control.agree(action, lambda: (None, None))
        if not names:
            return
        parameters, groups = zip(*map(by_name.__getitem__, names), strict=True)
        with ranks.control.guarding(), torch.autocast(ranks.device.type, enabled=False):
            if id(ranks) not in self._deals or self._deals[id(ranks)][0] != names:
                # The iteration is in bfloat16, so sending that loses nothing.
                self._deals[id(ranks)] = (
                    names,
                    WholeMatrices([each.cut for each in parameters], torch.bfloat16),
                )
            advance_state(self.state, parameters, [_MOMENTUM], taken)
            momenta = [self.state[parameter][_MOMENTUM].local for parameter in parameters]
            update = _Update(parameters, groups, momenta, scale, taken)
            self._deals[id(ranks)][1].map(update.direction, update.orthogonalise, update.apply)
        increment_version([parameter.local for parameter in parameters])


class _Update:
    """One step of some matrices. The host does not know if it is skipped, so a skipped one adds zeros."""

    def __init__(
        self,
        parameters: Sequence[Any],
        groups: Sequence[Group],
        momenta: Sequence[Tensor],
        scale: Tensor | float,
        taken: Tensor | bool,
    ) -> None:
        self._parameters, self._groups, self._momenta, self._scale = parameters, groups, momenta, scale
        self._gradients: list[Any] = list(map(local_gradient, parameters))
        self._skipped = ~taken if isinstance(taken, Tensor) else None
        self._rates = [float(group["lr"]) for group in groups]
        self._decays = [1 - lr * group["weight_decay"] for lr, group in zip(self._rates, groups, strict=True)]
        self._factors: dict[float, Tensor | float] = {decay: decay for decay in self._decays}
        if self._skipped is not None:
            one = self._skipped.new_ones((), dtype=torch.float64)
            self._factors = {decay: one.where(self._skipped, decay) for decay in self._factors}

    def direction(self, piece: Piece) -> Tensor:
        """Advances the momentum."""
        index, elements = piece
        group, gradient = self._groups[index], self._gradients[index][elements]
        kept = momentum = self._momenta[index][elements]
        if moments_on_host(self._parameters[index]):
            momentum = to_device(kept, gradient.device)
        if isinstance(self._scale, Tensor):
            gradient = gradient * self._scale
        if self._skipped is not None:
            gradient = momentum.where(self._skipped, gradient)
        momentum.lerp_(gradient, 1 - group["momentum"])
        if momentum is not kept:
            to_host(momentum, kept)
        return gradient.lerp(momentum, group["momentum"]) if group["nesterov"] else momentum

    def orthogonalise(self, index: int, matrix: Tensor) -> Tensor:
        group = self._groups[index]
        result = newton_schulz(matrix, group["ns_coefficients"], group["ns_steps"], group["eps"])
        return result if self._skipped is None else result.masked_fill_(self._skipped, 0)

    def apply(self, piece: Piece, values: Tensor) -> None:
        index, elements = piece
        parameter, adjustment = self._parameters[index], self._groups[index]["adjust_lr_fn"] or "original"
        rate = self._rates[index] * _LR_FACTORS[adjustment](*parameter.cut.info.shape[-2:])
        parameter.local[elements].mul_(self._factors[self._decays[index]]).add_(values, alpha=-rate)


def newton_schulz(matrix: Tensor, coefficients: Sequence[float], steps: int, eps: float) -> Tensor:
    """Brings the singular values near 1, by repeating X <- aX + (bG + cG^2)X with G = XX^T.

    In bfloat16 any other grouping of the matmuls would round differently from torch's, by about 1%.
    """
    if matrix.shape[0] > matrix.shape[1]:  # the other Gram matrix is smaller
        return newton_schulz(matrix.mT, coefficients, steps, eps).mT
    linear, cubic, quintic = coefficients
    matrix /= torch.linalg.vector_norm(matrix).clamp_min(eps)
    for _ in range(steps):
        gram = matrix.mm(matrix.mT)
        matrix = matrix.addmm(gram.addmm(gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix


def _uses_muon(group: Group) -> bool:
    """The groups in a state dict of torch's Muon have no such key."""
    return bool(group.get("use_muon", True))


def _adamw_settings(group: Group, given: set[str], alone: bool) -> dict[str, Any]:
    """In a group that AdamW has `alone`, the user's plain keys can only be meant for it."""
    settings = {}
    for key in _ADAMW_SETTINGS:
        special = group[f"adamw_{key}"]
        is_plain = key in given and (alone or key == "betas") and f"adamw_{key}" not in given
        settings[key] = group[key] if is_plain or special is None else special
    return settings


def _check_muon(group: Group) -> None:
    if isinstance(group["lr"], Tensor) and group["lr"].numel() != 1:
        raise RudaError(f"Muon's lr has {group['lr'].numel()} elements. Give one number.")
    require_not_negative("Muon", group, "lr", "weight_decay", "momentum", "eps")
    if group["adjust_lr_fn"] not in (None, *_LR_FACTORS):
        raise RudaError(
            f'Muon has no adjust_lr_fn {group["adjust_lr_fn"]!r}. Choose "original" or "match_rms_adamw".'
        )
    if len(group["ns_coefficients"]) != 3:
        raise RudaError(f"Muon's ns_coefficients are {group['ns_coefficients']}. Give three numbers.")
    if not isinstance(group["ns_steps"], int) or not 0 <= group["ns_steps"] < 100:
        raise RudaError(f"Muon's ns_steps is {group['ns_steps']!r}. Give a whole number from 0 to 99.")
    if group.get("maximize"):
        raise RudaError("Muon has no maximize. Negate the loss.")
    for info in (parameter.cut.info for parameter in group["params"]):
        if len(info.shape) not in (2, 3) or info.stored_dtype.is_complex:
            raise RudaError(
                f"{info.name} is {info.stored_dtype} {list(info.shape)}, but Muon updates only real matrices "
                "and stacks of them. Take it out of the group that has use_muon=True."
            )
