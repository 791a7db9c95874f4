"""Architectures and peft methods that do something unusual in their forward, against eager PyTorch."""

import copy

import peft
import pytest
import torch
import transformers

import ruda_compile as rc
from benchmarks.zoo.tiny import batch_for, tiny_model
from ruda_compile.inspection.comparison import compare, eager_outcome
from ruda_compile.inspection.in_process import InProcess
from ruda_compile.inspection.reference import Outcome


def assert_split_and_same(model, batch):
    job = InProcess(model, batch, rc.Mesh(2))
    outcome = job.step(
        [{key: own[rows] for key, own in batch.items()} for rows in (slice(2), slice(2, None))]
    )
    assert compare(outcome, eager_outcome(model, batch)).matches()
    assert job.plan.step.join is None


@pytest.mark.slow
def test_reformer_hashes_and_has_the_gradients_of_its_own_backward():
    chunks = {
        "local_attn_chunk_length": 4,
        "lsh_attn_chunk_length": 4,
        "num_buckets": 2,
        "num_hashes": 2,
        "hash_seed": 0,
    }
    sizes = {"hidden_size": 16, "attention_head_size": 8, "num_attention_heads": 2, "feed_forward_size": 16}
    axial = {"axial_pos_shape": [4, 4], "axial_pos_embds_dim": [8, 8], "attn_layers": ["local", "lsh"]}
    quiet = {"hidden_dropout_prob": 0.0, "local_attention_probs_dropout_prob": 0.0, "initializer_range": 0.3}
    config = transformers.ReformerConfig(**chunks, **sizes, **axial, **quiet, is_decoder=True)
    torch.manual_seed(0)
    model, batch = transformers.ReformerModelWithLMHead(config).train(), batch_for("causal/reformer", 3, 16)
    job = InProcess(model, batch, rc.Mesh(1))
    (loss := model(**batch).loss).backward()
    expected = Outcome(loss.detach(), {name: own.grad for name, own in model.named_parameters()})
    assert compare(job.step([batch]), expected).matches()
    assert job.plan.step.join is None


@pytest.mark.slow
@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_wav2vec2_with_its_ctc_head(reduction):
    convolutions = {
        "conv_dim": [8, 8],
        "conv_stride": [2, 2],
        "conv_kernel": [3, 3],
        "num_conv_pos_embeddings": 4,
    }
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_attention_heads": 2,
        "num_hidden_layers": 1,
        "vocab_size": 9,
    }
    config = transformers.Wav2Vec2Config(**convolutions, **sizes, ctc_loss_reduction=reduction)
    torch.manual_seed(0)
    batch = {
        "input_values": torch.randn(3, 50),
        "attention_mask": (torch.arange(50) < torch.tensor([[50], [37], [44]])).long(),
        "labels": torch.tensor([[3, 3, 5, 1], [2, 7, -100, -100], [8, 1, 4, -100]]),
    }
    assert_split_and_same(transformers.Wav2Vec2ForCTC(config).eval(), batch)


def test_prompt_tuning_is_split_over_the_ranks():
    batch = batch_for("causal/llama", 3, 11)
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    assert_split_and_same(peft.get_peft_model(tiny_model("causal/llama", batch), config), batch)


@pytest.mark.slow
def test_a_tuned_prompt_is_saved_as_peft_would(tmp_path):
    batch = batch_for("causal/llama", 3, 11)
    base = tiny_model("causal/llama", batch)
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    program = rc.compile(peft.get_peft_model(copy.deepcopy(base), config), batch)
    program.step(batch)
    torch.optim.SGD(program.parameters(), lr=1.0).step()
    program.save_pretrained(tmp_path)
    again = peft.PeftModel.from_pretrained(base, tmp_path)
    torch.testing.assert_close(program.step(batch).global_mean(), again(**batch).loss.detach())


class Clamped(torch.nn.Linear):
    too_late = False

    def forward(self, x):
        early = x @ self.weight if self.too_late else x
        self.weight.data.clamp_(-0.1, max=0.2)
        return super().forward(early).square().mean()


def test_a_parameter_that_the_forward_clamps_is_clamped_on_every_rank():
    model, batch = Clamped(4, 4), {"x": torch.randn(3, 4)}
    outcome = InProcess(model, batch, rc.Mesh(2)).step([batch, []])
    assert compare(outcome, eager_outcome(model, batch)).matches()
    model.too_late = True
    with pytest.raises(rc.RudaError, match=r"weight .* after it has used it"):
        InProcess(model, batch, rc.Mesh(2))
