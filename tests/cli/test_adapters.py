"""`--lora` and `--quantize`, and the weights that a run starts from."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from ruda_compile.cli.built_in import byte_tokenizer
from ruda_compile.cli.main import main
from tests.cli.forked import train
from tests.cli.reading import write_records
from tests.cli.test_tasks import WORDS, completion, labelled, llama, mean_loss, t5

SIZES = {"vocab_size": 256, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
RUN = ["--model", "start", "--data", "a.jsonl", "--eval-data", "a.jsonl", "--out", "end", "--batch-size", 5]


def mixtral():
    config = transformers.MixtralConfig(
        **SIZES, num_key_value_heads=2, intermediate_size=16, num_local_experts=4
    )
    return transformers.AutoModelForCausalLM, config, completion


def bert():
    """Its weights lack both the pooler and the head."""
    return transformers.AutoModelForMaskedLM, transformers.BertConfig(**SIZES, intermediate_size=16), labelled


def save_start(folder, kind):
    auto_class, config, make = kind()
    torch.manual_seed(0)
    auto_class.from_config(config).save_pretrained(folder / "start")
    byte_tokenizer().save_pretrained(folder / "start")
    records, batches = zip(*(make(*words) for words in WORDS), strict=True)
    write_records(folder / "a.jsonl", records)
    return transformers.AutoModelForSequenceClassification if make is labelled else auto_class, batches


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "experts"), [(mixtral, 2), (t5, 1), (bert, 1)])
def test_peft_loads_the_adapter_and_gets_the_evaluation_loss(tmp_path, kind, experts):
    auto_class, batches = save_start(tmp_path, kind)

    steps = train(
        tmp_path, *RUN, "--lora", 2, "--lr", 0.02, "--steps", 5, "--ranks", 2, "--expert-parallel", experts
    )

    adapter = peft.PeftConfig.from_pretrained(tmp_path / "end")
    base = auto_class.from_pretrained(adapter.base_model_name_or_path)
    untrained = mean_loss(base, batches)[0].item()
    loss = mean_loss(peft.PeftModel.from_pretrained(base, tmp_path / "end"), batches)[0].item()
    assert (adapter.r, steps[-1]["eval_loss"]) == (2, pytest.approx(loss, rel=1e-5))
    assert loss < untrained
    assert kind is bert or steps[0]["loss"] == pytest.approx(untrained, rel=1e-5)
    assert any("experts" in name for name in load_file(tmp_path / "end" / "adapter_model.safetensors")) == (
        experts > 1
    )


@pytest.mark.slow
def test_a_quantised_base_is_trained_resumed_and_merged(tmp_path):
    auto_class, batches = save_start(tmp_path, llama)
    dense = mean_loss(auto_class.from_pretrained(tmp_path / "start"), batches)[0].item()

    first = train(tmp_path, *RUN, "--lora", 2, "--quantize", "nf4", "--lr", 0.02, "--steps", 2, "--ranks", 2)
    rest = train(tmp_path, "--resume", "--out", "end", "--steps", 4, "--merge")

    assert 1e-6 < abs(first[0]["loss"] - dense) < 0.02
    assert rest[0]["loss"] == pytest.approx(first[-1]["eval_loss"], rel=1e-5)
    assert not (tmp_path / "end" / "adapter_config.json").exists()
    merged = mean_loss(auto_class.from_pretrained(tmp_path / "end"), batches)[0].item()
    assert rest[-1]["eval_loss"] == pytest.approx(merged, rel=1e-5) and merged < dense


@pytest.fixture
def job_of(tmp_path, monkeypatch):
    """What the ranks would be given; the exit status if they would not start."""
    jobs = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    monkeypatch.setattr("ruda_compile.runtime.launch.launch", lambda _, __, job, **___: [jobs.append(job)])
    return lambda *arguments: main(["train", *map(str, RUN), *map(str, arguments)]) or jobs.pop()


def is_weightless(job):
    return all(parameter.is_meta for parameter in job.build()[0].parameters())


def test_ranks_hold_a_whole_model_only_if_its_weights_are_not_safetensors(tmp_path, job_of, capsys):
    save_start(tmp_path, llama)
    weights = tmp_path / "start" / "model.safetensors"
    assert is_weightless(job_of()) and is_weightless(job_of("--lora", 2)) and job_of().weights == "start"

    torch.save(load_file(weights), weights.with_name("pytorch_model.bin"))
    weights.write_bytes(b"cut short")
    assert job_of() == 2 and "Cannot load the weights" in capsys.readouterr().err
    weights.unlink()
    assert not is_weightless(job_of()) and "each rank loads all of it" in capsys.readouterr().err
    weights.with_name("pytorch_model.bin").unlink()
    assert is_weightless(job_of()) and job_of().weights is None


def test_a_classifier_keeps_its_head_unless_the_classes_outgrow_it(tmp_path, job_of):
    _, config, _ = bert()
    config.id2label = {0: "no", 1: "yes"}
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path / "start")
    for labels, classes, sharded in [(["YES"], ["no", "yes"], True), ("abc", ["a", "b", "c"], False)]:
        write_records(tmp_path / "a.jsonl", [{"text": "some", "label": label} for label in labels])
        job = job_of()
        model, _ = job.build()
        assert (list(model.config.id2label.values()), job.loads_in_shards) == (classes, sharded)
        assert len(model.classifier.weight) == len(classes)


def test_an_adapter_never_replaces_its_own_base(tmp_path, job_of, capsys):
    save_start(tmp_path, llama)
    (tmp_path / "start" / ".ruda-compile.json").write_text('{"files": ["model.safetensors"]}')
    assert job_of("--lora", 2, "--out", "start") == 2
    assert "would replace the model" in capsys.readouterr().err
