"""Each kind of record, trained by the command and checked by transformers one record at a time."""

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoModelForSequenceClassification

from ruda_compile.cli.built_in import byte_tokenizer
from tests.cli.forked import train
from tests.cli.reading import write_records

WORDS = [
    ("one", "eins"),
    ("twenty-two", "zweiundzwanzig"),
    ("no", "nein"),
    ("seven", "sieben"),
    ("egg", "Ei"),
]
HELD_OUT = [("eleven", "elf"), ("ten", "zehn"), ("sixteen", "sechzehn")]


def tokens(text):
    return torch.tensor([list(text.encode())])


def completion(first, second):
    whole = tokens(f"{first}={second}\0")
    labels = whole.masked_fill(torch.arange(whole.shape[1]) <= len(first), -100)
    return {"prompt": f"{first}=", "completion": second}, {"input_ids": whole, "labels": labels}


def pair(first, second):
    return {"source": first, "target": second}, {
        "input_ids": tokens(f"{first}\0"),
        "labels": tokens(f"{second}\0"),
    }


def labelled(first, second):
    batch = {"input_ids": tokens(first), "labels": torch.tensor([len(second) > 4]).long()}
    return {"text": first, "label": "long" if len(second) <= 4 else "longer"}, batch


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    return AutoModelForCausalLM, transformers.LlamaConfig(vocab_size=256, **sizes), completion


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=256, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    return AutoModelForSeq2SeqLM, config, pair


def distilbert():
    dropouts = dict.fromkeys(("dropout", "attention_dropout", "seq_classif_dropout"), 0.0)
    sizes = {"dim": 16, "hidden_dim": 24, "n_layers": 1, "n_heads": 2, "initializer_range": 0.3}
    config = transformers.DistilBertConfig(vocab_size=256, **sizes, **dropouts)
    return AutoModelForSequenceClassification, config, labelled


def adamw(model, weight_decay=0.01):
    """With the groups of transformers' Trainer."""
    decayed = transformers.Trainer.get_decay_parameter_names(None, model)
    groups = [
        {"params": [each for name, each in model.named_parameters() if (name in decayed) == decays]}
        for decays in (True, False)
    ]
    return torch.optim.AdamW([groups[0] | {"weight_decay": weight_decay}, groups[1] | {"weight_decay": 0}])


def mean_loss(model, batches):
    counts = [int((batch["labels"] != -100).sum()) for batch in batches]
    total = sum(model(**batch).loss * count for batch, count in zip(batches, counts, strict=True))
    return total / sum(counts), sum(counts)


@pytest.mark.parametrize(
    ("kind", "packed"),
    [
        (llama, True),
        pytest.param(t5, False, marks=pytest.mark.slow),
        (distilbert, False),
        pytest.param(t5, True, marks=pytest.mark.slow),
        pytest.param(distilbert, True, marks=pytest.mark.slow),
    ],
)
def test_losses_are_those_of_each_record_alone(tmp_path, kind, packed):
    auto_class, config, make = kind()
    torch.manual_seed(0)
    model = auto_class.from_config(config)
    model.save_pretrained(tmp_path / "start")
    byte_tokenizer().save_pretrained(tmp_path / "start")
    records, batches = zip(*(make(*words) for words in WORDS), strict=True)
    eval_records, eval_batches = zip(*(make(*words) for words in HELD_OUT), strict=True)
    write_records(tmp_path / "train.jsonl", records)
    write_records(tmp_path / "eval.jsonl", eval_records)
    # Every step sees each record equally often. The evaluation leaves a rank empty, or ends on a short batch.
    rows = ["--pack", "--batch-size", 2, "--seq-len", 128] if packed else ["--batch-size", len(WORDS)]
    files = ["--model", "start", "--data", "train.jsonl", "--eval-data", "eval.jsonl", "--out", "end"]
    updates = [
        "--steps",
        4,
        "--lr",
        0.01,
        "--warmup",
        2,
        "--schedule",
        "linear",
        "--clip",
        0.1,
        "--weight-decay",
        0.5,
    ]

    steps = train(tmp_path, *files, *rows, *updates, "--eval-every", 3, "--ranks", 2, "--micro-batch-size", 2)

    optimizer = adamw(model, weight_decay=0.5)
    for step, rate in zip(steps, [0.005, 0.01, 0.01, 0.005], strict=True):
        loss, count = mean_loss(model, batches)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        assert [step["loss"], step["grad_norm"]] == pytest.approx([loss.item(), norm.item()], rel=1e-4)
        assert (step["tokens"], step["lr"]) == (count * (1 + packed), rate)
    assert ["eval_loss" in step for step in steps] == [False, False, True, True]
    result = auto_class.from_pretrained(tmp_path / "end")
    loss, count = mean_loss(result, eval_batches)
    assert (steps[-1]["eval_loss"], steps[-1]["eval_tokens"]) == (pytest.approx(loss.item(), rel=1e-5), count)
    if make is labelled:
        assert result.config.id2label == {0: "long", 1: "longer"}
