"""Nothing that was trained is lost, and what a run will need is checked before its first step."""

import json
import shutil
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from ruda_compile import Program
from ruda_compile.cli.main import main
from ruda_compile.cli.train import memory
from ruda_compile.cli.train.resuming import read_run
from ruda_compile.cli.train.run_folder import RunFolder
from tests.cli.forked import Training, train
from tests.cli.reading import write_records
from tests.cli.train.test_resume import RELEASED, files_in, printed

RUN = [
    "--model",
    "base",
    "--data",
    "data.jsonl",
    "--ignore-field",
    "note",
    "--seq-len",
    16,
    "--batch-size",
    3,
]


@pytest.fixture
def folder(tmp_path):
    """With a base, its data, and the finished runs `whole` and `lora`."""
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    return tmp_path


def checkpoints(run):
    return {path.name: read_run(path).step for path in run.glob("*checkpoint*")}


@pytest.mark.parametrize("run", ["whole", "lora"])
def test_no_command_replaces_a_result_unasked(folder, job_of, capsys, run):
    def refusals():
        before = files_in(folder)
        assert main(["inspect", "--emit", run]) == 2 and "folder of a training run" in capsys.readouterr().err
        messages = [job_of(*RUN, "--out", run, *resume) for resume in ([], ["--resume"])]
        assert files_in(folder) == before
        return messages

    assert "holds a run that has finished" in refusals()[0]
    (folder / run / "checkpoint" / "manifest.json").write_text("{")
    assert all("is damaged" in message for message in refusals())
    (folder / run / "checkpoint" / "manifest.json").unlink()
    assert all("has shards but no manifest.json" in message for message in refusals())
    shutil.rmtree(folder / run / "checkpoint")
    assert all("holds a finished result" in message for message in refusals())
    assert job_of(*RUN, "--out", run, "--overwrite").saved is None


def test_a_result_never_goes_where_its_run_starts_from(folder, job_of):
    (folder / "out").mkdir()
    (folder / "whole").rename(folder / "out" / "tiny")
    (folder / "link").symlink_to(folder / "out" / "tiny")

    assert str(job_of("--model", "out/tiny").out.path) == "out/tiny-tuned"
    for flags in ([], ["--overwrite"], ["--lora", 2]):
        assert "would replace the model" in job_of("--model", "link", "--out", "out/tiny", *flags)


def test_the_last_checkpoints_and_the_best_are_kept_with_options_and_metrics(folder):
    write_records(folder / "other.jsonl", [{"text": "The quiz: 7 x 8?"}])
    options = [*RUN, "--eval-data", "other.jsonl", "--lr", 0.2, "--save-every", 2, "--steps", 16]

    lines = printed(Training(folder, *options, "--out", "run", "--export-best").result())

    scores = {line["step"]: line["eval_loss"] for line in lines if "eval_loss" in line}
    assert list(scores) == list(range(0, 17, 2))
    best = min(range(2, 17, 2), key=scores.get)
    assert best < 14
    assert checkpoints(folder / "run") == {f"checkpoint-{best}": best, "checkpoint-14": 14, "checkpoint": 16}
    assert list(map(json.loads, (folder / "run" / "metrics.jsonl").read_text().splitlines())) == lines
    assert json.loads((folder / "run" / "options.json").read_text())["lr"] == 0.2
    (shard,) = (folder / "run" / f"checkpoint-{best}").glob("*.safetensors")
    result = AutoModelForCausalLM.from_pretrained(folder / "run")
    assert result.dtype == torch.bfloat16  # the source's
    assert torch.equal(result.model.norm.weight, load_file(shard)["parameter/model.norm.weight"].bfloat16())


@pytest.mark.slow
@pytest.mark.parametrize("saving", [["--save-every", 1], ["--save-every", 0], ["--eval-data", "data.jsonl"]])
@pytest.mark.parametrize("lr", [1e30, 1e300])
def test_an_update_that_diverges_replaces_nothing(folder, saving, lr):
    def weights():
        return {
            file: content
            for file, content in files_in(folder / "whole").items()
            if file.suffix == ".safetensors"
        }

    before = weights()
    result = Training(folder, *RUN, "--out", "whole", "--resume", "--steps", 4, "--lr", lr, *saving).result()

    assert result.returncode == 1 and "Try a lower --lr. Step 3 is saved" in result.stderr
    assert weights() == before


@pytest.mark.slow
def test_overwriting_removes_the_old_run_only_for_a_new_one_and_keeps_the_users_copies(folder):
    run = folder / "whole"
    shutil.copytree(run / "checkpoint", run / "checkpoint-1")
    before = files_in(run)
    assert Training(folder, *RUN, "--out", run, "--overwrite", "--lr", 1e30).result().returncode == 1
    assert {
        file: content for file, content in files_in(run).items() if file.name[0] != "."
    }.items() <= before.items()
    assert checkpoints(run) == {"checkpoint": 3, "checkpoint-1": 3}

    train(folder, *RUN, "--out", run, "--overwrite", "--steps", 2, "--save-every", 1)
    assert checkpoints(run) == {"checkpoint": 2, "checkpoint-1.1": 1, "checkpoint-1": 3}
    train(folder, *RUN, "--out", run, "--overwrite", "--steps", 2, "--save-every", 0, "--lora", 2)
    assert checkpoints(run) == {"checkpoint-1": 3} and not (run / "model.safetensors").exists()


def die_between_the_renames():
    def place(self, name_for_previous):
        self.checkpoint.rename(self.path / name_for_previous)
        raise SystemExit(9)

    RunFolder.place_checkpoint = place


@pytest.mark.slow
def test_a_kill_while_checkpoints_change_places_loses_nothing(folder):
    command = [*RUN, "--out", "whole", "--resume", "--steps", 5, "--save-every", 1]
    assert Training(folder, *command, before=die_between_the_renames).result().returncode == 9

    assert [step["step"] for step in train(folder, *command)] == [5]
    assert checkpoints(folder / "whole") == {"checkpoint-4": 4, "checkpoint": 5}


def leave_free(size):
    shutil.disk_usage = lambda _: SimpleNamespace(free=size)


@pytest.mark.slow
def test_disk_space_and_file_names_are_checked_before_the_first_step(folder):
    def attempt(free, *more):
        return Training(folder, *RUN, "--steps", 2, *more, before=partial(leave_free, free)).result()

    # The base has 2,520 parameters: 12 bytes each in a checkpoint, and 2 in the result.
    refused = attempt(14 * 2520 - 1)
    assert (refused.returncode, refused.stdout) == (2, "") and "of disk space" in refused.stderr
    assert not (folder / "out").exists()
    assert attempt(2 * 2520, "--save-every", 0).returncode == 0

    (folder / "lora" / "config.json").write_text("mine")
    refused = attempt(10**9, "--out", "lora", "--overwrite")
    assert (refused.returncode, refused.stdout) == (2, "") and "config.json was not written" in refused.stderr


def set_memory(free, total):
    memory.free_memory, memory.total_memory = lambda: free, lambda: total


def fail_to_allocate():
    Program.step = lambda *_: torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.slow
def test_a_step_is_split_to_fit_and_running_out_of_memory_is_one_message(folder):
    def attempt(before, *more):
        return Training(folder, *RUN, "--steps", 2, "--overwrite", *more, before=before).result()

    whole, split = attempt(None), attempt(partial(set_memory, 1, 2**40))
    assert "runs 1 of its 3 rows at a time" in split.stderr and "at a time" not in whole.stderr
    assert [step["loss"] for step in printed(split)] == pytest.approx(
        [step["loss"] for step in printed(whole)]
    )

    for before in (partial(set_memory, 1, 1000), partial(set_memory, 1, 21_000), fail_to_allocate):
        result = attempt(before, "--ranks", 2)
        assert result.returncode == 1 and "Traceback" not in result.stderr
        assert result.stderr.count("Out of memory") == 1 and "use --lora 16" in result.stderr
