"""Shapes and branches that depend on the batch's values, against eager on the whole step."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ruda_compile as rc
from ruda_compile.inspection.comparison import compare, eager_outcome
from ruda_compile.inspection.in_process import InProcess


class Net(nn.Module):
    def __init__(self, code):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.code = nn.Linear(4, 4), nn.Linear(4, 4), code
        self.register_buffer("channels", torch.tensor([True, False, True, True]))

    def forward(self, x, mask, counts):
        return self.code(self, self.first(x), mask, counts)


def batch_of(lengths, counts=None):
    generator = torch.Generator().manual_seed(len(lengths))
    return {
        "x": torch.randn(len(lengths), 6, 4, generator=generator),
        "mask": torch.arange(6) < torch.tensor(lengths)[:, None],
        "counts": torch.tensor(counts or lengths),
    }


def shares_of(batch, *ends):
    return [
        {key: own[start:end] for key, own in batch.items()}
        for start, end in zip((0, *ends), ends, strict=False)
    ]


def plans_of(job):
    return list(job._compilers[0]._plans)


def assert_exact(job, model, whole, *ends):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The samples cannot be split")
        found = compare(job.step(shares_of(whole, *ends)), eager_outcome(model, whole))
    assert found.matches(), found


def written(m, h, mask, counts):
    h = h.clone()
    h[mask] = m.second(h[mask])
    return h.square().mean()


def checked(m, h, mask, counts):
    assert counts.max().item() <= h.shape[1]
    torch._check((counts >= 0).all().item())
    return h.square().mean()


# Each with the most plans that the batches may need.
SPLIT = {
    "read by a mask": (lambda m, h, mask, counts: m.second(h[mask]).square().mean(), 1),
    "written by a mask": (written, 1),
    "masked_select": (lambda m, h, mask, counts: h.masked_select(mask[..., None]).square().mean(), 1),
    "masked_scatter": (
        lambda m, h, mask, _: h.masked_scatter(mask[..., None], m.second(h[mask])).square().mean(),
        1,
    ),
    "nonzero": (lambda m, h, mask, counts: h[mask.nonzero(as_tuple=True)].square().mean(), 1),
    "flat nonzero": (
        lambda m, h, mask, _: h.flatten(0, 1)[mask.flatten().nonzero()[:, 0]].square().mean(),
        1,
    ),
    "repeat_interleave": (lambda m, h, mask, counts: h.repeat_interleave(counts, 0).square().mean(), 1),
    "mask of a buffer": (lambda m, h, mask, counts: h[..., m.channels].square().mean(), 1),
    "item of a count": (lambda m, h, mask, counts: h.square().sum() / mask.sum().item(), 1),
    "len": (lambda m, h, mask, counts: h.square().sum() / len(h), 1),
    "len of the chosen": (lambda m, h, mask, counts: h[mask].square().sum() / len(h[mask]), 1),
    "int": (lambda m, h, mask, counts: h.square().sum() / int(h.shape[0]), 1),
    "assertions": (checked, 2),
    "the step's longest": (lambda m, h, mask, counts: h[:, : counts.max().item()].square().mean(), 4),
    "any": (lambda m, h, mask, counts: (m.second(h) if (counts == 5).any() else h).square().mean(), 2),
    "mean": (lambda m, h, mask, _: (m.second(h) if mask.float().mean() > 0.45 else h).square().mean(), 2),
    "no true entry": (
        lambda m, h, mask, counts: (m.second(h) if mask.sum().item() > 0 else h).square().mean(),
        2,
    ),
    "number of samples": (
        lambda m, h, mask, counts: (m.second(h) if h.shape[0] > 3 else h).square().mean(),
        2,
    ),
}
UNSPLIT = {
    "first sample": lambda m, h, mask, counts: (m.second(h) if counts[0] > 1 else h).square().mean(),
    "loop": lambda m, h, mask, counts: sum(
        own[:n].sum() * at for at, (own, n) in enumerate(zip(h, counts.tolist(), strict=True))
    ),
    "mask from a statistic": lambda m, h, mask, counts: h[counts >= counts.float().mean()].square().mean(),
    "samples' numbers": lambda m, h, mask, counts: (h[mask].sum(1) * mask.nonzero()[:, 0]).mean(),
    "distinct values": lambda m, h, mask, counts: h.square().mean() * counts.unique_consecutive().numel(),
    "positions first": lambda m, h, mask, _: (h.transpose(0, 1)[mask.T] * h[mask]).mean(),
}


@pytest.mark.parametrize("name", SPLIT)
def test_values_of_the_batch_are_exact_on_ranks(name):
    code, most = SPLIT[name]
    model = Net(code)
    job = InProcess(model, batch_of([3, 4]), rc.Mesh(2))
    assert_exact(job, model, batch_of([2, 5, 1, 0, 6]), 3, 5)
    assert_exact(job, model, batch_of([0, 4, 1]), 1, 3)
    assert not any(plan.step.join for plan in plans_of(job))
    assert len(plans_of(job)) <= most


@pytest.mark.parametrize("name", UNSPLIT)
def test_what_cannot_be_split_runs_as_one_batch(name):
    model = Net(UNSPLIT[name])
    job = InProcess(model, batch_of([3, 4]), rc.Mesh(2))
    assert_exact(job, model, batch_of([2, 2, 1, 1, 6]), 3, 5)


def test_a_failed_assertion_names_its_line():
    job = InProcess(Net(checked), batch_of([3, 4]), rc.Mesh(1))
    with pytest.raises(rc.RudaError, match=r"test_values\.py:\d+: AssertionError"):
        job.step([batch_of([3, 4], [3, 9])])


def test_chosen_rows_run_in_kernels_and_in_inference():
    model = Net(lambda m, h, mask, counts: F.mse_loss(m.second(h[mask]), h[mask]))
    program = rc.compile(model, batch_of([3, 4]))
    for batch in (batch_of([2, 5, 1]), batch_of([1])):
        torch.testing.assert_close(program.step(batch).global_mean(), model(**batch).detach())
        torch.testing.assert_close(program.infer(batch), model(**batch).detach())
    assert program.step(batch_of([0, 0])).global_mean() == 0
