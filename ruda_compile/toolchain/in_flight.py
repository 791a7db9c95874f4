"""Lets kernel loading and tuning wait for the collectives that are queued on the GPU.

Timing needs one, and so does loading a kernel, which may wait for the running ones inside the driver. A wait
there, as in `torch.cuda.synchronize`, can block the thread that would abort them after a fault.
"""

from collections.abc import Callable

# Each returns once its job's collectives have finished or been aborted.
drains: list[Callable[[], None]] = []


def runs_collectives() -> bool:
    return bool(drains)


def await_collectives() -> None:
    for drain in tuple(drains):
        drain()
