"""An optimizer's settings and state, under the names of the parameters."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.optim import Optimizer

from ruda_compile.errors import CheckpointError
from ruda_compile.runtime.sharded_tensor import ShardedTensor
from ruda_compile.storage.tensor_files import DTYPES, dtype_code

# These choose an implementation for the device at hand, so a checkpoint leaves them alone.
_UNSAVED = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}

# read(parameter name, key, dtype). Without a dtype, the tensor is replicated.
Reader = Callable[[str, str, torch.dtype | None], Tensor]


def describe(optimizer: Optimizer, parameters: Mapping[str, Tensor]) -> dict[str, Any]:
    """All but the values of the state's tensors."""
    groups, states = _names_by_group(optimizer, parameters), {}
    for name in (name for names in groups for name in names):
        if state := optimizer.state.get(parameters[name]):
            states[name] = _described_state(state, parameters[name])
    return {
        "class": type(optimizer).__name__,
        "groups": [
            {
                "parameters": names,
                "settings": {key: _encoded(key, group[key]) for key in group if key not in _UNSAVED},
            }
            for names, group in zip(groups, optimizer.param_groups, strict=True)
        ],
        "state": states,
    }


def _described_state(state: Mapping[str, Any], parameter: Any) -> dict[str, Any]:
    described: dict[str, Any] = {"elementwise": {}, "scalars": {}}
    for key, value in state.items():
        if isinstance(value, ShardedTensor):
            if not value.is_full or value.cut.description != parameter.cut.description:
                raise CheckpointError(f"The optimizer's {key!r} is not sharded as its parameter is.")
            described["elementwise"][key] = dtype_code(value.dtype)
        elif isinstance(value, Tensor) and value.dim():
            entry = {"shape": list(value.shape), "dtype": dtype_code(value.dtype)}
            described.setdefault("replicated", {})[key] = entry
        else:
            described["scalars"][key] = _encoded(key, value)
    return described


def joined(by_rank: Sequence[dict[str, Any] | None]) -> Any:
    """One description for all ranks."""
    present = [description for description in by_rank if description is not None]
    if not present:
        return None
    if len(present) < len(by_rank) or any(other["groups"] != present[0]["groups"] for other in present):
        raise CheckpointError(
            "The ranks passed different optimizers. Give each the same groups and settings."
        )
    for other in present:
        for name in sorted(other["state"].keys() | present[0]["state"].keys()):
            if other["state"].get(name) != present[0]["state"].get(name):
                raise CheckpointError(
                    f"The optimizer's state for {name} differs between ranks. Step it on every rank."
                )
    return present[0]


def latest_step(description: dict[str, Any] | None) -> int | None:
    states = description["state"].values() if description else ()
    return max((int(_decoded(s["scalars"]["step"])) for s in states if "step" in s["scalars"]), default=None)


def restorer(
    optimizer: Optimizer, parameters: Mapping[str, Tensor], saved: dict[str, Any] | None
) -> Callable[[Reader], None]:
    """Check that `saved` fits. The result restores it."""
    groups = _names_by_group(optimizer, parameters)
    if saved is None:
        raise CheckpointError("The checkpoint was saved without an optimizer. Load it without one.")
    way_out = "Build the optimizer as it was, or load without it."
    if saved["class"] != type(optimizer).__name__:
        raise CheckpointError(
            f"The checkpoint's optimizer is {saved['class']}, not {type(optimizer).__name__}. {way_out}"
        )
    # A frozen parameter that one side lists and the other leaves out makes no difference.
    ours = {name: index for index, names in enumerate(groups) for name in names}
    theirs = {name: index for index, group in enumerate(saved["groups"]) for name in group["parameters"]}
    for name, parameter in parameters.items():
        if ours.get(name) != theirs.get(name) and (parameter.requires_grad or name in saved["state"]):
            raise CheckpointError(
                f"{name} is in optimizer group {theirs.get(name)} in the checkpoint, but in group "
                f"{ours.get(name)} here. {way_out}"
            )
    if len(groups) != len(saved["groups"]):
        raise CheckpointError(f"The checkpoint's optimizer has {len(saved['groups'])} groups. {way_out}")
    settings = [_decoded_values(group["settings"]) for group in saved["groups"]]
    states = {name: _decoded_values(state["scalars"]) for name, state in saved["state"].items()}

    def restore(read: Reader) -> None:
        optimizer.state.clear()  # or both states would be in memory at once
        # torch would move these to the parameter's device.
        on_host: dict[str, dict[str, Tensor]] = {name: {} for name in states}
        for name, state in states.items():
            for key, code in saved["state"][name]["elementwise"].items():
                values = read(name, key, DTYPES[code])
                (state if values.device == parameters[name].device else on_host[name])[key] = values
            state.update({key: read(name, key, None) for key in saved["state"][name].get("replicated", ())})
        current = optimizer.state_dict()["param_groups"]
        indices = {
            name: index
            for names, group in zip(groups, current, strict=True)
            for name, index in zip(names, group["params"], strict=True)
        }
        optimizer.load_state_dict(
            {
                "state": {indices[name]: state for name, state in states.items()},
                "param_groups": [group | changed for group, changed in zip(current, settings, strict=True)],
            }
        )
        for name, moments in on_host.items():
            if moments:
                optimizer.state[parameters[name]].update(moments)

    return restore


def _names_by_group(optimizer: Optimizer, parameters: Mapping[str, Tensor]) -> list[list[str]]:
    if not isinstance(optimizer, Optimizer):
        raise CheckpointError(f"optimizer is a {type(optimizer).__name__}. Pass a torch optimizer, or None.")
    names = {id(parameter): name for name, parameter in parameters.items()}
    if any(id(member) not in names for group in optimizer.param_groups for member in group["params"]):
        raise CheckpointError(
            "The optimizer has parameters that are not this program's. Build it on program.parameters()."
        )
    return [[names[id(member)] for member in group["params"]] for group in optimizer.param_groups]


def _encoded(key: str, value: Any) -> Any:
    if isinstance(value, numpy.generic):
        value = value.item()
    if isinstance(key, str):
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, tuple | list):
            return {"tuple" if isinstance(value, tuple) else "list": [_encoded(key, part) for part in value]}
        if isinstance(value, Tensor) and value.dim() == 0:
            return {"tensor": value.item(), "dtype": dtype_code(value.dtype)}
    raise CheckpointError(
        f"The optimizer's {key!r} holds a {type(value).__name__} that is no number, and no tensor of its "
        "own, and cannot be saved. Save without the optimizer."
    )


def _decoded(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if "tensor" in value:
        return torch.tensor(value["tensor"], dtype=DTYPES[value["dtype"]], device="cpu")
    return tuple(map(_decoded, value["tuple"])) if "tuple" in value else list(map(_decoded, value["list"]))


def _decoded_values(table: dict[str, Any]) -> dict[str, Any]:
    return {key: _decoded(value) for key, value in table.items()}
