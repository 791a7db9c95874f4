"""The reference model as plain PyTorch: against transformers, and against itself one pair at a time."""

import math
import re
from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from transformers.models.t5.modeling_t5 import T5Attention

from ruda_compile.errors import RudaError
from ruda_compile.nn.attention import Attention, AttentionOptions, Places, Rotary
from ruda_compile.nn.decoding import decode_greedily, top_tokens
from ruda_compile.nn.encoder_decoder import EncoderDecoder
from ruda_compile.nn.stacks import StackConfig
from tests.eager import assert_same_gradients
from tests.nn.encoder_decoder.support import (
    SOURCE,
    TARGET,
    alone,
    classifier,
    loss_and_gradients,
    packed,
    padded,
    pairs,
    translator,
)

SIZES = {"vocabulary": 23, "width": 12, "layers": 2, "heads": 3, "feed_forward_width": 10}
TOKENS = {"decoder_start_token_id": 2, "eos_token_id": 5, "pad_token_id": 1}
TIED = {"tie_embeddings": True, "tie_head": True, "start_token_id": 2, "eos_token_id": 5, "pad_token_id": 1}


def bart():
    sides = {"layers": 2, "attention_heads": 3, "ffn_dim": 10}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sides.items()}
    config = transformers.BartConfig(
        vocab_size=23, d_model=12, max_position_embeddings=16, dropout=0.0, **sizes, **TOKENS
    )
    stack = StackConfig(**SIZES, positions=16, norm_first=False, embedding_norm=True, final_norm=False)
    names = {
        r"^encoder\.tokens": "shared",
        r"\.positions": ".embed_positions",
        "embedding_norm": "layernorm_embedding",
        "cross_attention": "encoder_attn",
        r"\.attention": ".self_attn",
        "attn_norm": "attn_layer_norm",
        "feed_forward_norm": "final_layer_norm",
        r"\.(q|k|v|out)(uery|ey|alue|put)\.": r".\1_proj.",
        r"\.up\.": ".fc1.",
        r"\.down\.": ".fc2.",
        "^": "model.",
    }
    return transformers.BartForConditionalGeneration(config), EncoderDecoder(stack, stack, **TIED), names


class RelativeBias(nn.Embedding):
    def __init__(self, bidirectional):
        super().__init__(32, 3)
        self.bidirectional = bidirectional

    def forward(self, distances):
        buckets = T5Attention._relative_position_bucket(distances, self.bidirectional)
        return super().forward(buckets).permute(0, 3, 1, 2)


def t5():
    config = transformers.T5Config(
        vocab_size=23, d_model=12, d_kv=5, d_ff=10, num_layers=2, num_heads=3, dropout_rate=0.0, **TOKENS
    )
    config.scale_decoder_outputs = False
    plain = {"activation": functional.relu, "norm": partial(nn.RMSNorm, eps=1e-6), "bias": False}
    source, target = (
        StackConfig(
            **SIZES,
            **plain,
            head_width=5,
            attention=AttentionOptions(causal, scale=1.0, bias=RelativeBias(not causal)),
        )
        for causal in (False, True)
    )
    ours = EncoderDecoder(source, target, cross_attention=AttentionOptions(scale=1.0), **TIED)
    names = {
        r"^encoder\.tokens": "shared",
        r"\.layers\.": ".block.",
        "cross_attention_norm": "layer.1.layer_norm",
        r"\.attention_norm": ".layer.0.layer_norm",
        r"cross_attention\.": "layer.1.EncDecAttention.",
        r"\.attention\.": ".layer.0.SelfAttention.",
        "score_bias": "relative_attention_bias",
        r"\.(q|k|v|o)(uery|ey|alue|utput)\.": r".\1.",
        "feed_forward_norm": "layer.last.layer_norm",
        r"\.up\.": ".layer.last.DenseReluDense.wi.",
        r"\.down\.": ".layer.last.DenseReluDense.wo.",
        r"^(encoder.*)last": r"\g<1>1",
        "last": "2",
        "final_norm": "final_layer_norm",
    }
    return transformers.T5ForConditionalGeneration(config), ours, names


@pytest.mark.parametrize("build", [bart, t5])
def test_loss_gradients_and_generation_are_those_of_transformers(build):
    torch.manual_seed(0)
    theirs, ours, renamings = build()

    def their(name, tensors):
        for pattern, replacement in renamings.items():
            name = re.sub(pattern, replacement, name)
        return tensors[name][2:] if "embed_positions" in name else tensors[name]

    with torch.no_grad():
        for name, parameter in ours.named_parameters():
            parameter.copy_(their(name, dict(theirs.named_parameters())).normal_(std=0.6))
    batch = padded(pairs([(5, 3), (2, 4), (7, 6), (4, 2)]))
    del batch["token_type_ids"]
    # transformers keeps the gradient from its padding token's embedding.
    for module in theirs.modules():
        if isinstance(module, nn.Embedding):
            module.padding_idx = None

    loss, gradients = loss_and_gradients(ours, batch)

    expected_loss, expected = loss_and_gradients(theirs, batch)
    torch.testing.assert_close(loss, expected_loss)
    assert_same_gradients(gradients, {name: their(name, expected) for name in gradients})
    prompt = {key: batch[key] for key in ("input_ids", "attention_mask")} | {"max_new_tokens": 7}
    for end in (5, int(ours.generate(**prompt)[0, 2])):
        expected_tokens = theirs.eval().generate(**prompt, eos_token_id=end, forced_eos_token_id=None)
        assert torch.equal(ours.generate(**prompt, eos_token_id=end), expected_tokens)


@pytest.mark.parametrize("causal", [False, True])
def test_attention_follows_its_formula(causal):
    torch.manual_seed(0)
    options = AttentionOptions(causal, window=(1, 2), scale=0.3, transform=Rotary(50))
    attention = Attention(4, 4, 1, 4, False, options).double()
    hidden, mask = torch.randn(1, 6, 4).double(), torch.tensor([[0, 0, 1, 1, 0, 1]])
    places = Places.of(hidden, mask, None)

    result = attention(hidden, places, attention.project(hidden, places.positions), places)[0]

    def turned(projection, at):
        pairs = torch.view_as_complex(projection(hidden[0, at]).view(2, 2))
        angles = at * torch.tensor([1, 50**-0.5], dtype=torch.float64)
        return torch.view_as_real(pairs * torch.exp(1j * angles)).flatten()

    for at in range(6):
        seen = [key for key in (2, 3, 5) if at - 1 <= key <= at + (0 if causal else 2)]
        scores = [0.3 * turned(attention.query, at) @ turned(attention.key, key) for key in seen]
        context = torch.tensor([score.item() for score in scores], dtype=torch.float64).softmax(
            0
        ) @ attention.value(hidden[0, seen])
        torch.testing.assert_close(result[at], attention.output(context))


@pytest.mark.parametrize("collate", [padded, packed])
def test_a_batch_equals_its_pairs_alone(collate):
    model, examples = translator().double(), pairs()

    loss, gradients = loss_and_gradients(model, collate(examples))

    model.zero_grad()
    sums = [model(**alone(pair)).loss * len(pair["labels"]) for pair in examples if len(pair["labels"])]
    expected = sum(sums) / sum(len(pair["labels"]) for pair in examples)
    expected.backward()
    torch.testing.assert_close(loss, expected.detach())
    assert_same_gradients(gradients, {name: value.grad for name, value in model.named_parameters()}, 1e-10)
    assert gradients["encoder.token_types.weight"].abs().min() > 0


def test_restarting_positions_mark_pairs_as_boundaries_do():
    model, lengths = translator().double(), [(5, 3), (1, 1), (2, 4)]
    batch = packed(pairs(lengths))
    expected = model(**batch).logits
    for prefix, side in zip(("", "decoder_"), zip(*lengths, strict=True), strict=True):
        del batch[f"{prefix}cu_seqlens"]
        batch[f"{prefix}position_ids"] = torch.cat([torch.arange(length) for length in side])[None]
    torch.testing.assert_close(model(**batch).logits, expected)


POOLED = {
    "mean": lambda x: x.mean(0),
    "max": lambda x: x.amax(0),
    "first": lambda x: x[0],
    "last": lambda x: x[-1],
}


@pytest.mark.parametrize("collate", [padded, packed])
@pytest.mark.parametrize("pooling", POOLED)
def test_classification_pools_each_pairs_own_tokens(pooling, collate):
    model, examples = classifier(pooling).double(), pairs(classes=True)

    output = model(**collate(examples))

    rows = [
        POOLED[pooling](model(**alone(pair)).last_hidden_state[0])
        if len(pair["decoder_input_ids"])
        else torch.zeros(10).double()
        for pair in examples
    ]
    logits, labels = model.head(model.head_norm(torch.stack(rows))), padded(examples)["labels"]
    valid = [True, True, True, False, True]
    torch.testing.assert_close(output.logits, logits)
    assert (output.token_counts.tolist(), output.valid_rows.tolist()) == ([3, 4, 6, 0, 1], valid)
    torch.testing.assert_close(output.loss, functional.cross_entropy(logits[valid], labels[valid]))


@pytest.mark.parametrize("ends", [(1, 2, 3, 4, 5, 6), (2, 5, 6), (6,)])
def test_any_split_into_cached_steps_gives_the_uncached_logits(ends):
    model, batch = translator().double(), padded(pairs(classes=True))
    tokens, mask = batch["decoder_input_ids"], batch["decoder_attention_mask"]
    memory = model.encode(batch["input_ids"], batch["attention_mask"])
    source = {"encoder_outputs": memory, "attention_mask": batch["attention_mask"]}
    expected = model.decode(tokens, decoder_attention_mask=mask, **source).logits

    for start, end in zip((0, *ends), ends, strict=False):
        output = model.decode(
            tokens[:, start:end], decoder_attention_mask=mask[:, :end], use_cache=True, **source
        )
        source = {"cache": output.cache}
        torch.testing.assert_close(output.logits, expected[:, start:end])


def test_what_does_not_fit_is_refused():
    model, tokens = translator(), torch.zeros(2, 3, dtype=torch.int64)
    memory = model.encode(tokens)
    cache = model.decode(tokens, memory, use_cache=True).cache
    mistakes = {
        "cannot be tied": lambda: translator(tie_embeddings=True),
        "options for 2 layers": lambda: EncoderDecoder(replace(SOURCE, layers=3), TARGET),
        "do not divide": lambda: replace(SOURCE, heads=5),
        "needs 1 rows": lambda: model.decode(tokens[:1], memory),
        "of width 12": lambda: model.decode(tokens, memory[..., :10]),
        "Make it cover both": lambda: model.decode(tokens, cache=cache, decoder_attention_mask=tokens),
        "no table": lambda: model(tokens, labels=tokens, decoder_token_type_ids=tokens),
        "5 source documents but 1": lambda: model(
            **packed(pairs()) | {"decoder_cu_seqlens": torch.tensor([0, 14])}
        ),
        "never decrease": lambda: model.encode(tokens[:1], cu_seqlens=torch.tensor([0, 2, 1, 3])),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(RudaError, match=message):
            mistake()


def test_the_best_tokens_skip_nan_and_prefer_lower_ids():
    logits = torch.tensor([[[9.0, 9, 9, 9], [math.nan, -math.inf, 2, 2]]])
    assert top_tokens(logits, 3).tolist() == [[2, 3, 1]]
    with pytest.raises(RudaError, match="best 5"):
        top_tokens(logits, 5)


def test_rows_that_have_ended_are_padded_until_all_have():
    def count_up(tokens, cache):
        assert tokens.shape[1] == (2 if cache is None else 1)
        return functional.one_hot(tokens + 1, 12).float(), "cache"

    prompt = torch.tensor([[0, 4], [0, 2]])
    assert decode_greedily(count_up, prompt, 9, 5, 0).tolist() == [[0, 4, 5, 0, 0], [0, 2, 3, 4, 5]]
    assert decode_greedily(count_up, prompt, 2, [5, 7]).tolist() == [[0, 4, 5, 5], [0, 2, 3, 4]]
    assert decode_greedily(count_up, prompt[:0], 2).shape == (0, 2)
