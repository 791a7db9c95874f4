"""The reference modules in eager PyTorch, against transformers' DeepSeek-V4 and written-out formulas."""

import math
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import ruda_compile as rc
from ruda_compile import nn
from tests.eager import assert_same_gradients
from tests.models import token_batch
from tests.nn.compressed.models import HEAVY, SPARSE, WIDTH, attention, deepseek, reference, shaken

# Parts of our parameters' names, and transformers' for the same. They are replaced in this order.
NAMES = {
    "tokens.": "embed_tokens.",
    "attention_connection": "attn_hc",
    "feed_forward_connection": "ffn_hc",
    "hc.projection": "hc.fn",
    "hc.bias": "hc.base",
    "hc.gains": "hc.scale",
    "attention_norm": "input_layernorm",
    "feed_forward_norm": "post_attention_layernorm",
    "attention.": "self_attn.",
    "indexer.compressor.": "compressor.indexer.",
    "attn.indexer.queries": "attn.compressor.indexer.q_b_proj",
    "attn.indexer.head_weights": "attn.compressor.indexer.scorer.weights_proj",
    "query_down": "q_a_proj",
    "query_norm": "q_a_norm",
    "query_up": "q_b_proj",
    "local_norm": "kv_norm",
    "local": "kv_proj",
    "values": "kv_proj",
    "gates": "gate_proj",
    "r.norm": "r.kv_norm",
    "sink": "sinks",
    "output_down": "o_a_proj",
    "output_up": "o_b_proj",
    "feed_forward.": "mlp.",
}


class DenseLayer(nn.GatedFeedForward):
    def forward(self, hidden, input_ids):
        return super().forward(hidden)


class MeanOfStreams(torch.nn.Module):
    def forward(self, streams):
        return streams.mean(2)


def as_ours(theirs, name, gradient=False):
    """transformers keeps the mixing logits transposed."""
    for part, replacement in NAMES.items():
        name = name.replace(part, replacement)
    value = theirs.get_parameter("lm_head.weight" if name == "head.weight" else f"model.{name}")
    value = value.grad if gradient else value
    if name.endswith(("hc.fn", "hc.base")):
        return torch.cat([value[:8], value[8:].unflatten(0, (4, 4)).transpose(0, 1).flatten(0, 1)])
    return value


@pytest.mark.parametrize("length", [2, 3, 4, 7, 8, 9, 16, 35])
def test_the_model_matches_deepseek_v4_with_its_merge_and_feed_forward_replaced(length):
    ours, theirs = reference(dense=(0, 1)), deepseek(hc_eps=0.0)
    theirs.model.hc_head = MeanOfStreams()
    for layer in theirs.model.layers:
        layer.mlp = DenseLayer(WIDTH, 14)
    ours.load_state_dict({name: as_ours(theirs, name) for name in ours.state_dict()})
    batch = token_batch(3, length)
    found, expected = ours(**batch), theirs(**batch)
    assert_close(found.logits, expected.logits, rtol=0, atol=5e-5)
    assert_close(found.loss, expected.loss)
    (found.loss + expected.loss).backward()
    gradients = {name: value.grad for name, value in ours.named_parameters()}
    wanted = {name: as_ours(theirs, name, gradient=True) for name in gradients}
    for name in [name for name in wanted if wanted[name] is None and "indexer" not in name]:
        # transformers skips a compressor that has no whole block.
        wanted[name] = torch.zeros_like(gradients[name])
    assert_same_gradients(gradients, wanted)


@pytest.mark.parametrize("streams", [1, 2, 4])
def test_a_new_hyper_connection_is_close_to_a_plain_residual(streams):
    torch.manual_seed(0)
    connection, hidden = nn.HyperConnection(WIDTH, streams), torch.randn(2, 5, WIDTH)
    pre, post, residual = connection.mixing(nn.expand_streams(hidden, streams))
    assert_close(pre, torch.full_like(pre, 1 / max(streams, 2)), rtol=0.05, atol=0)
    assert_close(post, torch.ones_like(post), rtol=0.05, atol=0)
    kept = math.exp(2) / (math.exp(2) + streams - 1)
    assert_close(residual.diagonal(0, -2, -1), torch.full_like(pre, kept), rtol=0.05, atol=0)
    assert_close(residual.sum(-1), torch.ones_like(pre))
    mixed = connection(nn.expand_streams(hidden, streams), torch.ones_like)
    assert_close(nn.merge_streams(mixed), hidden + 1, rtol=0, atol=0.05)


def written_out(layer, hidden, valid, warmup):
    """One row's outputs and indexer losses, a token at a time, for a layer that turns nothing."""
    config, indexer = layer.config, layer.indexer

    def entry(compressor, number):
        members = [(t, slice(-compressor.dim, None)) for t in range(4 * number, 4 * number + 4)]
        members += [(t, slice(compressor.dim)) for t in range(max(4 * number - 4, 0), 4 * number)]
        if not (members := [(t, part) for t, part in members if valid[t]]):
            return None
        values = torch.stack([compressor.values(hidden[t])[part] for t, part in members])
        gates = [(compressor.gates(hidden[t]) + compressor.position_bias[t % 4])[part] for t, part in members]
        return compressor.norm((torch.stack(gates).softmax(0) * values).sum(0))

    outputs, losses = torch.zeros_like(hidden), {}
    for t in valid.nonzero().flatten().tolist():
        latent = layer.query_norm(layer.query_down(hidden[t]))
        queries, weights = indexer.queries(latent).view(16, 16), indexer.head_weights(hidden[t]) / 16
        keys = {number: entry(indexer.compressor, number) for number in range((t + 1) // 4)}
        scores = {number: weights @ (queries @ key).relu() for number, key in keys.items() if key is not None}
        chosen = sorted(scores, key=lambda number: -scores[number])[: None if warmup else layer.topk]
        rows = [layer.local_norm(layer.local(hidden[s])) for s in range(max(t - 4, 0), t + 1) if valid[s]]
        rows = torch.stack([*(entry(layer.compressor, number) for number in chosen), *rows])
        queries = torch.nn.functional.rms_norm(layer.query_up(latent).view(4, 16), (16,), eps=config.eps)
        sink = [layer.sink[:, None]] if config.sink else []
        probabilities = torch.cat([queries @ rows.T / 4, *sink], 1).softmax(1)[:, : len(rows)]
        down = layer.output_down.weight.view(2, 10, 32) @ (probabilities @ rows).view(2, 32, 1)
        outputs[t] = layer.output_up(down.flatten())
        if chosen:
            target = probabilities[:, : len(chosen)].sum(0).detach()
            predicted = torch.stack([scores[number] for number in chosen]).log_softmax(0)
            losses[t] = torch.nn.functional.kl_div(predicted, target / target.sum(), reduction="sum")
    return outputs, losses


@pytest.mark.parametrize(("warmup", "sink"), [(False, True), (True, True), (False, False)])
def test_sparse_attention_and_its_indexer_loss_with_gaps_in_the_row(warmup, sink):
    torch.manual_seed(0)
    layer = shaken(attention(SPARSE, topk=2, rope_dim=0, sink=sink)).double()
    hidden, valid = torch.randn(27, WIDTH).double(), torch.rand(27) < 0.8
    valid[:5] = valid[11:20] = False
    given = hidden.masked_fill(~valid[:, None], math.nan)[None].requires_grad_()
    found = layer(given, valid[None], indexer_warmup=warmup, output_indexer_loss=True)
    outputs, losses = written_out(layer, hidden, valid, warmup)
    assert_close(found.output[0], outputs)
    assert found.indexer_loss.valid[0].nonzero().flatten().tolist() == list(losses)
    expected_loss = sum(losses.values()) / len(losses)
    assert_close(found.indexer_loss.mean(), expected_loss)

    def gradients(loss):
        names, values = zip(*layer.named_parameters(), ("input", given), strict=True)
        parts = torch.autograd.grad(loss, values, retain_graph=True, allow_unused=True)
        return {name: part for name, part in zip(names, parts, strict=True) if part is not None}

    indexers = {name for name, _ in layer.named_parameters() if name.startswith("indexer")}
    own, main = gradients(found.indexer_loss.mean()), gradients(found.output.sum())
    assert set(own) == indexers and not indexers & set(main)
    assert_close(own, {name: part for name, part in gradients(expected_loss).items() if name in indexers})
    assert main.pop("input").isfinite().all()
    assert_close(main, gradients(outputs.sum()))


@pytest.mark.parametrize("steps", [[1] * 21, [3, 1, 4, 8, 5], [8, 13], [17, 2, 2]], ids=str)
def test_any_split_into_cached_steps_gives_the_logits_of_the_whole(steps):
    model, batch = reference().double(), token_batch(3, 21, padding="left")
    tokens, mask = batch["input_ids"], batch["attention_mask"]
    mask[0, 6:17] = 0
    cache, parts, end = None, [], 0
    for number, length in enumerate(steps):
        start, end = end, end + length
        new_or_all = mask[:, start * (number % 2) : end]
        output = model(tokens[:, start:end], new_or_all, cache=cache, use_cache=True)
        cache, parts = output.cache, [*parts, output.logits]
    assert_close(torch.cat(parts, 1), model(tokens, mask).logits)


def test_generation_takes_the_best_token_of_the_uncached_model():
    model, prompt = reference().double(), token_batch(2, 3)["input_ids"]
    generated = model.generate(prompt, max_new_tokens=15)
    assert torch.equal(generated[:, :3], prompt)
    assert torch.equal(generated[:, 3:], model(generated).logits.argmax(-1)[:, 2:-1])


def test_a_packed_batch_equals_its_documents_alone():
    model, lengths = reference((SPARSE, HEAVY, SPARSE)).double(), [13, 0, 3, 1, 18]
    tokens, options = token_batch(1, 35)["input_ids"], {"output_indexer_loss": True, "output_routing": True}
    packed = model(tokens, labels=tokens, cu_seqlens=torch.tensor([0, *lengths]).cumsum(0), **options)
    alone = [model(part, labels=part, **options) for part in tokens.split(lengths, 1) if part.numel()]
    assert_close(packed.logits, torch.cat([output.logits for output in alone], 1))
    assert_close(packed.routing[1].router_logits, torch.cat([one.routing[1].router_logits for one in alone]))
    assert_close(packed.loss, (12 * alone[0].loss + 2 * alone[1].loss + 17 * alone[3].loss) / 31)
    zero = torch.zeros((), dtype=torch.float64)
    by_document = torch.stack([alone[0].indexer_loss, zero, zero, zero, alone[3].indexer_loss])
    assert_close(packed.document_indexer_losses, by_document)
    assert_close(packed.indexer_loss, (10 * by_document[0] + 15 * by_document[4]) / 25)


@pytest.mark.parametrize("bounds", [[0], [0, 0]])
def test_a_packed_batch_may_have_no_tokens(bounds):
    model, tokens = reference(), torch.zeros(1, 0, dtype=torch.int64)
    output = model(tokens, labels=tokens, cu_seqlens=torch.tensor(bounds), output_indexer_loss=True)
    assert output.logits.shape[:2] == (1, 0) and output.loss == 0 and output.loss.requires_grad
    assert output.document_indexer_losses.tolist() == [0] * (len(bounds) - 1)


def test_what_cannot_be_built_or_run_is_refused():
    model, tokens = reference(), torch.zeros(2, 5, dtype=torch.int64)
    config, cache = model.layers[0].attention.config, model(tokens, use_cache=True).cache
    two_streams = nn.CompressedLayer(attention(HEAVY), torch.nn.Identity(), streams=2)
    for message, attempt in {
        "streams is 0": lambda: nn.HyperConnection(8, 0),
        "eps is 0": lambda: nn.HyperConnection(8, eps=0),
        "rope_dim is 3": lambda: replace(config, rope_dim=3),
        "rope_dim is 4.*0 to 2": lambda: nn.CompressedSparseAttention(config, index_dim=2),
        "3 equal output_groups": lambda: replace(config, output_groups=3),
        "topk is 0": lambda: nn.CompressedSparseAttention(config, topk=0),
        "ratio is 2.5": lambda: nn.HeavilyCompressedAttention(config, 2.5),
        "all alike": lambda: nn.CompressedLM(5, [model.layers[0], two_streams]),
        "a token or more": lambda: model(tokens[:, :0]),
        "attention_mask has shape": lambda: model(tokens, torch.ones(2, 7), cache=cache),
        "labels has shape": lambda: model(tokens, labels=tokens[:, 1:]),
        "other rows or layers": lambda: model(tokens[:1], cache=cache),
        "cannot be decoded": lambda: model(tokens[:1], cu_seqlens=torch.tensor([0, 5]), use_cache=True),
        "cover the cached": lambda: model.layers[0].attention(torch.ones(2, 1, WIDTH), cache=cache.layers[0]),
    }.items():
        with pytest.raises(rc.RudaError, match=message):
            attempt()
