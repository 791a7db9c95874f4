"""`generate` goes through peft's wrapper, as the model's own does."""

import peft
import pytest
import torch

import ruda_compile as rc
from ruda_compile.errors import RudaError
from tests.hf.support import lora, t5, trained
from tests.models import causal_model, token_batch

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
slow = pytest.mark.slow


def llama():
    return causal_model("llama", num_hidden_layers=1)


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (llama, peft.PromptTuningConfig),
        pytest.param(llama, peft.PrefixTuningConfig, marks=slow),
        pytest.param(t5, peft.PromptTuningConfig, marks=slow),
        pytest.param(t5, peft.PrefixTuningConfig, marks=slow),
    ],
)
def test_a_learned_prompt_is_used(make, kind):
    task = "CAUSAL_LM" if make is llama else "SEQ_2_SEQ_LM"
    model = peft.get_peft_model(
        make(), kind(task_type=task, num_virtual_tokens=6, inference_mode=True)
    ).eval()
    batch = token_batch(2, 3)
    inputs = {"input_ids": batch["input_ids"], "attention_mask": torch.ones(2, 3, dtype=torch.long)}
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(**inputs, **options)
    assert not torch.allclose(make().eval().generate(**inputs, **options).logits[0], expected.logits[0])
    with model.disable_adapter():
        pass  # this leaves bound methods among the wrapper's attributes
    found = rc.compile(model, batch).generate(**inputs, **options)
    torch.testing.assert_close(found.logits, expected.logits, rtol=1e-4, atol=1e-4)


def test_rows_that_name_their_own_adapters_are_refused():
    model, batch = trained(peft.get_peft_model(llama(), lora(task_type="CAUSAL_LM"))), token_batch(2, 3)
    program = rc.compile(model, batch)
    with pytest.raises(RudaError, match="adapter_names"):
        program.generate(batch["input_ids"], None, 2, adapter_names=["default", "__base__"])
