import pytest

from benchmarks import trainers


@pytest.mark.slow
def test_the_trainers_benchmark_runs_at_toy_size():
    result = trainers.compare("DPO", "toy", steps=1)

    assert result["loss_gap"] < trainers.LOSS_TOLERANCE
    assert [len(row["losses"]) for row in result["systems"].values()] == [2, 2, 2]
    assert "speed against fsdp2-eager" in trainers.format_result(result)
