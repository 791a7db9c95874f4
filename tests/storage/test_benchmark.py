import pytest

from benchmarks import storage


@pytest.mark.slow
def test_the_memory_benchmark_runs_at_toy_size():
    rows = storage.measure("toy", ranks=2)
    assert len({row["operation"] for row in rows}) == 6
    assert all(row["largest_tensor_bytes"] == 512 * 64 * 4 for row in rows)
    assert rows[0]["limit_bytes"] == 1.25 * rows[0]["model_bytes"] / 2 + 512 * 64 * 4
