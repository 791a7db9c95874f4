import json

import pytest

from benchmarks.gpu.__main__ import _CHECKS, main


@pytest.mark.slow
def test_the_gpu_command_runs_at_toy_sizes(device, tmp_path):
    assert main(["--toy", "--json", str(tmp_path / "gpu.json")]) == 0

    results = json.loads((tmp_path / "gpu.json").read_text())
    assert [row["passed"] for row in results["checks"]] == [1]
    assert {row["target"] for row in results["kernels"]} == {"triton", "cuda"}
    assert results["steps"][0]["losses"][-1] < results["steps"][0]["losses"][0]


def test_every_check_of_the_gpu_command_names_tests_that_exist(pytestconfig):
    for path, *selection in _CHECKS:
        source = (pytestconfig.rootpath / path).read_text()
        words = {word.strip("()") for word in " ".join(selection[1:]).split()} - {
            "and",
            "or",
            "triton",
            "cuda",
        }
        assert [word for word in words if word not in source] == []
