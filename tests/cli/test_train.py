"""`ruda-compile train`, run as a user runs it."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from ruda_compile.cli.built_in import byte_tokenizer
from ruda_compile.cli.data.loading import Loader
from ruda_compile.cli.folders import OutputFolder
from ruda_compile.cli.job import TrainingJob
from ruda_compile.cli.main import build_parser
from ruda_compile.cli.models import find_model
from ruda_compile.cli.train import BUILT_IN_TEXT
from ruda_compile.cli.train_options import fill_defaults
from ruda_compile.cli.training import train_rank
from ruda_compile.errors import RudaError
from tests.cli.forked import Training, train
from tests.cli.reading import data_file, write_records
from tests.cli.running import json_lines, python, ruda_compile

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
    assert steps[0]["loss"] > 5
    assert steps[-1]["loss"] < 3
    assert loss_on_story(tmp_path / "out" / "small-moe") < 3


def eager_losses(model_name, data, *, steps, batch_size, lr):
    torch.manual_seed(0)
    model, _ = find_model(model_name).build()
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    rows = Loader("causal", byte_tokenizer(), 32).load([data_file(data)], training=True)
    losses = []
    for step in range(steps):
        loss = model(**rows.batch(rows.drawn(0, step, batch_size))).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(
    ("launcher", "mesh", "batch_size"),
    [
        pytest.param([], ["--ranks", 1], 3, id="one rank", marks=pytest.mark.slow),
        pytest.param([], ["--ranks", 3], 2, id="an empty rank"),
        pytest.param([], ["--ranks", 4, "--expert-parallel", 2], 5, id="2x2", marks=pytest.mark.slow),
        pytest.param(
            ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"],
            [],
            3,
            id="torchrun",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_losses_are_those_of_eager_on_any_mesh(tmp_path, launcher, mesh, batch_size):
    documents = [STORY[start : start + 10 + start // 10] for start in range(0, 400, 40)]
    data = write_records(tmp_path / "data.jsonl", [{"text": text} for text in documents])
    options = ["--data", data, "--steps", 4, "--batch-size", batch_size, "--seq-len", 32, "--lr", 1e-3, *mesh]

    if launcher:
        steps = json_lines(python(*launcher, "-m", "ruda_compile", "train", "--json", *options, cwd=tmp_path))
    else:
        steps = train(tmp_path, *options)

    expected = eager_losses(None, data, steps=4, batch_size=batch_size, lr=1e-3)
    assert [step["loss"] for step in steps] == pytest.approx(expected, rel=1e-4)


def train_on_own_file(folder):
    data = folder / f"{dist.get_rank()}.txt"
    data.write_text(f"The copy on machine {dist.get_rank()}")
    options = build_parser().parse_args(["train"])
    fill_defaults(options)
    job = TrainingJob(options, find_model(None), [data_file(data)], [], OutputFolder(folder, "--out"), None)
    with pytest.raises(RudaError, match="disagree on the --data"):
        train_rank(job)


def test_ranks_whose_copies_of_the_data_differ_do_not_start(ranks, tmp_path):
    ranks.run(2, train_on_own_file, tmp_path)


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
