"""A run that is stopped and resumed repeats the unbroken one."""

import json
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file

from ruda_compile.cli.main import main
from ruda_compile.cli.train_options import learning_rate_at
from tests.cli.forked import Training, train

STEPS = 120
RUN = [
    "--steps",
    STEPS,
    "--seq-len",
    16,
    "--batch-size",
    3,
    "--schedule",
    "cosine",
    "--warmup",
    3,
    "--clip",
    1,
]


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
    assert rest[0]["step"] % 4 == 1 and rest[0]["step"] > second[-1]["step"] - 4
    assert all(step["loss"] == unbroken[step["step"]] for step in first + second + rest)
    assert rest[-1]["step"] == STEPS
    ours, theirs = (load_file(tmp_path / name / "model.safetensors") for name in ("run", "unbroken"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.slow
def test_a_terminated_run_goes_on_with_another_mesh(tmp_path):
    options = [*RUN, "--lr", 3e-4, "--steps", 40]
    unbroken = losses(train(tmp_path, *options, "--out", "unbroken"))

    stopped = Training(tmp_path, *options, "--out", "run").signal_after(2, signal.SIGTERM)
    rest = train(tmp_path, "--resume", "--out", "run", "--ranks", 3)

    assert stopped.returncode == 128 + signal.SIGTERM
    assert losses(printed(stopped) + rest) == pytest.approx(unbroken, rel=1e-4)


def test_what_would_lose_or_falsify_a_run_is_refused(tmp_path, config_folder, capsys, monkeypatch):
    data, out = tmp_path / "data.txt", tmp_path / "run"
    data.write_text("Some words to learn, and then some more of them.")
    options = ["--model", config_folder(attention_dropout=0.3), "--data", data, "--out", out, *RUN]
    Training(tmp_path, *options, "--steps", 10_000).signal_after(2, signal.SIGINT)
    before = {file: file.read_bytes() for file in out.rglob("*") if file.is_file()}
    monkeypatch.setattr("ruda_compile.runtime.launch.launch", lambda *_, **__: pytest.fail("ranks started"))
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)

    def refusal(*arguments):
        assert main(["train", "--out", str(out), *map(str, arguments)]) == 2
        return capsys.readouterr().err

    assert "Add --resume to continue" in refusal()
    assert "began with --batch-size 3" in refusal("--resume", "--batch-size", 4)
    assert "began without --lora" in refusal("--resume", "--lora", 4)
    assert "steps already" in refusal("--resume", "--steps", 1)
    data.write_text("Other words to learn, and then some more of them")
    assert "data or the tokenizer has changed" in refusal("--resume")
    assert before == {file: file.read_bytes() for file in out.rglob("*") if file.is_file()}

    (out / "checkpoint" / "manifest.json").write_text("{")
    assert "is damaged" in refusal("--resume")
    shutil.rmtree(out / "checkpoint")
    assert "There is no checkpoint" in refusal("--resume")
    (out / "checkpoint").mkdir()
    (out / "checkpoint" / "thesis.tex").write_text("years of work")
    assert "did not write" in refusal()


def test_the_cosine_schedule_is_torchs():
    class Options:
        lr, steps, warmup, schedule = 0.5, 12, 2, "cosine"

    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
    for step in range(3, 13):
        assert learning_rate_at(step, Options) == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
