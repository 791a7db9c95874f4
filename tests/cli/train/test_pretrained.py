"""Models from the hub learn on two ranks, and transformers loads each result."""

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

from tests.cli.forked import train
from tests.cli.reading import write_records
from tests.cli.train.test_train import STORY, loss_on_story

pytestmark = pytest.mark.slow


def tune(folder, model, data, *options):
    common = [
        "--ranks",
        2,
        "--out",
        "tuned",
        "--save-every",
        0,
        "--eval-data",
        data,
        "--export-dtype",
        "fp32",
    ]
    return train(folder, "--model", model, "--data", data, *common, *options)


def test_distilgpt2_learns_a_text(tmp_path):
    name = "distilbert/distilgpt2"
    (tmp_path / "story.txt").write_text(STORY[:500])

    steps = tune(tmp_path, name, "story.txt", "--steps", 4, "--batch-size", 2, "--seq-len", 64)

    assert steps[-1]["eval_loss"] < steps[0]["loss"]
    assert loss_on_story(tmp_path / "tuned") < loss_on_story(name) - 0.2


def test_t5_learns_pairs(tmp_path):
    name = "google-t5/t5-small"
    sources = ["reverse: red boat", "reverse: old ferry man", "reverse: cold river", "reverse: a long rope"]
    targets = [" ".join(source.split()[:0:-1]) for source in sources]
    rows = ["Source\tTarget", *map("\t".join, zip(sources, targets, strict=True))]
    (tmp_path / "pairs.tsv").write_text("\r\n".join(rows), encoding="utf-16", newline="")

    steps = tune(tmp_path, name, "pairs.tsv", "--steps", 4, "--lr", 1e-3)

    def loss(model):
        batch = AutoTokenizer.from_pretrained(model)(
            sources, text_target=targets, padding=True, return_tensors="pt"
        )
        batch["labels"][batch["labels"] == 0] = -100
        return AutoModelForSeq2SeqLM.from_pretrained(model)(**batch).loss.item()

    assert steps[-1]["eval_loss"] == pytest.approx(loss(tmp_path / "tuned"), rel=1e-4)
    assert steps[-1]["eval_loss"] < loss(name) / 2


def test_distilbert_learns_labels(tmp_path):
    reviews = {"A fine film.": "good", "Dull, and far too long.": "bad", "I loved it": "good", "Awful": "bad"}
    rows = [f'"{text}",{label}' for text, label in reviews.items()]
    (tmp_path / "reviews.csv").write_text("\n".join(["text,label", *rows]))

    steps = tune(tmp_path, "distilbert/distilbert-base-uncased", "reviews.csv", "--steps", 5, "--lr", 1e-4)

    model = AutoModelForSequenceClassification.from_pretrained(tmp_path / "tuned")
    batch = AutoTokenizer.from_pretrained(tmp_path / "tuned")([*reviews], padding=True, return_tensors="pt")
    output = model(**batch, labels=torch.tensor([model.config.label2id[label] for label in reviews.values()]))
    assert [model.config.id2label[best] for best in output.logits.argmax(1).tolist()] == [*reviews.values()]
    assert steps[-1]["eval_loss"] == pytest.approx(output.loss.item(), rel=1e-4)


def test_smollm_learns_the_answers_of_packed_chats(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    answers = {"Who rows the ferry?": "Old Marta does.", "When?": "At dawn."}
    chats = [
        [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        for question, answer in answers.items()
    ]
    write_records(tmp_path / "chats.jsonl", [{"messages": chat} for chat in chats])

    steps = tune(tmp_path, name, "chats.jsonl", "--steps", 3, "--batch-size", 1, "--pack")

    def loss(folder):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        model, losses = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), []
        for question, answer in chats:
            prompt = tokenizer.apply_chat_template([question], add_generation_prompt=True)["input_ids"]
            reply = tokenizer(answer["content"] + tokenizer.eos_token)["input_ids"]
            logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
            losses += torch.nn.functional.cross_entropy(
                logits, torch.tensor(reply), reduction="none"
            ).tolist()
        return sum(losses) / len(losses)

    assert steps[0]["loss"] == pytest.approx(loss(name), rel=1e-4)
    assert steps[-1]["eval_loss"] == pytest.approx(loss(tmp_path / "tuned"), rel=1e-4)
    assert steps[-1]["eval_loss"] < steps[0]["loss"]
