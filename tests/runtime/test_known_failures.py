"""Small inputs on which other systems have given wrong gradients or hung."""

import pytest
import torch
import torch.distributed as dist
import transformers

import ruda_compile as rc
from tests.eager import assert_matches_eager, assert_same_gradients, eager_step
from tests.models import VOCABULARY, causal_model, token_batch
from tests.runtime.test_staying_in_step import Branching, sequences


def with_targets(count, length, seed=0, rows=1):
    batch = token_batch(rows, length, seed)
    batch["labels"] = batch["input_ids"].clone()
    batch["labels"][:, : length - count // rows] = -100
    return batch


def take_steps(steps):
    """Each step has a list of micro-batches for each rank. Returns the number of programs."""
    model = causal_model("llama", num_hidden_layers=1, max_position_embeddings=512)
    program = rc.compile(model, token_batch(2, 8))
    for windows in steps:
        program.zero_grad()
        loss = program.step(windows[dist.get_rank()])
        assert_matches_eager(program, loss, model, [batch for window in windows for batch in window])
    return sum(name.startswith("program") for name in program.source())


def test_20_targets_on_one_rank_and_200_on_the_other(ranks):
    ranks.run(2, take_steps, [[[with_targets(20, 51, 0, 4)], [with_targets(200, 51, 1, 4)]]])


def test_two_micro_batches_against_one_and_then_one_against_two(ranks):
    batches = [token_batch(2, 6, seed) for seed in range(6)]
    ranks.run(2, take_steps, [[batches[:2], batches[2:3]], [batches[3:4], batches[4:]]])


def test_lengths_of_8_and_512_share_a_schedule(ranks):
    assert ranks.run(2, take_steps, [[[token_batch(1, 8)], [token_batch(1, 512)]]]) == [1, 1]


def test_one_rank_alone_compiles_again_at_the_third_step(ranks):
    usual = token_batch(2, 8)
    other_form = {**token_batch(3, 5), "input_ids": token_batch(3, 5)["input_ids"].int()}
    steps = [[[usual], [other_form if step == 2 else usual]] for step in range(4)]
    assert ranks.run(2, take_steps, steps) == [1, 2]


def t5_on_micro_batches():
    """T5 ignores the count that transformers' trainer gives it."""
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=VOCABULARY, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    model, batches = (
        transformers.T5ForConditionalGeneration(config),
        [with_targets(1, 8), with_targets(7, 8, 1)],
    )
    program = rc.compile(model, batches[0])
    loss = program.step(batches if dist.get_rank() else [])
    assert_matches_eager(program, loss, model, batches)
    return loss.global_count


def test_micro_batches_with_1_and_7_targets_on_t5(ranks):
    assert ranks.run(2, t5_on_micro_batches) == [8, 8]


def update_after_a_branch(own_optimizer):
    model = Branching()
    program = rc.compile(model, sequences(dist.get_rank()))
    optimizer = (
        rc.AdamW(program, eps=1e-4) if own_optimizer else torch.optim.AdamW(program.parameters(), eps=1e-4)
    )
    program.step(sequences(dist.get_rank()))
    (model(**sequences(0)) / 3 + model(**sequences(1)) * 2 / 3).backward()
    optimizer.step()
    torch.optim.AdamW(model.parameters(), eps=1e-4).step()
    torch.testing.assert_close(program.full_state_dict(), dict(model.state_dict()), rtol=0, atol=1e-5)


@pytest.mark.parametrize("own_optimizer", [True, False], ids=["ours", "torch's"])
def test_every_shard_of_a_layer_that_one_rank_took_is_updated(ranks, own_optimizer):
    ranks.run(2, update_after_a_branch, own_optimizer)


def clip_and_update_experts():
    model, batches = causal_model("qwen3_moe"), [token_batch(2, 8), token_batch(3, 9, 1)]
    program = rc.compile(model, batches[0], mesh=rc.Mesh(1, 2))
    program.step(batches[dist.get_rank()])
    eager_step(model, batches)
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    torch.testing.assert_close(program.clip_grad_norm_(0.1).cpu(), norm)
    assert_same_gradients(
        program.full_gradients(), {name: own.grad for name, own in model.named_parameters()}
    )
    for trained in (program, model):
        torch.optim.AdamW(trained.parameters(), eps=1e-4, fused=True).step()
    torch.testing.assert_close(program.full_state_dict(), dict(model.state_dict()), rtol=0, atol=1e-5)


def test_clipping_and_torchs_fused_adamw_under_expert_parallelism(ranks):
    ranks.run(2, clip_and_update_experts)
