"""The global generators of torch, Python and NumPy, as JSON."""

import base64
import random
from collections.abc import Callable
from typing import Any

import numpy
import torch


def snapshot(device: torch.device) -> dict[str, Any]:
    generators = {"cpu": torch.get_rng_state()}
    if device.type == "cuda":
        generators["cuda"] = torch.cuda.get_rng_state(device)
    legacy: Any = numpy.random.get_state()
    return {
        "torch": {
            kind: base64.b64encode(state.numpy().tobytes()).decode() for kind, state in generators.items()
        },
        "python": random.getstate(),
        "numpy": [legacy[0], legacy[1].tolist(), *legacy[2:]],
    }


def restorer(saved: dict[str, Any], device: torch.device) -> Callable[[], None]:
    """Try the states on spare generators. The result sets the real ones."""
    generators = {
        kind: torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.uint8)
        for kind, text in saved["torch"].items()
    }
    python, legacy = (
        (saved["python"][0], tuple(saved["python"][1]), saved["python"][2]),
        tuple(saved["numpy"]),
    )
    torch.Generator().set_state(generators["cpu"])
    random.Random().setstate(python)
    numpy.random.RandomState().set_state(legacy)

    def restore() -> None:
        torch.set_rng_state(generators["cpu"])
        if device.type == "cuda" and "cuda" in generators:
            torch.cuda.set_rng_state(generators["cuda"], device)
        random.setstate(python)
        numpy.random.set_state(legacy)

    return restore
