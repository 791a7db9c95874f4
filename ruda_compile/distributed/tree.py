"""A binomial tree over ranks, along which small messages are combined in logarithmic time.

Neighbours meet first, so with a power of two ranks on each node, only one message leaves a node.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

Value = TypeVar("Value")


def combined(
    value: Value,
    index: int,
    size: int,
    combine: Callable[[Value, Value], Value],
    exchange: Callable[[Value, Sequence[int], Sequence[int]], list[Value]],
) -> Value:
    """All ranks' values, combined in their order. `exchange(value, to, sources)` sends and receives.

    The tree's two halves swap their values, which saves the way up to one root and down again.
    """
    top = 1 << (size - 1).bit_length() - 1
    reach = index & -index if index % top else top
    children = [
        index + (1 << level) for level in range(reach.bit_length() - 1) if index + (1 << level) < size
    ]
    for theirs in exchange(value, [], children):
        value = combine(value, theirs)
    if index % top:
        exchange(value, [index - reach], [])
        (value,) = exchange(value, [], [index - reach])
    else:
        (theirs,) = exchange(value, [top - index], [top - index])
        value = combine(theirs, value) if index else combine(value, theirs)
    exchange(value, children, [])
    return value
