"""`--task dpo`, against TRL's trainer and against peft."""

import math

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers import AutoModelForCausalLM, LlamaConfig

from ruda_compile.cli.built_in import byte_tokenizer
from tests.cli.forked import Training, evaluate, train
from tests.cli.reading import write_records
from tests.cli.train.test_adapters import SIZES
from tests.cli.train.test_tasks import WORDS, completion

RECORDS = [{"prompt": f"{word}=", "chosen": good, "rejected": word[::-1] * 2} for word, good in WORDS]
RUN = ["--task", "dpo", "--model", "start", "--data", "a.jsonl", "--out", "run", "--beta", 0.2]
STEADY = ["--schedule", "constant", "--warmup", 0, "--weight-decay", 0]


def save_start(folder, **settings):
    torch.manual_seed(0)
    config = LlamaConfig(**SIZES, intermediate_size=48, **settings)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder / "start")
    byte_tokenizer().save_pretrained(folder / "start")
    write_records(folder / "a.jsonl", RECORDS)


def logs_of_trl(folder, steps):
    import datasets
    import trl

    settings = trl.DPOConfig(
        folder / "trl",
        beta=0.2,
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        max_steps=steps,
        per_device_train_batch_size=len(RECORDS),
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
    )
    policy, reference = (AutoModelForCausalLM.from_pretrained(folder / "start") for _ in range(2))
    data = datasets.Dataset.from_list(RECORDS)
    trainer = trl.DPOTrainer(
        policy, reference, settings, train_dataset=data, processing_class=byte_tokenizer()
    )
    trainer.train()
    return trainer.state.log_history[:steps]


@pytest.mark.slow
def test_a_run_that_changes_its_mesh_logs_what_trl_does(tmp_path):
    save_start(tmp_path)
    options = [*RUN, *STEADY, "--lr", 1e-3, "--batch-size", 5, "--micro-batch-size", 2]

    steps = train(tmp_path, *options, "--steps", 2, "--ranks", 2)
    cached = Training(tmp_path, "--resume", "--out", "run", "--steps", 3).result()
    (tmp_path / "run" / ".reference.json").unlink()
    steps += train(tmp_path, "--resume", "--out", "run", "--steps", 6, "--tensor-parallel", 2)

    assert cached.returncode == 0 and "Computing the reference" not in cached.stderr
    logs = logs_of_trl(tmp_path, 6)
    names = {"loss": "loss", "grad_norm": "grad_norm", "reward_accuracy": "rewards/accuracies"}
    names |= {"reward_chosen": "rewards/chosen", "reward_margin": "rewards/margins"}
    for ours, theirs in names.items():
        expected = [logs[step["step"] - 1][theirs] for step in steps]
        assert [step[ours] for step in steps] == pytest.approx(expected, rel=1e-4, abs=1e-6)
    assert steps[-1]["loss"] < 0.5


def eager_loss(policy, reference):
    def log_prob(model, record, side):
        batch = completion(record["prompt"][:-1], record[side])[1]
        return -model.eval()(**batch).loss * (len(record[side]) + 1)

    def margin(model):
        return torch.stack(
            [log_prob(model, own, "chosen") - log_prob(model, own, "rejected") for own in RECORDS]
        )

    return -functional.logsigmoid(0.2 * (margin(policy) - margin(reference))).mean().item()


@pytest.mark.slow
def test_an_adapters_reference_is_its_start_without_dropout_and_must_not_change(tmp_path):
    save_start(tmp_path, attention_dropout=0.5)

    def loaded(adapter):
        base = AutoModelForCausalLM.from_pretrained(tmp_path / "start")
        return peft.PeftModel.from_pretrained(base, tmp_path / adapter)

    settings = peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "start")
    peft.get_peft_model(base, settings).save_pretrained(tmp_path / "first")
    options = [*RUN, *STEADY, "--adapter", "first", "--eval-data", "a.jsonl", "--lr", 0.02, "--batch-size", 2]

    steps = train(tmp_path, *options, "--steps", 2)
    steps += train(tmp_path, "--resume", "--out", "run", "--steps", 5)

    expected = eager_loss(loaded("run"), loaded("first"))
    assert steps[0]["loss"] == pytest.approx(math.log(2)) and expected < 0.68
    assert steps[-1]["eval_loss"] == pytest.approx(expected, rel=1e-5)
    assert evaluate(tmp_path, "run", "--batch-size", 3)["eval_loss"] == pytest.approx(expected, rel=1e-5)

    file = tmp_path / "first" / "adapter_model.safetensors"
    save_file({name: 2 * weight for name, weight in load_file(file).items()}, file)
    refused = Training(tmp_path, "--resume", "--out", "run", "--steps", 6).result()
    assert refused.returncode == 2 and "which is its reference, has changed" in refused.stderr
