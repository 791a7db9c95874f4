"""Bad input gets one line that names the cause, before any rank starts."""

import os

import pytest
import torch

from ruda_compile.cli.main import build_parser, main
from ruda_compile.cli.options import mesh_of
from tests.cli.running import python

NOTICES = ("starts from random ones.", "as a demonstration.")


@pytest.fixture
def refusal(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "ruda_compile.distributed.launch.launch", lambda *_, **__: pytest.fail("ranks started")
    )
    threads = torch.get_num_threads()

    def run(*arguments):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        output = capsys.readouterr()
        assert (status, output.out) == (2, "")
        assert not os.path.exists("out")
        (line,) = (line for line in output.err.splitlines() if not line.endswith(NOTICES))
        return line

    yield run
    torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required: COMMAND"),
        ("train --steps 0", "--steps: must be at least 1"),
        ("train --ranks two", "--ranks: needs a whole number"),
        ("train --seq-len 1", "--seq-len: must be at least 2"),
        ("train --lr nan", "--lr: needs a finite number"),
        ("train --lr=-1", "--lr: needs a finite number"),
        ("train --ranks 3 --expert-parallel 2", "2 does not divide the number of ranks, 3"),
        ("inspect --ranks 3 --expert-parallel 2", "2 does not divide the number of ranks, 3"),
        ("train --data absent.txt", "Cannot read absent.txt: No such file"),
        ("train --eval-every 5", "Give --eval-data or --eval-split too"),
        ("train --field answer=a", "needs ROLE=NAME"),
        ("train --task seq2seq", "no seq2seq model. It suits --task causal or classification"),
        ("train --data .", "Cannot read the folder ."),
        ("train --ranks 5000", "each is a process"),
        ("train --expert-parallel 5000", "each is a process"),
        ("verify --ranks 5000", "each is a process"),
        ("train --batch-size 100000000", "--batch-size: must be at most"),
        ("train --batch-size 100000", "the data has only 53"),
        ("train --epochs 1 --steps 1", "not allowed with"),
        ("train --resume --overwrite", "not allowed with"),
        ("train --lora-alpha 4", "Give --lora too"),
        ("train --lora 2 --lora-targets w9", "no layer 'w9'. --lora-targets takes experts, k_proj"),
        ("train --lora 2 --lora-dropout 0.1", "no dropout for the adapters of experts"),
        ("train --adapter .", "has no adapter_config.json"),
        ("train --resume --out typo", "There is no checkpoint in typo"),
        ("train --model ./absent", "There is no folder ./absent"),
        ("train --model .", "not a folder with a config.json"),
        ("train --model not@a@name", "Cannot load the model not@a@name"),
        ("train --model absent.module:build", "No module named 'absent'"),
        ("inspect --model os:getcwd", "os:getcwd returned str"),
        ("train --seq-len 5000", "the model has 2048 positions"),
    ],
)
def test_bad_options(refusal, arguments, message):
    assert message in refusal(*arguments.split())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vocab_size": 100}, "too few for the byte tokenizer"),
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "is a BertForMaskedLM model"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "sees the whole text at once"),
        ({"model_type": "t5"}, "a seq2seq model learns from records with `source` and `target`"),
    ],
)
def test_unsuitable_models(refusal, config_folder, changes, message):
    assert message in refusal("train", "--model", config_folder(**changes))


def test_a_foreign_output_folder(refusal, tmp_path):
    (tmp_path / "thesis.tex").write_text("years of work")
    assert "did not write" in refusal("train", "--out", tmp_path)
    assert "did not write" in refusal("inspect", "--emit", tmp_path)


def test_ranks_that_contradict_torchrun(refusal, monkeypatch):
    for name, value in {
        "RANK": "0",
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "0",
    }.items():
        monkeypatch.setenv(name, value)
    assert "torchrun started 2" in refusal("train", "--ranks", 4)


@pytest.mark.parametrize(
    ("arguments", "sizes"),
    [
        ("", (1, 2)),
        ("--ranks 3", (3, 1)),
        ("--ranks 4", (2, 2)),
        ("--expert-parallel 1", (2, 1)),
        ("--model m", (1, 1)),
        ("--model m --ranks 2", (2, 1)),
        ("--model m --expert-parallel 4", (1, 4)),
    ],
)
def test_default_meshes(arguments, sizes):
    mesh = mesh_of(build_parser().parse_args(["train", *arguments.split()]))
    assert (mesh.data, mesh.expert) == sizes


@pytest.mark.parametrize("arguments", ["--help", "train --help", "train --data absent.txt"])
def test_help_and_early_errors_do_not_wait_for_torch(arguments):
    imports = python("-X", "importtime", "-m", "ruda_compile", *arguments.split()).stderr
    assert "ruda_compile.cli.train.command" in imports
    assert "torch" not in imports
