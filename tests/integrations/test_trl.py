"""A script with TRL's class in one process, against the same script with ours on two ranks."""

import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM

import ruda_compile as rc
from ruda_compile.errors import UnsupportedError
from tests.integrations.support import (
    assert_same_logs,
    assert_same_weights,
    history,
    own_environment,
    save_base,
    settings,
    texts,
    weights,
)

COLUMNS = {"SFT": ("prompt", "completion"), "DPO": ("prompt", "chosen", "rejected")}
LORA = {"r": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
EVALUATED = {"eval_strategy": "steps", "eval_steps": 2}


def make_trainer(ours, method, base, output, changes, extras):
    import trl

    import ruda_compile.trl

    extras = {key: value for key, value in extras.items() if ours or key != "mesh"}
    if "lora" in extras:
        extras["peft_config"] = LoraConfig(**LORA, **extras.pop("lora"))
    if "reference" in extras:
        extras["ref_model"] = AutoModelForCausalLM.from_pretrained(extras.pop("reference"))
    # The last batch of each has a sample for the first rank alone.
    return getattr(ruda_compile.trl if ours else trl, f"{method}Trainer")(
        model=base,
        args=getattr(trl, f"{method}Config")(**settings(output, **changes)),
        train_dataset=texts(29, *COLUMNS[method]),
        eval_dataset=texts(5, *COLUMNS[method], seed=1),
        **extras,
    )


def script(*options):
    with own_environment():
        trainer = make_trainer(*options)
        trainer.train()
        source = trainer.program.source() if options[0] else {}
        return history(trainer), weights(trainer.model), source.get("program.py")


def compare(ranks, method, base, output, changes, only=None, **extras):
    logs, trained, _ = script(False, method, base, output / "theirs", changes, extras)
    by_rank = ranks.run(2, script, True, method, base, output, changes, extras)
    for own_logs, own_weights, _ in by_rank:
        assert_same_logs(own_logs, logs, only)
        assert_same_weights(own_weights, trained)
    return logs, by_rank[0][2]


@pytest.mark.parametrize("method", ["SFT", pytest.param("DPO", marks=pytest.mark.slow)])
def test_twenty_steps_log_what_the_original_logs(ranks, base, tmp_path, method):
    logs, source = compare(ranks, method, base, tmp_path, {"max_steps": 20})

    losses = [entry["loss"] for entry in logs[:20]]
    assert min(losses[-4:]) < losses[0] - 0.1
    assert "kernels.loss_with_statistics" in source
    assert "log_softmax" not in source


def token_accuracy(prediction):
    counted = prediction.label_ids[:, 1:] != -100
    return {"hits": (prediction.predictions[:, :-1] == prediction.label_ids[:, 1:])[counted].mean()}


def best_tokens(logits, labels):
    return logits.argmax(-1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "extras"),
    [
        (EVALUATED, {"compute_metrics": token_accuracy, "preprocess_logits_for_metrics": best_tokens}),
        ({"packing": True, "max_length": 32, "pad_to_multiple_of": 32, **EVALUATED}, {"lora": {}}),
        ({"padding_free": True, "loss_type": "dft", **EVALUATED}, {}),
        ({"label_smoothing_factor": 0.1}, {"mesh": rc.Mesh(tensor=2)}),
        ({}, {"mesh": rc.Mesh(context=2)}),
    ],
    ids=["metrics", "packed lora", "padding-free dft", "smoothed tensor", "context"],
)
def test_sft_options(ranks, base, tmp_path, changes, extras):
    compare(ranks, "SFT", base, tmp_path, changes, **extras)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["SFT", "DPO"])
def test_experts_with_a_balancing_loss(ranks, tmp_path, method):
    base = save_base(tmp_path / "base", "qwen3_moe", router_aux_loss_coef=0.1, moe_intermediate_size=24)

    logs, _ = compare(ranks, method, base, tmp_path, {}, mesh=rc.Mesh(expert=2))

    assert logs[0]["aux_loss"] > 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "extras"),
    [
        (EVALUATED, {"lora": {}}),
        (
            {"loss_type": ["ipo", "sft"], "loss_weights": [0.1, 1], "ld_alpha": 0.5},
            {"lora": {"init_lora_weights": "pissa"}},
        ),
        ({"precompute_ref_log_probs": True, "use_weighting": True, "loss_type": ["sigmoid", "sft"]}, {}),
        ({"sync_ref_model": True, "ref_model_sync_steps": 2}, {"mesh": rc.Mesh(pipeline=2)}),
    ],
    ids=["adapter off", "second adapter", "precomputed", "synced pipeline"],
)
def test_dpo_options(ranks, base, tmp_path, changes, extras):
    compare(ranks, "DPO", base, tmp_path, changes, **extras)


@pytest.mark.slow
def test_dpo_with_accumulation_and_another_reference(ranks, base, tmp_path):
    reference = save_base(tmp_path / "reference", "qwen2")
    changes, same = (
        {"gradient_accumulation_steps": 2, "max_steps": 3},
        ("loss", "grad_norm", "rewards/margins"),
    )

    compare(ranks, "DPO", base, tmp_path, changes, same, reference=reference, mesh=rc.Mesh(tensor=2))


@pytest.mark.slow
def test_every_pair_loss_is_that_of_trl(base, tmp_path):
    from ruda_compile.integrations.dpo_losses import DIVERGENCES, PAIR_LOSSES
    from ruda_compile.integrations.dpo_objective import REFERENCE, as_pairs

    with own_environment():
        changes = {"precompute_ref_log_probs": False, "label_smoothing": 0.2, "beta": 0.3}
        theirs, ours = (make_trainer(own, "DPO", base, tmp_path, changes, {}) for own in (False, True))
        batch, theirs.precompute_ref_logps = next(iter(theirs.get_train_dataloader())), True
        torch.manual_seed(0)
        found = theirs.compute_ref_log_probs(theirs.model, batch)
        batch |= {key: each + torch.randn(4) for key, each in zip(REFERENCE, found, strict=True)}
        for kind, divergence in [
            *((kind, DIVERGENCES[0]) for kind in PAIR_LOSSES),
            *(("sigmoid", each) for each in DIVERGENCES),
        ]:
            for trainer in (theirs, ours):
                trainer.loss_types, trainer.f_divergence_type = [kind], divergence

            loss = ours._objective()(theirs.model, as_pairs(batch))[f"{kind} 0"]

            torch.testing.assert_close(loss, theirs.compute_loss(theirs.model, batch), msg=kind)


@pytest.mark.parametrize(
    ("method", "changes", "named"),
    [
        ("DPO", {"loss_type": ["aot"]}, "loss_type='aot'"),
        ("SFT", {"activation_offloading": True}, "activation_offloading"),
    ],
)
def test_refusals_name_the_argument(base, tmp_path, method, changes, named):
    with own_environment(), pytest.raises(UnsupportedError, match=named):
        make_trainer(True, method, base, tmp_path, changes, {})
