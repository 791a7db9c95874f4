import sys

import pytest
import torch

from benchmarks import storage


@pytest.mark.slow
def test_the_memory_benchmark_runs_at_toy_size():
    rows = storage.measure("toy", ranks=2)
    assert len({row["operation"] for row in rows}) == 8
    assert [row["hold_up"] > 0 for row in rows if "hold_up" in row] == [True] * 2
    assert all(0 <= row["rise_bytes"] < 2**30 and row["seconds"] > 0 for row in rows)


def rise_after_an_earlier_peak(size):
    results = {}
    torch.ones(4 * size, dtype=torch.uint8)
    with storage._measured(results, "freed again"):
        torch.ones(size, dtype=torch.uint8)
    return results["freed again"][0]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_benchmark_sees_an_operations_own_peak(ranks):
    assert ranks.run(2, rise_after_an_earlier_peak, 2**26) == pytest.approx([2**26] * 2, rel=0.1)
