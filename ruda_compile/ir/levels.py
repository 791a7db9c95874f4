"""The ways to trade time for memory, from the fastest to the smallest. A budget takes the first that fits."""

from typing import NamedTuple


class Level(NamedTuple):
    """The first `share` of the blocks may repeat arithmetic, if it saves enough memory.

    `price` is the FLOPs that a saved byte is worth, in units of what a block's typical matmul costs. Work on
    single positions is done in so many `pieces` of the length. With `repeats_dispatch`, an expert layer's
    backward sends its tokens again, so that their many copies are not kept.
    """

    name: str
    price: float = 0.0
    share: float = 0.0
    repeats_dispatch: bool = False
    pieces: int = 1
    activations_on_host: bool = False
    moments_on_host: bool = False


_EVERYTHING = Level("recomputes everything", 1e6, 1.0, repeats_dispatch=True)
_IN_PIECES = _EVERYTHING._replace(name="also works in pieces", pieces=8)
_OFFLOADED = _IN_PIECES._replace(name="also keeps activations on the host", activations_on_host=True)
LEVELS = (
    Level("recomputes the least"),
    *(Level(f"recomputes in {share:.0%} of the blocks", 1.1, share) for share in (0.25, 0.5, 0.75, 1.0)),
    _EVERYTHING,
    _IN_PIECES,
    _OFFLOADED,
    _OFFLOADED._replace(name="also keeps AdamW's state on the host", moments_on_host=True),
)
# What a model gets that asks for gradient checkpointing.
CHECKPOINTED = LEVELS.index(_EVERYTHING)


def usable_levels(target: str) -> int:
    """A CPU has no other memory to move things to."""
    return LEVELS.index(_OFFLOADED) if target == "cpu" else len(LEVELS)
