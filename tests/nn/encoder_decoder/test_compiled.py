"""The reference model on ranks, one of which has no pairs."""

import pytest
import torch
import torch.distributed as dist

import ruda_compile as rc
from tests.eager import assert_same_gradients
from tests.nn.encoder_decoder.support import classifier, loss_and_gradients, packed, padded, pairs, translator
from tests.nn.encoder_decoder.test_eager import t5


def own_part(examples, collate):
    """The last rank gets nothing; the others get unequal shares."""
    shares = [examples] if dist.get_world_size() == 2 else [examples[:3], examples[3:]]
    return [collate(share) for share in shares[dist.get_rank() :][:1]]


def check_steps(model, examples):
    program = rc.compile(model, padded(examples))
    expected_loss, expected = loss_and_gradients(model, padded(examples))
    for collate in (padded, packed):
        program.zero_grad()
        loss = program.step(own_part(examples, collate))
        torch.testing.assert_close(loss.global_mean(), expected_loss)
        assert_same_gradients(program.full_gradients(), expected)
    return loss.global_count


def translate(tied):
    if not tied:
        return check_steps(translator(), pairs())
    torch.manual_seed(0)
    # One table on both sides and in the head, and one bias for all layers of a side.
    _, model, _ = t5()
    return check_steps(model, [{key: pair[key] for key in ("input_ids", "labels")} for pair in pairs()])


def classify(pooling):
    return check_steps(classifier(pooling), pairs(classes=True))


def generate():
    model = translator(tie_head=False).eval()
    batch = padded(pairs())
    program = rc.compile(model, batch)
    source = {key: batch[key] for key in ("input_ids", "attention_mask", "token_type_ids")}
    memory = program.encode(source)
    target = {"decoder_input_ids": batch["labels"].clamp(min=0), "attention_mask": batch["attention_mask"]}
    decoded = program.decode({**target, "encoder_outputs": memory})
    torch.testing.assert_close(decoded.logits, model(**source | target).logits, rtol=1e-4, atol=1e-4)

    own = {key: value[[slice(3), slice(3, 5), slice(0)][dist.get_rank()]] for key, value in source.items()}
    options = {"max_new_tokens": 5 - 2 * dist.get_rank(), "eos_token_id": 3}
    tokens = program.generate(**own, **options)
    assert tokens.tolist() == model.generate(**own, **options).tolist()
    return len(tokens)


@pytest.mark.parametrize(("world", "tied"), [pytest.param(2, True, marks=pytest.mark.slow), (3, False)])
def test_padded_and_packed_pairs_match_eager(ranks, world, tied):
    assert ranks.run(world, translate, tied) == [14] * world


@pytest.mark.parametrize(("world", "pooling"), [(2, "last"), pytest.param(3, "max", marks=pytest.mark.slow)])
def test_classification_matches_eager_and_counts_valid_pairs(ranks, world, pooling):
    assert ranks.run(world, classify, pooling) == [4] * world


@pytest.mark.slow
def test_encoding_decoding_and_generation_match_eager(ranks):
    assert ranks.run(3, generate) == [3, 2, 0]
