"""Outputs and generated tokens from the shards equal transformers' own."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers

import ruda_compile as rc
from ruda_compile.runtime.shards import Shards
from tests.models import VOCABULARY, causal_model, token_batch
from tests.objectives.support import on_meshes, random_tokens, run_on, seq2seq_model

assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


def prompts(padding):
    """They differ by rank, and the last rank has none."""
    rank = dist.get_rank()
    batch = token_batch(0 if rank == dist.get_world_size() - 1 else 2 + rank, 7 - rank, rank, padding)
    return {key: batch[key] for key in ("input_ids", "attention_mask")}


def assert_same_tokens(program, model, batch, **options):
    tokens = program.generate(**batch, **options)
    assert torch.equal(tokens, model.generate(**batch, **options) if len(tokens) else batch["input_ids"])


def decode_only(kind, mesh):
    options = {"sliding_window": 9} if kind == "mistral" else {}
    model, batch, rank = (
        causal_model(kind, pad_token_id=0, **options).eval(),
        prompts("left"),
        dist.get_rank(),
    )
    program = rc.compile(model, token_batch(2, 8), mesh=rc.Mesh(*mesh))
    wanted = {"output_hidden_states": True, **({"output_router_logits": True} if "moe" in kind else {})}
    output = program.infer(batch, **wanted)
    assert not output.logits.requires_grad
    if len(batch["input_ids"]):
        expected, visible = model(**batch, **wanted), batch["attention_mask"].bool()
        assert type(output) is type(expected)
        for ours, theirs in zip(
            (output.logits, *output.hidden_states), (expected.logits, *expected.hidden_states), strict=True
        ):
            assert_close(ours[visible], theirs[visible])
        for ours, theirs in zip(
            output.get("router_logits", ()), expected.get("router_logits", ()), strict=True
        ):
            assert_close(ours[visible.flatten()], theirs[visible.flatten()])
    else:
        assert output.logits.shape == (0, 7 - rank, VOCABULARY)

    assert_same_tokens(program, model, batch, max_new_tokens=9 - 3 * rank)
    programs = len(program.source())
    early = {"eos_token_id": list(range(20, 45))}
    assert_same_tokens(program, model, batch, max_new_tokens=9 - 3 * rank, **early)
    assert len(program.source()) == programs
    assert sum(name.startswith("program") for name in program.source()) <= (8 if options else 5)

    with pytest.raises(rc.RudaError, match=r"rank 0: .*no_such_option"):
        program.generate(**batch, max_new_tokens=2, **({"no_such_option": 1} if rank == 0 else {}))
    assert program.infer(None) is None
    assert all(shard.grad is None for shard in program.parameters())


@pytest.mark.parametrize(
    ("kind", "mesh"),
    on_meshes(("qwen3_moe", (1, 3), True), ("gpt2", (2, 1), False), ("mistral", (2, 1), False)),
)
def test_decoder_only_models_infer_and_generate(ranks, kind, mesh):
    run_on(ranks, decode_only, kind, mesh)


def encode_and_decode(kind, mesh):
    model, batch = seq2seq_model(kind).eval(), prompts("right")
    targets = random_tokens(4, 1).expand(len(batch["input_ids"]), 4)
    program = rc.compile(model, {**batch, "labels": targets}, mesh=rc.Mesh(*mesh))
    memory = program.encode(batch)
    logits = program.decode({**batch, "decoder_input_ids": targets, "encoder_outputs": memory}).logits
    if len(targets):
        assert_close(logits, model(**batch, decoder_input_ids=targets).logits)
    assert_same_tokens(program, model, batch, max_new_tokens=6)


@pytest.mark.parametrize(("kind", "mesh"), on_meshes(("t5", (2, 1), False), ("bart", (3, 1), False)))
def test_encoder_and_decoder_run_apart_and_generate(ranks, kind, mesh):
    run_on(ranks, encode_and_decode, kind, mesh)


def generate_with_pretrained(name, texts):
    kind = transformers.AutoModelForSeq2SeqLM if "t5" in name else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(name)
    batch = dict(
        transformers.AutoTokenizer.from_pretrained(name)(texts[dist.get_rank()], return_tensors="pt")
    )
    program = rc.compile(model, {**batch, "labels": batch["input_ids"]})
    assert_same_tokens(program, model, batch, max_new_tokens=10 + 4 * dist.get_rank())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "texts"),
    [
        (
            "google-t5/t5-small",
            [
                "translate English to German: The ferry is late.",
                "translate English to French: Good morning, how are you today?",
            ],
        ),
        ("distilbert/distilgpt2", ["The ferry leaves at", "On the north pier there was a"]),
    ],
)
def test_pretrained_models_give_transformers_tokens(ranks, name, texts):
    ranks.run(2, generate_with_pretrained, name, texts)


def gathers_while_generating():
    model, batch = causal_model("gpt2", pad_token_id=0).eval(), prompts("left")
    program, counts = rc.compile(model, token_batch(2, 8)), []
    for tokens in (2, 6):
        with mock.patch.object(Shards, "gather", autospec=True, side_effect=Shards.gather) as gather:
            assert_same_tokens(program, model, batch, max_new_tokens=tokens, min_new_tokens=tokens)
        counts.append(gather.call_count)
        with torch.no_grad():
            for own in (model, program):
                own.transformer.h[0].mlp.c_fc.weight.mul_(-9)
    assert not program._coordinator.residency.gathered_once
    return counts


@pytest.mark.slow
def test_generation_gathers_each_block_once_and_sees_later_changes(ranks):
    for short, long in ranks.run(2, gathers_while_generating):
        assert short == long > 0
