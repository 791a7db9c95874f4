"""`--optimizer muon`, and checkpoints that are written while training goes on."""

import shutil
import threading
from functools import partial
from pathlib import Path

import pytest
import torch

from ruda_compile import Program
from ruda_compile.checkpoint import background
from ruda_compile.cli.train.resuming import read_run
from tests.cli.forked import Training, train
from tests.cli.train.test_adapters import save_start
from tests.cli.train.test_resume import RELEASED, printed
from tests.cli.train.test_run_folder import RUN, checkpoints
from tests.cli.train.test_tasks import llama, mean_loss


@pytest.mark.slow
def test_muon_is_torchs_with_adamw_beside_it_and_resumes_on_another_mesh(tmp_path):
    auto_class, batches = save_start(tmp_path, llama)
    options = ["--model", "start", "--data", "a.jsonl", "--batch-size", 5, "--out", "run", "--clip", 0]
    options += [
        "--optimizer",
        "muon",
        "--lr",
        0.01,
        "--weight-decay",
        0.5,
        "--schedule",
        "constant",
        "--warmup",
        0,
    ]

    steps = train(tmp_path, *options, "--steps", 2, "--ranks", 2)
    steps += train(tmp_path, "--resume", "--out", "run", "--steps", 4, "--ranks", 1)

    model = auto_class.from_pretrained(tmp_path / "start")
    hidden, tables, norms = (
        [each for name, each in model.named_parameters() if any(word in name for word in words)]
        for words in (["proj"], ["embed", "head"], ["norm"])
    )
    muon = torch.optim.Muon(hidden, 0.01, 0.5, adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW(
        [{"params": tables}, {"params": norms, "weight_decay": 0}], 0.01, weight_decay=0.5
    )
    for step in steps:
        loss = mean_loss(model, batches)[0]
        # Muon's iteration is in bfloat16, which magnifies the gradients' last bits.
        assert step["loss"] == pytest.approx(loss.item(), rel=1e-3)
        loss.backward()
        muon.step()
        adamw.step()
        model.zero_grad()


def hold_the_writer(fails):
    """The save of step 4 stays unwritten until step 6 has run, so a run that waits for it hangs."""
    released, write, step, calls = threading.Event(), background.write_shard, Program.step, []

    def held_write(*arguments):
        assert released.wait(60)
        if fails:
            raise OSError("the disk is gone")
        return write(*arguments)

    def counted_step(*arguments):
        calls.append(None)
        if len(calls) == 4:  # step 4, the check of its update, and steps 5 and 6
            assert checkpoints_in_place() == {"checkpoint": 3}
            released.set()
        return step(*arguments)

    background.write_shard, Program.step = held_write, counted_step


def checkpoints_in_place():
    return {path.name: read_run(path).step for path in Path("whole").glob("checkpoint*")}


@pytest.mark.slow
@pytest.mark.parametrize("fails", [False, True])
def test_steps_go_on_during_a_save_and_older_checkpoints_outlast_it(tmp_path, fails):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    options = [*RUN, "--out", "whole", "--resume", "--steps", 8, "--save-every", 4, "--keep-checkpoints", 1]

    result = Training(tmp_path, *options, before=partial(hold_the_writer, fails)).result()

    assert [step["step"] for step in printed(result)] == [4, 5, 6, 7, 8], result.stderr
    assert (result.returncode, "the disk is gone" in result.stderr) == (int(fails), fails)
    assert checkpoints(tmp_path / "whole")["checkpoint"] == 8
    assert not (tmp_path / "whole" / ".checkpoint").exists()


def test_a_run_keeps_its_optimizer(tmp_path, job_of):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    assert "began with --optimizer adamw" in job_of("--resume", "--out", "whole", "--optimizer", "muon")
