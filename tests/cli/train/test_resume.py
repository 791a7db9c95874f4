"""A run that is stopped and resumed repeats the unbroken one."""

import json
import os
import pty
import select
import shutil
import signal
import subprocess
import sys
import termios
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from ruda_compile.cli.train.options import learning_rate_at
from ruda_compile.cli.train.resuming import read_run
from tests import ROOT
from tests.cli.forked import Training, train
from tests.cli.reading import write_records

STEPS = 120
RUN = ["--steps", STEPS, "--seq-len", 16, "--batch-size", 3]
RELEASED = Path(__file__).with_name("run_folder_1")


def losses(steps):
    return {step["step"]: step["loss"] for step in steps}


def printed(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.mark.slow
def test_interrupting_saves_and_killing_loses_only_the_steps_since_the_last_save(tmp_path, config_folder):
    options = ["--model", config_folder(attention_dropout=0.3), "--ranks", 2, *RUN]
    unbroken = losses(train(tmp_path, *options, "--out", "unbroken", "--save-every", 0))
    assert not (tmp_path / "unbroken" / "checkpoint").exists()

    interrupted = Training(tmp_path, *options, "--out", "run").signal_after(2, signal.SIGINT)
    killed = Training(tmp_path, "--resume", "--out", "run", "--save-every", 4).signal_after(6, signal.SIGKILL)
    rest = train(tmp_path, "--resume", "--out", "run", "--save-every", 0)

    first, second = printed(interrupted), printed(killed)
    assert (interrupted.returncode, killed.returncode) == (130, -signal.SIGKILL)
    assert f"Step {len(first)} is saved" in interrupted.stderr and second[0]["step"] == len(first) + 1
    # The kill may also cost the one checkpoint that was being written.
    saves = [len(first), *(step["step"] for step in second if step["step"] % 4 == 0)]
    assert rest[0]["step"] - 1 in [*saves[-2:], second[-1]["step"] + -second[-1]["step"] % 4]
    assert all(step["loss"] == unbroken[step["step"]] for step in first + second + rest)
    assert rest[-1]["step"] == STEPS
    ours, theirs = (load_file(tmp_path / name / "model.safetensors") for name in ("run", "unbroken"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([], ["--ranks", 3]),
        (["--tensor-parallel", 2], ["--replicas", 2]),
        (["--pipeline-parallel", 2], ["--context-parallel", 2]),
    ],
    ids=str,
)
def test_a_terminated_run_goes_on_with_another_mesh(tmp_path, first, second):
    options = [*RUN, "--lr", 3e-4, "--steps", 40]
    unbroken = losses(train(tmp_path, *options, "--out", "unbroken"))

    stopped = Training(tmp_path, *options, *first, "--out", "run").signal_after(2, signal.SIGTERM)
    rest = train(tmp_path, "--resume", "--out", "run", *second)

    assert stopped.returncode == 128 + signal.SIGTERM
    assert losses(printed(stopped) + rest) == pytest.approx(unbroken, rel=1e-4)


def test_one_command_starts_and_resumes_and_no_other_job_touches_the_run(tmp_path, config_folder, job_of):
    data, out = tmp_path / "data.txt", tmp_path / "run"
    data.write_text("Some words to learn, and then some more of them.")
    command = ["--model", config_folder(), "--data", data, "--out", out, *RUN, "--steps", 10**6, "--resume"]

    live = Training(tmp_path, *command)
    live.wait_for(2)
    assert "Another job is writing to" in job_of(*command)
    assert "Another job is writing to" in job_of("--out", out, "--overwrite")
    stopped = live.signal_after(2, signal.SIGHUP)
    assert stopped.returncode == 128 + signal.SIGHUP
    assert job_of(*command).saved.step == len(printed(stopped))

    before = files_in(out)
    assert "Add --resume to continue" in job_of("--out", out)
    assert "began with --batch-size 3" in job_of(*command, "--batch-size", 4)
    assert "began without --lora" in job_of(*command, "--lora", 4)
    assert "steps already" in job_of(*command, "--steps", 1)
    data.write_text("Other words to learn, and then some more of them")
    assert "data or the tokenizer has changed" in job_of(*command)
    assert before == files_in(out)


def files_in(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.slow
def test_whole_epochs_are_resumed_and_extended_where_they_ended(tmp_path, config_folder):
    write_records(tmp_path / "a.jsonl", [{"text": "x" * 2**power} for power in range(5)])
    options = ["--model", config_folder(), "--data", "a.jsonl", "--batch-size", 2, "--out", "run"]

    first = train(tmp_path, *options, "--epochs", 1)
    rest = train(tmp_path, "--resume", "--out", "run", "--epochs", 2)

    assert [step["epoch"] for step in first + rest] == [0.4, 0.8, 1, 1.4, 1.8, 2]
    assert sum(step["tokens"] for step in first) == sum(step["tokens"] for step in rest) == 31


@pytest.mark.parametrize("run", ["whole", pytest.param("lora", marks=pytest.mark.slow)])
def test_a_run_of_the_first_release_goes_on_with_its_own_settings(tmp_path, run):
    """That release wrote the folders after 3 steps, and the losses of 6 unbroken steps."""
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)

    steps = train(tmp_path, "--resume", "--out", run, "--model", "base", "--data", "data.jsonl", "--steps", 4)
    steps += train(tmp_path, "--resume", "--out", run, "--steps", 6)

    expected = json.loads((RELEASED / "losses.json").read_text())[run]
    assert [step["loss"] for step in steps] == pytest.approx(expected[3:], rel=1e-5)
    (weights,) = (tmp_path / run).glob("*.safetensors")
    assert {each.dtype for each in load_file(weights).values()} == {torch.float32}


def test_the_cosine_schedule_is_torchs():
    class Options:
        lr, steps, warmup, schedule = 0.5, 12, 2, "cosine"

    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
    for step in range(3, 13):
        assert learning_rate_at(step, Options) == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()


@pytest.mark.slow
def test_closing_the_terminal_saves_the_run(tmp_path):
    ours, theirs = pty.openpty()
    # Opening the terminal makes it the new session's own.
    command = 'exec "$0" -m ruda_compile train --steps 100000 --save-every 0 --out run >&0 2>&0'
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    termios.tcsetwinsize(theirs, (24, 160))
    job = subprocess.Popen(
        ["bash", "-c", f"exec <>{os.ttyname(theirs)}; {command}", sys.executable],
        cwd=tmp_path,
        env=environment,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # the tests may run under nohup
    )
    shown = b""
    while b"tokens/s" not in shown and job.poll() is None:
        shown += os.read(ours, 4096) if select.select([ours], [], [], 1)[0] else b""
    os.close(theirs)
    os.close(ours)

    try:
        assert job.wait(120) == 128 + signal.SIGHUP
    finally:
        job.kill()
    assert read_run(tmp_path / "run" / "checkpoint").step > 0
