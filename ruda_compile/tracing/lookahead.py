"""Reads from the bytecode of traced code what it is about to do with a value that only the device knows."""

import dis
import sys
from types import FrameType

from ruda_compile.tracing.source import is_model_code

# The functions that lie between traced code and a torch function mode.
_DISPATCHERS = ("__torch_function__", "handle_torch_function")


def only_tests_for_zero() -> bool:
    """Whether the model's code branches on the result of its present call, or compares it with 0."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_model_code(frame):
        frame = frame.f_back
    if frame is None:
        return False
    rest = (own for own in dis.get_instructions(frame.f_code) if own.offset > frame.f_lasti)
    first, second, *_ = (own for own in rest if own.opname != "CALL")
    if first.opname.startswith(("POP_JUMP", "TO_BOOL", "UNARY_NOT")):
        return True
    is_zero = first.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and first.argval == 0
    return is_zero and second.opname == "COMPARE_OP"


def truth_that_does_not_raise() -> bool | None:
    """For a mode's handler of `bool`: if one way out of the present branch leads straight to a `raise`."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code.co_name in _DISPATCHERS:
        frame = frame.f_back
    if frame is None:
        return None
    code = [
        own for own in dis.get_instructions(frame.f_code) if own.opname not in ("TO_BOOL", "EXTENDED_ARG")
    ]
    jump = next(own for own in code if own.offset >= frame.f_lasti)
    if not jump.opname.startswith("POP_JUMP") or not jump.opname.endswith(("TRUE", "FALSE")):
        return None

    def raises_from(offset: int) -> bool:
        ahead = (own.opname for own in code if own.offset >= offset)
        ends = (
            name for name in ahead if any(part in name for part in ("JUMP", "RETURN", "RAISE", "FOR_ITER"))
        )
        return next(ends, "") == "RAISE_VARARGS"

    jumps_if, after_jump = jump.opname.endswith("TRUE"), raises_from(jump.argval)
    return None if after_jump == raises_from(jump.offset + 1) else jumps_if != after_jump
