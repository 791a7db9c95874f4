"""`--lora` and `--quantize`, and the weights that a run starts from."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from ruda_compile.cli.built_in import byte_tokenizer
from tests.cli.forked import Training, train
from tests.cli.reading import write_records
from tests.cli.train.test_resume import printed
from tests.cli.train.test_tasks import WORDS, completion, labelled, llama, mean_loss, t5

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


def is_weightless(job):
    return all(parameter.is_meta for parameter in job.build()[0].parameters())


def test_ranks_hold_a_whole_model_only_if_its_weights_are_not_safetensors(tmp_path, job_of, capsys):
    save_start(tmp_path, llama)
    weights = tmp_path / "start" / "model.safetensors"
    assert is_weightless(job_of(*RUN)) and is_weightless(job_of(*RUN, "--lora", 2))
    assert job_of(*RUN).weights == ["start"]

    torch.save(load_file(weights), weights.with_name("pytorch_model.bin"))
    weights.write_bytes(b"cut short")
    assert "Cannot load the weights" in job_of(*RUN)
    weights.unlink()
    assert not is_weightless(job_of(*RUN)) and "each rank loads all of it" in capsys.readouterr().err
    weights.with_name("pytorch_model.bin").unlink()
    assert is_weightless(job_of(*RUN)) and job_of(*RUN).weights is None


def test_a_classifier_keeps_its_head_unless_the_classes_outgrow_it(tmp_path, job_of):
    _, config, _ = bert()
    config.id2label = {0: "no", 1: "yes"}
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path / "start")
    for labels, classes, sharded in [(["YES"], ["no", "yes"], True), ("abc", ["a", "b", "c"], False)]:
        write_records(tmp_path / "a.jsonl", [{"text": "some", "label": label} for label in labels])
        job = job_of(*RUN)
        model, _ = job.build()
        assert (list(model.config.id2label.values()), job.loads_in_shards) == (classes, sharded)
        assert len(model.classifier.weight) == len(classes)


def adapted(job):
    names = (name for name, _ in job.build()[0].named_parameters() if ".lora_A." in name)
    return {name.partition(".lora_A.")[0].split(".", 5)[5].replace(".base_layer", "") for name in names}


@pytest.mark.parametrize(
    ("model_type", "targets", "layers"),
    [
        ("gpt_oss", [], {"mlp.experts", *(f"self_attn.{each}_proj" for each in "qkvo")}),
        ("gpt_oss", ["experts,q_proj"], {"mlp.experts", "self_attn.q_proj"}),
        ("mamba", [], {"mixer.in_proj", "mixer.x_proj"}),
        ("llama", ["q_proj", "mlp.up_proj"], {"self_attn.q_proj", "mlp.up_proj"}),
    ],
)
def test_the_layers_that_get_adapters(config_folder, job_of, model_type, targets, layers):
    choice = ["--lora-targets", *targets] if targets else []
    assert adapted(job_of("--model", config_folder(model_type), "--lora", 2, *choice)) == layers


@pytest.mark.slow
@pytest.mark.parametrize("kind", [llama, bert])
def test_training_goes_on_from_a_saved_adapter(tmp_path, job_of, kind):
    auto_class, batches = save_start(tmp_path, kind)
    settings = ["--lora", 2, "--lora-alpha", 3, "--lora-dropout", 0.2]
    first = train(tmp_path, *RUN, *settings, "--lr", 0.02, "--steps", 3, "--ranks", 2)

    result = Training(tmp_path, *RUN, "--model", "end", "--out", "next", "--steps", 2, "--lr", 0.02).result()

    assert result.returncode == 0, result.stderr
    before, *_, after = (step["eval_loss"] for step in printed(result) if "eval_loss" in step)
    model = peft.PeftModel.from_pretrained(auto_class.from_pretrained(tmp_path / "start"), tmp_path / "next")
    assert before == pytest.approx(first[-1]["eval_loss"], rel=1e-5)
    assert after == pytest.approx(mean_loss(model, batches)[0].item(), rel=1e-5) and after != before
    config = peft.PeftConfig.from_pretrained(tmp_path / "next")
    assert (config.lora_alpha, config.lora_dropout, config.base_model_name_or_path) == (
        3,
        0.2,
        str(tmp_path / "start"),
    )
    assert "brings its own --lora" in job_of(*RUN, "--adapter", "end", "--out", "other", "--lora", 4)
    (tmp_path / "start" / ".ruda-compile.json").write_text('{"files": ["model.safetensors"]}')
    assert "would replace the model" in job_of(*RUN, "--model", "end", "--out", "start", "--overwrite")


@pytest.mark.slow
def test_a_checkpoint_leaves_the_base_out_and_refuses_another(tmp_path):
    save_start(tmp_path, llama)
    train(tmp_path, *RUN, "--lora", 2, "--steps", 1)
    (shard,) = (tmp_path / "end" / "checkpoint").glob("*.safetensors")
    assert all("lora_" in key for key in load_file(shard) if not key.startswith("buffer/"))

    weights = load_file(tmp_path / "start" / "model.safetensors")
    for change in (
        lambda: weights["lm_head.weight"][0, 0].add_(1e-6),
        lambda: weights["lm_head.weight"].mul_(2),
    ):
        change()
        save_file(weights, tmp_path / "start" / "model.safetensors")
        result = Training(tmp_path, "--resume", "--out", "end", "--steps", 2).result()
        assert result.returncode and "another base" in result.stderr and not result.stdout
