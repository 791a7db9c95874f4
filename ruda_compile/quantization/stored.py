"""Finds a layer's packed parts among the tensors of a checkpoint."""

from collections.abc import Mapping

from ruda_compile.errors import CheckpointError
from ruda_compile.storage.lazy import Lazy, concatenated, stacked

_AWQ_KEYS = {"codes": "qweight", "zeros": "qzeros", "scales": "scales"}
# AWQ checkpoints have a linear layer for each projection of each expert, under either set of names.
_EXPERT_LINEARS = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "up_proj": (("up_proj",), ("w1",)),
    "down_proj": (("down_proj",), ("w2",)),
}


def awq_parts(stored: Mapping[str, Lazy], name: str, stack: tuple[int, ...], path: str) -> dict[str, Lazy]:
    """The parts of weight `name`, from the tensors under `path`. A KeyError names a missing one."""
    if not stack:
        return {part: stored[key] for part, key in _AWQ_KEYS.items()}
    choices = _EXPERT_LINEARS[name]
    linears = next((own for own in choices if f"0.{own[0]}.qweight" in stored), choices[0])

    def joined(key: str) -> Lazy:
        experts = ([stored[f"{at}.{linear}.{key}"] for linear in linears] for at in range(stack[0]))
        return stacked([concatenated(sides, -1) for sides in experts])

    try:
        return {part: joined(key) for part, key in _AWQ_KEYS.items()}
    except ValueError as error:
        raise CheckpointError(f"The experts of {path} differ in size: {error}. Check the weights.") from error
