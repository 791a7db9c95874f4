"""Refuses the options that no module can be built with."""

import math

from ruda_compile.errors import RudaError


def check_sizes(**sizes: object) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or isinstance(size, bool) or size < 1:
            raise RudaError(f"{name} is {size!r}. Give a whole number of 1 or more.")


def check_positive(**numbers: object) -> None:
    for name, number in numbers.items():
        if not isinstance(number, int | float) or not 0 < number < math.inf:
            raise RudaError(f"{name} is {number!r}. Give a finite number above 0.")
