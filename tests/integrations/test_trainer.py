"""A script with transformers' Trainer in one process, against the same script with `rc.Trainer`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch.nn import functional

import ruda_compile as rc
from ruda_compile.errors import CaptureError, RudaError, UnsupportedError
from tests import ROOT
from tests.integrations.support import (
    assert_same_logs,
    assert_same_weights,
    history,
    own_environment,
    settings,
    texts,
    weights,
)

CHECKPOINTED = {"max_steps": 6, "save_strategy": "steps", "save_steps": 3, "gradient_accumulation_steps": 2}


def make_trainer(kind, base, output, changes=None, model=None, stream=False, **extras):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    train, held_out = (
        texts(count, "text", seed=count).map(lambda row: tokenizer(row["text"]), remove_columns="text")
        for count in (17, 5)
    )
    return kind(
        model=transformers.AutoModelForCausalLM.from_pretrained(base) if model is None else model,
        args=transformers.TrainingArguments(**settings(output, **({"weight_decay": 0.1} | (changes or {})))),
        train_dataset=train.to_iterable_dataset(2) if stream else train,
        eval_dataset=held_out,
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        **extras,
    )


def trained(kind, base, output, changes=None, resume=None, **extras):
    with own_environment():
        trainer = make_trainer(kind, base, output, changes, **extras)
        trainer.train(resume)
        return history(trainer), weights(trainer.model)


def call(function, args, kwargs):
    return function(*args, **kwargs)


def on_ranks(ranks, function, *args, **kwargs):
    return ranks.run(2, call, function, args, kwargs)


def assert_same_run(ours, theirs):
    assert_same_logs(ours[0], theirs[0])
    assert_same_weights(ours[1], theirs[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "extras"),
    [
        ({"gradient_accumulation_steps": 2, "include_num_input_tokens_seen": "non_padding"}, {}),
        (
            {"max_steps": 7, "optim": "adafactor", "max_grad_norm": 0, "eval_strategy": "epoch"},
            {"stream": True},
        ),
        ({"label_smoothing_factor": 0.2, "optim": "sgd", "gradient_accumulation_steps": 2}, {}),
    ],
    ids=["accumulation", "stream", "smoothing"],
)
def test_training_is_that_of_one_process(ranks, base, tmp_path, changes, extras):
    theirs = trained(transformers.Trainer, base, tmp_path, changes, **extras)

    for ours in on_ranks(ranks, trained, rc.Trainer, base, tmp_path, changes, **extras):
        assert_same_run(ours, theirs)


@pytest.mark.slow
def test_a_run_resumes_on_another_mesh_and_from_the_originals_checkpoint(ranks, base, tmp_path):
    theirs = trained(transformers.Trainer, base, tmp_path / "theirs", CHECKPOINTED)
    on_ranks(ranks, trained, rc.Trainer, base, tmp_path / "ours", CHECKPOINTED)
    ours, original = (str(tmp_path / name / "checkpoint-3") for name in ("ours", "theirs"))

    resumed = [
        trained(rc.Trainer, base, tmp_path / "one", CHECKPOINTED, ours),
        *on_ranks(
            ranks, trained, rc.Trainer, base, tmp_path / "b", CHECKPOINTED, ours, mesh=rc.Mesh(tensor=2)
        ),
        *on_ranks(ranks, trained, rc.Trainer, base, tmp_path / "c", CHECKPOINTED, original),
    ]

    for logs, values in resumed:
        assert_same_run((logs[:-1], values), (theirs[0][:-1], theirs[1]))
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours" / "checkpoint-6")
    assert_same_weights(weights(saved), theirs[1])


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


def classify(kind, base, output):
    """The highest loss counts as the best, so the model that is kept is not the last."""
    with own_environment():
        tokenizer = transformers.AutoTokenizer.from_pretrained(base)
        rows = texts(13, "text").map(lambda row: tokenizer(row["text"]) | {"label": len(row["text"]) % 2})
        torch.manual_seed(0)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(base, pad_token_id=0)
        model = get_peft_model(model, LoraConfig(r=4, task_type="SEQ_CLS"))
        best = {"load_best_model_at_end": True, "greater_is_better": True, "save_total_limit": 1}
        every_epoch = {"max_steps": -1, "eval_strategy": "epoch", "save_strategy": "epoch"}
        args = transformers.TrainingArguments(**settings(output, **best, **every_epoch))
        trainer = kind(model, args, None, rows, rows, tokenizer, compute_metrics=accuracy)
        unlabelled = trainer.predict(rows.remove_columns("label")).predictions
        trainer.train()
        labelled = trainer.predict(rows)
        chosen = Path(trainer.state.best_model_checkpoint).name
        return (
            (history(trainer), weights(model)),
            chosen,
            (unlabelled, *labelled[:2], labelled.metrics["test_loss"]),
        )


@pytest.mark.slow
def test_metrics_predictions_and_the_best_model(ranks, base, tmp_path):
    theirs, chosen, predictions = classify(transformers.Trainer, base, tmp_path / "theirs")

    for ours, own_choice, own_predictions in ranks.run(2, classify, rc.Trainer, base, tmp_path / "ours"):
        assert_same_run(ours, theirs)
        assert own_choice == chosen != "checkpoint-12"
        for own, other in zip(own_predictions, predictions, strict=True):
            numpy.testing.assert_allclose(own, other, atol=1e-4)


class Focal:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        losses = functional.cross_entropy(
            outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none"
        )
        loss = (losses * (1 - (-losses).exp()) * (1 + self.state.global_step / 4)).sum() / num_items_in_batch
        return (loss, outputs) if return_outputs else loss


class TheirFocal(Focal, transformers.Trainer):
    pass


class OurFocal(Focal, rc.Trainer):
    pass


def squared_logits(outputs, labels, num_items_in_batch):
    return (outputs.logits[:, 1:].square().mean(-1) * (labels[:, 1:] != -100)).sum() / num_items_in_batch


def peak(prediction):
    return {"peak": prediction.predictions[:, 0].max()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("original", "kind", "extras"),
    [(TheirFocal, OurFocal, {}), (transformers.Trainer, rc.Trainer, {"compute_loss_func": squared_logits})],
    ids=["method", "function"],
)
def test_a_loss_of_ones_own_is_traced(ranks, base, tmp_path, original, kind, extras):
    changes = {"gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 4}
    theirs = trained(original, base, tmp_path, changes, compute_metrics=peak, **extras)

    for ours in on_ranks(ranks, trained, kind, base, tmp_path, changes, compute_metrics=peak, **extras):
        assert_same_run(ours, theirs)


def with_own_optimizer(kind, base, output):
    with own_environment():
        model = transformers.AutoModelForCausalLM.from_pretrained(base)
        optimizer = torch.optim.Adagrad(model.parameters(), lr=0.01, initial_accumulator_value=0.1)
        trainer = make_trainer(kind, base, output, model=model, optimizers=(optimizer, None))
        trainer.train()
        with torch.no_grad():
            model.model.norm.weight.mul_(2)
        trainer.evaluate()
        first = history(trainer)
        trainer.train()
        return first + history(trainer), weights(model)


@pytest.mark.slow
def test_the_users_optimizer_and_later_changes_to_the_model_count(ranks, base, tmp_path):
    theirs = with_own_optimizer(transformers.Trainer, base, tmp_path)

    for ours in ranks.run(2, with_own_optimizer, rc.Trainer, base, tmp_path):
        assert_same_run(ours, theirs)


@pytest.mark.slow
def test_a_model_never_gives_stale_weights(base, tmp_path):
    tokens, seen = torch.tensor([[3, 4, 5]]), []

    class Sampling(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            seen.append(model.eval().generate(tokens, max_new_tokens=2))
            with pytest.raises(RudaError, match=r"trainer\.program"):
                trainer.model(tokens)

    with own_environment():
        trainer = make_trainer(rc.Trainer, base, tmp_path, {"max_steps": 2}, callbacks=[Sampling()])
        trainer.train()

    assert torch.equal(trainer.model.eval().generate(tokens, max_new_tokens=2), seen[1])
    torch.testing.assert_close(weights(trainer.model), trainer.program.full_state_dict(), rtol=0, atol=0)


def from_the_meta_device(base, output):
    with own_environment():
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(
                transformers.AutoConfig.from_pretrained(base)
            )
        trainer = make_trainer(rc.Trainer, base, output, model=model, compile_options={"weights": base})
        trainer.train()
        trainer.save_model()
        with pytest.raises(RudaError, match="keep_sharded"):
            model.state_dict()


@pytest.mark.slow
def test_a_model_on_the_meta_device_stays_sharded(ranks, base, tmp_path):
    _, theirs = trained(transformers.Trainer, base, tmp_path)

    ranks.run(2, from_the_meta_device, base, tmp_path)

    assert_same_weights(weights(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), theirs)


@pytest.mark.slow
def test_noise_precision_and_checkpointing_reach_the_step(base, tmp_path):
    changes = {"max_steps": 1, "bf16": True, "gradient_checkpointing": True, "neftune_noise_alpha": 5}
    with own_environment():
        trainer = make_trainer(rc.Trainer, base, tmp_path, changes)
        embeddings, noises = trainer.model.get_input_embeddings(), []

        class Looking(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, model, **_):
                batch = {"input_ids": torch.arange(50)[None]}
                noisy, plain = (
                    model.train(mode).infer(batch, output_hidden_states=True).hidden_states[0]
                    for mode in (True, False)
                )
                noises.append(noisy - plain)

        trainer.add_callback(Looking())
        trainer.train()

    assert noises[0].dtype == torch.bfloat16
    assert float(noises[0].abs().max()) == pytest.approx(5 / (50 * embeddings.embedding_dim) ** 0.5, rel=0.05)
    assert trainer.program.train()._compiler.example_plan.captured.checkpointed


SCRIPT = """
import json, sys
import ruda_compile as rc
from tests.integrations.test_trainer import make_trainer, history

trainer = make_trainer(rc.Trainer, *sys.argv[1:], {"use_cpu": False, "per_device_train_batch_size": 2})
trainer.train()
if trainer.is_world_process_zero():
    json.dump(history(trainer), open(sys.argv[2] + "/logs.json", "w"))
"""


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="accelerate finds ranks with GPUs by itself")
def test_torchrun_on_cpus_needs_no_use_cpu(base, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    launcher = "torch.distributed.run --rdzv-backend c10d --rdzv-conf store_type=file --local-addr 127.0.0.1"
    environment = os.environ | {"PYTHONPATH": str(ROOT), "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}

    subprocess.run(
        [sys.executable, "-m", *launcher.split(), "--nproc-per-node", "2", "script.py", base, tmp_path],
        cwd=tmp_path,
        env=environment,
        check=True,
    )

    logs = json.loads((tmp_path / "logs.json").read_text())
    assert_same_logs(logs, trained(transformers.Trainer, base, tmp_path)[0])


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"fp16": True}, "fp16"),
        ({"optim": "galore_adamw"}, "optim='galore_adamw'"),
        (
            {"auto_find_batch_size": True, "save_on_each_node": True},
            "(?s)auto_find_batch_size.*save_on_each_node",
        ),
        ({"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"offload": True}}, "offload"),
    ],
)
def test_refusals_name_the_argument(base, tmp_path, changes, named):
    with own_environment(), pytest.raises(UnsupportedError, match=named):
        make_trainer(rc.Trainer, base, tmp_path, changes)


def test_a_loss_that_reads_a_value_is_refused_with_its_line(base, tmp_path):
    class Printing(rc.Trainer):
        def compute_loss(self, model, inputs, **options):
            loss = super().compute_loss(model, inputs, **options)
            return loss if loss.item() < 100 else loss * 0

    with own_environment(), pytest.raises(CaptureError, match=r"test_trainer\.py:\d+"):
        make_trainer(Printing, base, tmp_path).train()


def test_a_loss_that_would_be_shadowed_is_refused(base, tmp_path):
    with own_environment(), pytest.raises(UnsupportedError, match=r"Focal\.compute_loss"):
        make_trainer(type("Mixed", (rc.Trainer, TheirFocal), {}), base, tmp_path)
