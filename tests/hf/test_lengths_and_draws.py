"""transformers' models whose path follows the batch or a draw, against eager on the whole step."""

import copy

import pytest
import torch
import transformers as tf

import ruda_compile as rc
from ruda_compile.inspection.comparison import compare, eager_outcome
from ruda_compile.inspection.in_process import InProcess

SIZES = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "pad_token_id": 0, "eos_token_id": 2, "initializer_range": 0.5}
BART = {"vocab_size": 64, "d_model": 16, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "dropout": 0.0}
BART |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "decoder_layers": 1, "init_std": 0.3}


def text(*lengths):
    tokens = torch.randint(3, 64, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(0))
    visible = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    labels = tokens.masked_fill(~visible, -100)
    return {"input_ids": tokens, "attention_mask": visible.long(), "labels": labels}


def rows(batch, chosen, length=None):
    return {key: own[chosen, :length] if own.dim() > 1 else own[chosen] for key, own in batch.items()}


def plans_of(job):
    return list(job._compilers[0]._plans)


def test_longrope_takes_its_table_from_the_longest_sample_of_any_rank():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 1e4}
    limits = {"max_position_embeddings": 64, "original_max_position_embeddings": 8}
    model = tf.Phi3ForCausalLM(tf.Phi3Config(**SIZES, **limits, rope_parameters=rope))
    job = InProcess(model, text(5, 4), rc.Mesh(2))
    for longest in (12, 7):
        whole = text(6, longest)
        ours = job.step([rows(whole, slice(1), 6), rows(whole, slice(1, 2))])
        assert compare(ours, eager_outcome(model, whole)).matches()
    assert len(plans_of(job)) == 1


@pytest.mark.slow
def test_dynamic_rope_keeps_its_table_until_a_short_batch():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e2}
    model = tf.LlamaForCausalLM(tf.LlamaConfig(**SIZES, max_position_embeddings=8, rope_parameters=rope))
    program = rc.compile(copy.deepcopy(model), text(5, 4))
    for longest in (20, 12, 8, 7, 12):
        whole = text(6, longest)
        loss = program.step([rows(whole, slice(1), 6), rows(whole, slice(1, 2))])
        torch.testing.assert_close(loss.global_mean(), model(**whole).loss.detach())


def test_layer_drop_is_one_graph_and_one_draw_for_all_ranks():
    config = tf.BartConfig(**BART, encoder_layers=2, encoder_layerdrop=0.5)
    model, whole = tf.BartForConditionalGeneration(config).train(), text(5, 4)
    job, expected = InProcess(model, whole, rc.Mesh(2)), {}
    for kept in ((), (0,), (1,), (0, 1)):
        twin = copy.deepcopy(model).eval()
        twin.model.encoder.layers = torch.nn.ModuleList(twin.model.encoder.layers[at] for at in kept)
        expected[kept] = twin(**whole).loss.detach()
    torch.manual_seed(0)
    seen = set()
    for _ in range(16):
        loss, gradients = job.step([rows(whole, slice(1)), rows(whole, slice(1, 2))])
        (kept,) = (key for key, own in expected.items() if torch.allclose(loss, own))
        seen.add(kept)
        for name in (name for name in gradients if name.startswith("model.encoder.layers.")):
            assert (gradients[name] is not None) == (int(name.split(".")[3]) in kept)
    assert seen == expected.keys()
    assert len(plans_of(job)) == 1


@pytest.mark.parametrize("kind", ["bart", pytest.param("t5", marks=pytest.mark.slow)])
def test_a_classifier_that_reads_the_last_end_token_is_split(kind):
    t5 = {"vocab_size": 64, "d_model": 16, "d_ff": 16, "d_kv": 8, "num_layers": 1, "num_heads": 2}
    t5 |= {"eos_token_id": 2, "decoder_start_token_id": 0}
    config = tf.BartConfig(**BART, encoder_layers=1) if kind == "bart" else tf.T5Config(**t5)
    model = tf.AutoModelForSequenceClassification.from_config(config).eval()
    whole = text(5, 7, 4) | {"labels": torch.tensor([0, 1, 1])}
    whole["input_ids"][torch.arange(3), torch.tensor([4, 6, 3])] = 2
    job = InProcess(model, rows(whole, slice(2)), rc.Mesh(2))
    ours = job.step([rows(whole, slice(2)), rows(whole, slice(2, 3))])
    assert compare(ours, eager_outcome(model, whole)).matches()
    assert not any(plan.step.join for plan in plans_of(job))
