"""`ruda-compile train`, run as a user runs it."""

import json
import math
import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from ruda_compile.cli.built_in import byte_tokenizer
from ruda_compile.cli.data.loading import Loader
from ruda_compile.cli.main import build_parser
from ruda_compile.cli.models import find_model
from ruda_compile.cli.train import results
from ruda_compile.cli.train.job import TrainingJob
from ruda_compile.cli.train.launching import BUILT_IN_TEXT
from ruda_compile.cli.train.loop import train_rank
from ruda_compile.cli.train.options import fill_defaults
from ruda_compile.cli.train.run_folder import RunFolder
from ruda_compile.errors import RudaError
from tests import ROOT
from tests.cli.forked import Training, train
from tests.cli.reading import data_file, write_records
from tests.cli.running import json_lines, ruda_compile
from tests.cli.train.test_tasks import adamw

STORY = BUILT_IN_TEXT.read_text(encoding="utf-8")


def loss_on_story(name):
    tokens = AutoTokenizer.from_pretrained(name)(STORY[:400], return_tensors="pt")["input_ids"][:, :128]
    with torch.no_grad():
        return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(
            tokens, labels=tokens
        ).loss.item()


def test_the_demo_learns_and_transformers_loads_the_result(tmp_path):
    result = ruda_compile("train", "--steps", 30, "--json", cwd=tmp_path)

    steps = json_lines(result)
    assert "data=1 x expert=2" in result.stderr
    assert [step["step"] for step in steps] == list(range(1, 31))
    assert {step["tokens"] for step in steps} == {8 * 127}
    assert {step["all_tokens"] for step in steps} == {8 * 128}
    assert re.search(r"step 3/30: loss .*, lr .*, norm .* tokens/s, memory .* MiB, .* left", result.stderr)
    assert steps[0]["loss"] > 5
    assert steps[-1]["loss"] < 3
    assert loss_on_story(tmp_path / "out" / "small-moe") < 3


def eager_losses(data, *, steps, batch_size, lr):
    """With one step of warm-up, a cosine after it, and clipping at 1."""
    torch.manual_seed(0)
    model, _ = find_model(None).build()
    optimizer = adamw(model)
    rows = Loader("causal", byte_tokenizer(), 32).load([data_file(data)], training=True)
    losses = []
    for step in range(steps):
        loss = model(**rows.batch(rows.drawn(0, step * batch_size, batch_size))).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        for group in optimizer.param_groups:
            group["lr"] = lr * (1 + math.cos(math.pi * max(step - 1, 0) / (steps - 1))) / 2
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(
    ("mesh", "batch_size"),
    [
        pytest.param(["--ranks", 1], 3, id="one rank", marks=pytest.mark.slow),
        pytest.param(["--ranks", 3], 2, id="an empty rank"),
        pytest.param(["--ranks", 4, "--expert-parallel", 2], 5, id="2x2", marks=pytest.mark.slow),
    ],
)
def test_losses_are_those_of_eager_on_any_mesh(tmp_path, mesh, batch_size):
    steps = train(tmp_path, *short_run(tmp_path, batch_size), *mesh)

    expected = eager_losses(tmp_path / "data.jsonl", steps=4, batch_size=batch_size, lr=1e-3)
    assert [step["loss"] for step in steps] == pytest.approx(expected, rel=1e-4)


def short_run(folder, batch_size):
    documents = [STORY[start : start + 10 + start // 10] for start in range(0, 400, 40)]
    data = write_records(folder / "data.jsonl", [{"text": text} for text in documents])
    return ["--data", data, "--steps", 4, "--batch-size", batch_size, "--seq-len", 32, "--lr", 1e-3]


@pytest.mark.slow
def test_the_manuals_torchrun_command_gives_eagers_losses_and_listens_on_loopback_only(tmp_path):
    manual = (ROOT / "docs" / "reference" / "cli.md").read_text().replace("\\\n", " ")
    variable, value, flags = re.search(
        r"^(\w+)=(\w+) torchrun (.*) -m ruda_compile train", manual, re.M
    ).groups()
    command = [sys.executable, "-m", "torch.distributed.run", *flags.split(), "-m", "ruda_compile", "train"]
    environment, addresses = os.environ | {variable: value, "PYTHONPATH": str(ROOT)}, set()

    job = psutil.Popen(
        [*command, "--json", *map(str, short_run(tmp_path, 3))],
        cwd=tmp_path,
        env=environment,
        stdout=subprocess.PIPE,
    )
    while job.poll() is None:
        with suppress(psutil.Error):
            sockets = [each for process in (job, *job.children(True)) for each in process.net_connections()]
            addresses |= {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
        time.sleep(0.1)

    expected = eager_losses(tmp_path / "data.jsonl", steps=4, batch_size=3, lr=1e-3)
    assert [json.loads(line)["loss"] for line in job.stdout] == pytest.approx(expected, rel=1e-4)
    assert addresses == {"127.0.0.1"}


def train_on_own_machine(folder, differing, message):
    own = {name: folder / f"{name}{dist.get_rank() * (name == differing)}" for name in ("data", "out")}
    (folder / f"data{dist.get_rank()}").write_text(f"The copy on machine {dist.get_rank()}")
    dist.barrier()
    options = build_parser().parse_args(["train", "--batch-size", "2", "--precision", "fp32"])
    fill_defaults(options)
    job = TrainingJob(options, find_model(None), [data_file(own["data"])], [], RunFolder(own["out"]), None)
    job.prepare(reads_data=False)
    with mock.patch.object(results, "_SECONDS_TO_APPEAR", 0), pytest.raises(RudaError, match=message):
        train_rank(job)


@pytest.mark.parametrize(
    ("differing", "message"), [("data", "disagree on the --data"), ("out", "Rank 1 does not see the --out")]
)
def test_machines_that_do_not_share_data_or_output_do_not_start(ranks, tmp_path, differing, message):
    ranks.run(2, train_on_own_machine, tmp_path, differing, message)


_MODEL_FUNCTION = """
from transformers import AutoModelForCausalLM, LlamaConfig

def build():
    print("noise from the model")
    config = LlamaConfig(
        vocab_size=256, hidden_size=32, intermediate_size=48, num_hidden_layers=1, num_attention_heads=2
    )
    return AutoModelForCausalLM.from_config(config)
"""


def test_a_model_from_a_function(tmp_path):
    (tmp_path / "mine.py").write_text(_MODEL_FUNCTION)

    steps = train(tmp_path, "--model", "mine:build", "--steps", 10)

    assert steps[-1]["loss"] < steps[0]["loss"]
    assert loss_on_story(tmp_path / "out" / "mine-build") < steps[0]["loss"]


_PLAIN_MODULE = """
import torch

class Bigrams(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = torch.nn.Embedding(256, 8), torch.nn.Linear(8, 256)
        self.head.weight = self.embedding.weight

    def forward(self, input_ids, labels):
        logits = self.head(self.embedding(input_ids[:, :-1]))
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten())
"""


def test_a_plain_module_is_saved_as_its_state_dict(tmp_path):
    (tmp_path / "mine.py").write_text(_PLAIN_MODULE)

    steps = train(tmp_path, "--model", "mine:Bigrams", "--ranks", 2, "--steps", 2)

    assert len(steps) == 2
    state = load_file(tmp_path / "out" / "mine-Bigrams" / "model.safetensors")
    assert set(state) == {"embedding.weight", "head.bias"}


def test_a_diverged_run_says_so_once_and_saves_nothing(tmp_path):
    result = Training(tmp_path, "--lr", 1e30, "--steps", 20).result()

    assert result.returncode == 1
    assert result.stderr.count("Try a lower --lr") == 1
    assert "Traceback" not in result.stderr
    assert not (tmp_path / "out").exists()
