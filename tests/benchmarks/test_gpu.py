import json

import pytest

from benchmarks.gpu.__main__ import _CHECKS, main
from tests import ROOT
from tests.kernels.gpu.conftest import device  # noqa: F401
from tests.pool import process_context


@pytest.mark.slow
@pytest.mark.usefixtures("device")
def test_the_gpu_command_runs_at_toy_sizes(tmp_path):
    assert main(["--toy", "--json", str(tmp_path / "gpu.json")]) == 0

    results = json.loads((tmp_path / "gpu.json").read_text())
    assert [row["passed"] for row in results["checks"]] == [1]
    assert {row["target"] for row in results["kernels"]} == {"triton", "cuda"}
    assert results["steps"][0]["losses"][-1] < results["steps"][0]["losses"][0]


class Selecting:
    """A pytest plugin that notes the tests that a selection leaves."""

    def pytest_collection_finish(self, session):
        self.count = len(session.items)


def selected_counts():
    counts = []
    for selection in _CHECKS:
        pytest.main(["--collect-only", "-qq", *selection], [plugin := Selecting()])
        counts.append(plugin.count)
    return counts


@pytest.mark.slow
def test_every_check_of_the_gpu_command_selects_tests(monkeypatch):
    monkeypatch.chdir(ROOT)
    with process_context().Pool(1) as pool:
        counts = pool.apply(selected_counts)
    assert [selection for selection, count in zip(_CHECKS, counts, strict=True) if not count] == []
