"""What `train` chooses when it is told only the model and the data."""

import pytest
import torch
import transformers

from ruda_compile.hf.conventions import undecayed
from tests.cli.data.test_rows import chat
from tests.cli.reading import write_records


def test_no_chat_is_cut_and_the_steps_make_whole_epochs(tmp_path, config_folder, job_of, capsys):
    write_records(
        tmp_path / "a.jsonl", [chat("Why?", "So. " * count) | {"id": count} for count in range(1, 151)]
    )

    job = job_of("--model", config_folder(max_position_embeddings=4096), "--data", "a.jsonl")

    options, said = job.options, capsys.readouterr().err
    assert job.corpus.rows.length == len("user:\nWhy?\nassistant:\n") + 600 + 1 and "Cut to" not in said
    assert (options.steps, options.warmup, options.schedule, options.clip) == (113, 6, "cosine", 1)
    assert "a.jsonl: Fields: messages. Not used: id." in said
    assert r"user:\nWhy?\nassistant:\n«So. <|endoftext|>»" in said


def test_the_models_limit_cuts_a_record_with_a_notice(tmp_path, config_folder, job_of, capsys):
    write_records(tmp_path / "a.jsonl", [chat("Why?", "So. " * 100)])
    assert job_of("--model", config_folder(), "--data", "a.jsonl").corpus.rows.length == 64
    assert "Cut to the model's 64 tokens: 1 record" in capsys.readouterr().err


def test_missing_weights_and_data_are_said_first(config_folder, job_of, capsys):
    job_of("--model", config_folder())
    first, second, *_ = capsys.readouterr().err.splitlines()
    assert "has no weights" in first and "There is no --data" in second


@pytest.mark.parametrize(
    ("gpus", "capability", "flags", "expected"),
    [
        (0, None, "", (1, 4, "fp32")),
        (8, (9, 0), "", (8, 8, "bf16")),
        (8, (9, 0), "--ranks 6", (6, 4, "bf16")),
        (8, (9, 0), "--expert-parallel 3 --batch-size 2 --precision fp32", (6, 2, "fp32")),
        (8, (9, 0), "--target cpu", (1, 4, "fp32")),
        (2, (7, 0), "", (2, 4, "fp32")),
    ],
)
def test_every_gpu_is_used_in_bf16(config_folder, job_of, monkeypatch, gpus, capability, flags, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    options = job_of("--model", config_folder(), *flags.split()).options
    assert (options.ranks, options.batch_size, options.precision) == expected


@pytest.mark.parametrize("model_type", ["gpt2", "gpt_oss", "cohere", "mamba"])
def test_decay_spares_what_transformers_spares(config_folder, model_type):
    config = transformers.AutoConfig.from_pretrained(config_folder(model_type, use_qk_norm=True))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    named = dict(model.named_parameters())
    decayed = transformers.Trainer.get_decay_parameter_names(None, model)
    expected = {
        name for name, each in named.items() if name not in decayed or each.dim() == 1 or "A_log" in name
    }
    assert undecayed(model) & named.keys() == expected
