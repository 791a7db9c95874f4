"""Small models for testing passes, and the public helpers that do so."""

import torch

from ruda_compile.inspection.reference import Evaluation
from ruda_compile.testing import assert_same_meaning, calls, step_after, step_before

__all__ = ["Custom", "assert_same_meaning", "calls", "rows", "run", "step_after", "step_before"]


def run(step, model, batch):
    """What `prepare` gives, and the loss sums."""
    evaluation = Evaluation(step, model, batch)
    return evaluation.prepared, evaluation.results[: len(step.terms)]


class Custom(torch.nn.Module):
    """Three linear layers of width 4, used as `code(module, **batch)` says."""

    def __init__(self, code, bias=True):
        super().__init__()
        torch.manual_seed(0)
        self.parts = torch.nn.ModuleList([torch.nn.Module()])
        for key in "abc":
            self.parts[0].add_module(key, torch.nn.Linear(4, 4, bias))
        self.code = code

    def forward(self, **batch):
        return self.code(*self.parts[0].children(), **batch)


def rows(count=3):
    generator = torch.Generator().manual_seed(count)
    return {
        "x": torch.randn(count, 5, 4, generator=generator),
        "labels": torch.randint(4, (count, 5), generator=generator),
    }
