"""Positions that restart mark documents only for a model that reads them so."""

import pytest
import torch
import transformers
from torch import nn

import ruda_compile as rc
from ruda_compile.capture.model_copy import ModelCopy
from ruda_compile.compiler.packing import Packing
from tests.eager import assert_matches_eager
from tests.models import causal_model

TOKENS = torch.randint(3, 32, (2, 6), generator=torch.Generator().manual_seed(0))
BATCH = {"input_ids": TOKENS, "position_ids": torch.tensor([0, 1, 2, 0, 1, 2]).repeat(2, 1), "labels": TOKENS}
MASKED = {**BATCH, "attention_mask": torch.ones_like(TOKENS)}


def bert():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=32, initializer_range=0.5, **sizes)
    return transformers.BertForMaskedLM(config).eval()


class RunningSum(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(32, 32), nn.Embedding(6, 32)

    def forward(self, input_ids, position_ids, labels):
        hidden = (self.tokens(input_ids) + self.positions(position_ids)).cumsum(1)
        return nn.functional.cross_entropy(hidden.flatten(0, 1), labels.flatten())


@pytest.mark.parametrize(
    ("make", "batch"),
    [(bert, BATCH), (RunningSum, BATCH), (lambda: causal_model("llama"), MASKED)],
    ids=["bert", "a module of one's own", "a decoder with a mask"],
)
def test_other_models_get_them_as_they_are(make, batch):
    model = make()
    program = rc.compile(model, batch)
    assert_matches_eager(program, program.step(batch), model, [batch])


def bounds(model, batch):
    packed = Packing(ModelCopy(model, "fp32"), None).documents_of(batch)
    return packed and packed.source.bounds.tolist()


def test_which_batches_are_packed():
    llama, documents = causal_model("llama"), [0, 3, 6, 9, 12]
    assert bounds(llama, BATCH) == bounds(causal_model("gpt2", pad_token_id=0), BATCH) == documents
    assert bounds(causal_model("bloom", n_head=4), MASKED) == documents
    assert bounds(bert(), MASKED) is None
    assert bounds(bert(), {**BATCH, "cu_seqlens": torch.tensor(documents)}) == documents
    with_a_gap = {**BATCH, "position_ids": torch.tensor([[0, 1, 0, 1, 5, 6]])}
    assert bounds(llama, with_a_gap) == [0, 2, 4, 6, 8, 10, 12]
    llama.config._attn_implementation_internal = "flash_attention_2"
    assert bounds(llama, MASKED) == documents
