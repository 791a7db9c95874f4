"""A small model that uses every option, and batches of pairs for it."""

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from ruda_compile.nn import AttentionOptions, EncoderDecoder, EncoderDecoderClassifier, Rotary, StackConfig

SOURCE = StackConfig(
    vocabulary=23,
    width=12,
    layers=2,
    heads=3,
    feed_forward_width=10,
    positions=16,
    token_types=2,
    attention=[AttentionOptions(window=(1, 2)), AttentionOptions(transform=Rotary(100))],
)
TARGET = StackConfig(
    vocabulary=17,
    width=10,
    layers=2,
    heads=2,
    head_width=6,
    feed_forward_width=14,
    norm=nn.RMSNorm,
    attention=[
        AttentionOptions(causal=True, transform=Rotary()),
        AttentionOptions(causal=True, window=(2, -1), scale=0.7),
    ],
)
CROSS = [AttentionOptions(), AttentionOptions(transform=Rotary())]
# Source and target lengths. Either side of a pair may be empty.
LENGTHS = [(5, 3), (0, 4), (7, 6), (3, 0), (1, 1)]


def translator(**options):
    torch.manual_seed(0)
    return EncoderDecoder(SOURCE, TARGET, cross_attention=CROSS, **{"tie_head": True, **options})


def classifier(pooling):
    torch.manual_seed(0)
    return EncoderDecoderClassifier(SOURCE, TARGET, 3, pooling=pooling, head_norm=True, cross_attention=CROSS)


def pairs(lengths=LENGTHS, classes=False):
    generator = torch.Generator().manual_seed(1)

    def draw(limit, *size):
        return torch.randint(limit, size, generator=generator)

    return [
        {"input_ids": draw(23, source), "token_type_ids": draw(2, source)}
        | (
            {"decoder_input_ids": draw(17, target), "labels": draw(3)}
            if classes
            else {"labels": draw(17, target)}
        )
        for source, target in lengths
    ]


def _sides(examples):
    target = "decoder_input_ids" if "decoder_input_ids" in examples[0] else "labels"
    return {"": [pair["input_ids"] for pair in examples], "decoder_": [pair[target] for pair in examples]}


def _collated(examples, join):
    columns = {key: [pair[key] for pair in examples] for key in examples[0]}
    return {key: join(key, parts) if parts[0].dim() else torch.stack(parts) for key, parts in columns.items()}


def padded(examples):
    batch = _collated(examples, lambda key, parts: pad_sequence(parts, True, -100 * (key == "labels")))
    for prefix, parts in _sides(examples).items():
        batch[f"{prefix}attention_mask"] = pad_sequence([torch.ones_like(part) for part in parts], True)
    return batch


def packed(examples):
    batch = _collated(examples, lambda _, parts: torch.cat(parts)[None])
    for prefix, parts in _sides(examples).items():
        batch[f"{prefix}cu_seqlens"] = torch.tensor([0, *map(len, parts)]).cumsum(0)
    return batch


def alone(pair):
    return {key: value[None] for key, value in pair.items()}


def loss_and_gradients(model, batch):
    model.zero_grad()
    loss = model(**batch).loss
    loss.backward()
    return loss.detach(), {name: parameter.grad for name, parameter in model.named_parameters()}
