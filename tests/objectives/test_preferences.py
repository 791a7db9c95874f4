"""DPO's other references. `test_own_objectives.py` has the one that is a second model."""

import peft
import pytest
import torch
from torch.nn import functional

import ruda_compile as rc
from tests.models import causal_model, token_batch
from tests.objectives.support import assert_matches


def pairs():
    sides = {"chosen": token_batch(3, 6, 1), "rejected": token_batch(3, 8, 2)}
    keys = (("ids", "input_ids"), ("labels", "labels"))
    return {f"{side}_{key}": batch[source] for side, batch in sides.items() for key, source in keys}


def log_probs(model, batch):
    def of(side):
        logits, labels = model(batch[f"{side}_ids"]).logits[:, :-1], batch[f"{side}_labels"][:, 1:]
        return -functional.cross_entropy(logits.transpose(1, 2), labels, reduction="none").sum(1)

    return torch.stack([of("chosen"), of("rejected")], 1)


def expected_loss(policy, reference):
    return -functional.logsigmoid(0.3 * (policy - reference) @ torch.tensor([1.0, -1.0])).mean()


def test_the_batchs_reference_counts_and_none_is_refused():
    model, batch, reference = causal_model("llama"), pairs(), -20 - torch.arange(6.0).view(3, 2)

    loss = rc.DPO(0.3)(model, batch | {"reference_log_probs": reference}).mean()

    torch.testing.assert_close(loss, expected_loss(log_probs(model, batch), reference))
    with pytest.raises(rc.RudaError, match="DPO has no reference"):
        rc.DPO()(model, batch)
    with pytest.raises(rc.RudaError, match="two columns"):
        rc.DPO()(model, batch | {"reference_log_probs": reference[:, 0]})


def against_its_base():
    model, batch = causal_model("llama"), pairs()
    reference = log_probs(model, batch).detach()
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False))
    program = rc.compile(model, batch, objective=rc.DPO(0.3))
    assert_matches(program, program.step(batch), model, expected_loss(log_probs(model, batch), reference))


@pytest.mark.slow
def test_a_peft_models_reference_is_its_base(ranks):
    ranks.run(1, against_its_base)
