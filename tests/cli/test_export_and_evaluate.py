"""The commands that take a checkpoint and do not train."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from ruda_compile.cli.main import main
from tests.cli.forked import evaluate, export, train
from tests.cli.reading import write_records
from tests.cli.train.test_adapters import bert, save_start
from tests.cli.train.test_resume import RELEASED, files_in
from tests.cli.train.test_tasks import llama, mean_loss, tokens


@pytest.fixture
def released(tmp_path):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    return tmp_path


def weights(folder):
    (file,) = folder.glob("*.safetensors")
    return load_file(file)


@pytest.mark.slow
@pytest.mark.parametrize("run", ["whole", "lora"])
def test_the_first_releases_checkpoints_give_its_results(released, run):
    write_records(released / "b.jsonl", [{"text": "Mind the gap."}])
    before = files_in(released / run)

    export(released, run, "--model", "base", "--train-data", "data.jsonl", "--out", "again", "--ranks", 2)
    found = evaluate(released, f"{run}/checkpoint", "--model", "base", "--data", "b.jsonl")

    torch.testing.assert_close(weights(released / "again"), weights(released / run), rtol=0, atol=0)
    model = AutoModelForCausalLM.from_pretrained(
        released / (run if run == "whole" else "base"), dtype="float32"
    )
    model = model if run == "whole" else peft.PeftModel.from_pretrained(model, released / run)
    text = tokens("Mind the gap.\0")
    loss = pytest.approx(model(text, labels=text).loss.item(), rel=1e-5)
    assert found == {"step": 3, "eval_loss": loss, "eval_tokens": 13}
    assert files_in(released / run) == before


@pytest.mark.slow
def test_a_checkpoint_is_exported_without_its_data_and_evaluated_on_its_held_out_part(tmp_path):
    save_start(tmp_path, llama)
    chats = [
        [{"role": "user", "content": word}, {"role": "assistant", "content": word * 2}] for word in "abcdef"
    ]
    write_records(tmp_path / "a.jsonl", [{"messages": chat} for chat in chats])
    options = ["--model", "start", "--data", "a.jsonl", "--eval-split", 0.3, "--lr", 0.01, "--save-every", 1]

    steps = train(tmp_path, *options, "--steps", 2, "--out", "run", "--ranks", 2)
    earlier = evaluate(tmp_path, "run/checkpoint-1", "--batch-size", 1)
    (tmp_path / "a.jsonl").unlink()
    export(tmp_path, "run", "--out", "again", "--tensor-parallel", 2)

    assert earlier == {
        key: pytest.approx(steps[0][key], rel=1e-5) for key in ("step", "eval_loss", "eval_tokens")
    }
    names = json.loads((tmp_path / "run" / ".ruda-compile.json").read_text())["files"]
    assert "chat_template.jinja" in names
    assert [
        name
        for name in names
        if (tmp_path / "again" / name).read_bytes() != (tmp_path / "run" / name).read_bytes()
    ] == []


@pytest.mark.slow
def test_a_classifiers_adapter_is_merged_later_and_evaluated_as_a_model(tmp_path):
    auto_class, batches = save_start(tmp_path, bert)
    options = ["--model", "start", "--data", "a.jsonl", "--eval-data", "a.jsonl", "--lora", 2, "--lr", 0.02]
    (step,) = train(tmp_path, *options, "--steps", 1, "--out", "run")

    export(tmp_path, "run", "--out", "merged", "--merge")

    expected = mean_loss(auto_class.from_pretrained(tmp_path / "merged"), batches)[0].item()
    found = [
        evaluate(tmp_path, "--model", name, "--data", "a.jsonl")["eval_loss"] for name in ("merged", "run")
    ]
    assert [step["eval_loss"], *found] == pytest.approx([expected] * 3, rel=1e-5)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("export whole --out whole", "holds a result already"),
        ("export whole --out lora --overwrite", "holds another run"),
        ("export whole --model base --out base --overwrite", "would replace the model"),
        ("export whole --model base --out new --train-data gone.jsonl", "--train-data says where"),
        ("export base --out new", "It is a model already"),
        ("evaluate nowhere", "no checkpoint in nowhere"),
        ("evaluate --data data.jsonl", "nothing to evaluate"),
        ("evaluate --model base --task dpo --data data.jsonl", "has no reference"),
        ("evaluate whole", "Give --data"),
        ("evaluate whole --data data.jsonl --quantize nf4", "began without --quantize"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(released, monkeypatch, capsys, command, message):
    monkeypatch.chdir(released)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    before = files_in(released)
    assert main(command.split()) == 2 and message in capsys.readouterr().err
    assert files_in(released) == before and not (released / "new").exists()
