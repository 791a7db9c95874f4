"""`--config` gives what the same options give on the command line."""

import argparse

import pytest

from ruda_compile.cli.config_files import fill_from_config
from ruda_compile.cli.main import build_parser
from ruda_compile.cli.train.options import RIVALS, train_actions
from ruda_compile.errors import UsageError

TYPED = "--data a.csv b.csv --lr 1e-4 --steps 10 --pack --out no --field prompt=q --field prompt=r --lora 8"
YAML = """# a comment
data: [a.csv, b.csv]
LR: 1e-4
steps: 010
pack: yes
out: no
field: {prompt: [q, r]}
--lora: 8
eval-data:
resume: false
"""
JSON = """{"data": ["a.csv", "b.csv"], "lr": 1e-4, "steps": 10.0, "pack": true, "out": "no",
"field": ["prompt=q", "prompt=r"], "lora": "8", "eval_data": null}"""
TOML = """data = ["a.csv", "b.csv"]
lr = 1e-4
steps = 10
pack = true
out = "no"
lora = 8
[field]
prompt = ["q", "r"]
"""


def options_of(file, typed=""):
    options = build_parser().parse_args(["train", *typed.split()])
    if file is not None:
        options.config = file
        fill_from_config(options, train_actions(), RIVALS)
    return argparse.Namespace(**vars(options) | {"config": None})


@pytest.mark.parametrize(("name", "text"), [("a.yaml", YAML), ("a.JSON", JSON), ("a.toml", TOML)])
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_each_format_gives_the_typed_options(tmp_path, name, text, encoding, newline):
    (tmp_path / name).write_text(text, encoding, newline=newline)
    assert options_of(tmp_path / name) == options_of(None, TYPED)


def test_the_command_line_wins_even_with_a_zero_a_list_or_a_rival(tmp_path):
    (file := tmp_path / "a.yml").write_text(
        "{clip: 2, data: a, epochs: 2, resume: true, pack: true, seed: 3}"
    )
    typed = "--clip 0 --data b --steps 5 --overwrite --no-pack"
    assert options_of(file, typed) == options_of(None, f"{typed} --seed 3")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "epoch: 2", "no option 'epoch'. Did you mean epochs?"),
        ("a.yaml", "config: b.yaml", "no option 'config'"),
        ("a.yaml", "lr: 0,001", "lr needs a finite number .* not '0,001'"),
        ("a.yaml", "schedule: cos", "schedule needs one of constant, linear, cosine"),
        ("a.yaml", "pack: maybe", "pack needs true or false"),
        ("a.yaml", "lora: {r: 8}", "lora needs one word or number"),
        ("a.json", '{"steps": true}', "steps needs one word or number"),
        ("a.yaml", "lr: 1\nlr: 2", "lr is given twice"),
        ("a.json", '{"lr": 1, "lr": 2}', "lr is given twice"),
        ("a.toml", "batch-size = 1\nbatch_size = 2", "batch_size is given twice"),
        ("a.yaml", "steps: 1\nepochs: 2", "--epochs and --steps exclude each other"),
        ("a.toml", "lr = 1\nout = run", "Cannot read .*line 2"),
        ("a.yaml", "lr=1", "holds no options"),
        ("a.ini", "lr=1", "End it in .yaml, .json or .toml"),
    ],
)
def test_a_mistake_is_named(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(UsageError, match=message):
        options_of(tmp_path / name)


def test_train_reads_it_before_it_chooses_a_folder(tmp_path, job_of):
    (tmp_path / "a.yaml").write_text("out: there\nsteps: 7\nranks: 1")
    job = job_of("--config", "a.yaml")
    assert (str(job.out.path), job.options.steps, job.options.ranks) == ("there", 7, 1)
