import json

import pytest

from ruda_compile.cli.doctor import checks
from ruda_compile.cli.main import main
from tests.cli.running import json_lines, ruda_compile


@pytest.mark.slow
def test_this_machine_is_healthy():
    findings = {line["check"]: line for line in json_lines(ruda_compile("doctor", "--json"))}
    assert findings["C++ compiler"]["status"] == findings["collective"]["status"] == "ok"
    assert all(line["remedy"] for line in findings.values() if line["status"] == "absent")


def test_each_failure_comes_with_its_remedy_and_stops_no_other_check(monkeypatch, capsys, tmp_path):
    def no_ranks(*_):
        raise OSError("too many open files")

    shared = tmp_path / "shared"
    shared.mkdir()
    shared.chmod(0o777)
    monkeypatch.setenv("RUDA_CACHE_DIR", str(shared))
    monkeypatch.setenv("CXX", str(tmp_path / "missing"))
    monkeypatch.setattr(checks, "launch", no_ranks)

    assert main(["doctor", "--json"]) == 1
    printed = capsys.readouterr()
    said = {
        line["check"]: line["detail"] + line["remedy"] for line in map(json.loads, printed.out.splitlines())
    }
    assert "failed: kernel cache, C++ compiler, collective." in printed.err
    assert "RUDA_CACHE_DIR" in said["kernel cache"] and "set CXX" in said["C++ compiler"]
    assert "too many open files" in said["collective"] and "GLOO_SOCKET_IFNAME" in said["collective"]
    assert "MLIR" in said
