import json

import pytest
import torch.distributed as dist

from ruda_compile.cli.main import main


@pytest.fixture
def inspect(capsys, config_folder):
    folder = config_folder()

    def run(*arguments, status=0):
        assert main(["inspect", "--model", str(folder), *map(str, arguments)]) == status
        assert not dist.is_initialized()
        return capsys.readouterr()

    return run


def test_the_summary_says_how_to_see_more(inspect):
    text = inspect("--ranks", 64).out
    assert "64" in text
    assert "--after PASS, one of capture" in text
    assert "--code" in text


def test_the_graph_changes_between_the_first_pass_and_the_last(inspect):
    answer = json.loads(inspect("--ranks", 2, "--after", "capture", "--json").out)
    last = inspect("--ranks", 2, "--after", list(answer["passes"])[-1]).out
    assert answer["collectives"]
    assert "gather" in last
    assert last.strip() != answer["graph"].strip()


def test_an_unknown_pass_is_refused_with_the_known_ones(inspect):
    assert "--after takes: capture" in inspect("--after", "polish", status=2).err


@pytest.mark.parametrize("target", ["cpu", "triton", "cuda"])
def test_emitted_files_are_the_printed_code_and_need_no_compiler(inspect, tmp_path, monkeypatch, target):
    monkeypatch.setenv("PATH", "")
    folder = tmp_path / "code"
    printed = inspect("--target", target, "--code", "--emit", folder).out

    files = [file for file in folder.rglob("[!.]*") if file.is_file()]
    assert len(files) > 1
    for file in files:
        assert f"==> {file.relative_to(folder)} <==\n{file.read_text().rstrip()}" in printed
