"""A head whose classes are split over ranks, on every target's kernels, against the whole head."""

import pytest
import torch

import ruda_compile as rc
from ruda_compile import ops
from ruda_compile.codegen.targets import target_named
from ruda_compile.distributed.in_process import run_in_process
from ruda_compile.runtime.resharding import ReshardingContext
from tests.kernels.gpu.checks import assert_matches
from tests.kernels.gpu.conftest import device, dtype

__all__ = ["device", "dtype"]

CLASSES = 211


@pytest.mark.parametrize("target", ["cpu", "triton", "cuda"])
@pytest.mark.parametrize(
    "rule", [(-100, 0.0, 1.0, 0.0), (5, 0.1, 0.7, 2.0)], ids=["plain", "smoothed and capped"]
)
def test_the_parts_add_up_to_the_whole_head(device, dtype, target, rule, monkeypatch):
    library, place = target_named(target).library, "cpu" if target == "cpu" else device
    monkeypatch.setattr(library, "logit_chunk_bytes", 16 * 71 * dtype.itemsize)
    hidden, weight, bias = (
        torch.randn(shape, device=place).to(dtype) for shape in ((21, 8), (CLASSES, 8), CLASSES)
    )
    labels = torch.randint(140, (21,), device=place).index_fill(
        0, torch.tensor([2, 7], device=place), rule[0]
    )
    class_weights = torch.rand(CLASSES, device=place) if rule[1] else None
    if class_weights is None:
        bias[140:] = -torch.inf  # all the classes of the last rank
    options = (
        labels,
        class_weights,
        rule,
        torch.rand(21, device=place),
        torch.tensor(0.5, device=place),
        (True,) * 3,
    )

    def on_rank(ranks):
        classes = ReshardingContext({}, ranks).class_range(labels, "tensor", (0, 1, ((CLASSES, 1),)), CLASSES)
        head = hidden, weight[classes.own], bias[classes.own]
        return *library.linear_cross_entropy(*head, *options, classes), library.linear_row_losses(
            *head, *options[:3], classes
        )

    total, d_hidden, d_weight, d_bias, losses = zip(
        *run_in_process(rc.Mesh(1, tensor=3), library, on_rank), strict=True
    )
    actual = sum(total), sum(d_hidden), torch.cat(d_weight), torch.cat(d_bias), sum(losses)
    whole = hidden, weight, bias
    expected = *ops.linear_cross_entropy(*whole, *options), ops.linear_row_losses(*whole, *options[:3])
    for ours, theirs in zip(actual, expected, strict=True):
        assert_matches(ours, theirs, 1e-5 if dtype == torch.float32 else 3e-2)
