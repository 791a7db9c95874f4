"""Uneven windows, and the comparison with a loss written out in eager PyTorch."""

import math

import pytest
import torch
import torch.distributed as dist
import transformers

from tests.eager import assert_same_gradients
from tests.models import VOCABULARY

_SEQ2SEQ = {
    "t5": {"d_model": 16, "d_kv": 4, "d_ff": 22, "num_layers": 2, "num_heads": 3, "dropout_rate": 0.0},
    "bart": {
        "d_model": 16,
        "dropout": 0.0,
        "init_std": 0.2,
        "max_position_embeddings": 32,
        **{
            f"{side}_{key}": value
            for side in ("encoder", "decoder")
            for key, value in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 22))
        },
    },
}


def on_meshes(*cases):
    """Each case is `(..., mesh, quick)`."""
    return [
        pytest.param(
            *values,
            id="-".join([*values[:-1], "x".join(map(str, values[-1]))]),
            marks=[] if quick else pytest.mark.slow,
        )
        for *values, quick in cases
    ]


def run_on(ranks, function, *args):
    """The last argument is the mesh."""
    return ranks.run(math.prod(args[-1]), function, *args)


def own_share(batches):
    """The last rank gets nothing, and the others unequal numbers of micro-batches."""
    rank, world = dist.get_rank(), dist.get_world_size()
    return [] if rank == world - 1 else batches[rank :: world - 1]


def assert_matches(program, loss, model, expected):
    """`expected` is the loss of one process, still attached to `model`."""
    model.zero_grad()
    expected.backward()
    torch.testing.assert_close(loss.global_mean(), expected.detach(), rtol=1e-5, atol=1e-6)
    assert_same_gradients(
        program.full_gradients(), {name: value.grad for name, value in model.named_parameters()}
    )
    program.zero_grad()


def seq2seq_model(kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=VOCABULARY, decoder_start_token_id=0, **_SEQ2SEQ[kind]
    )
    return transformers.AutoModelForSeq2SeqLM.from_config(config).train()


def random_tokens(length, seed):
    return torch.randint(3, VOCABULARY, (1, length), generator=torch.Generator().manual_seed(seed))


def boundaries(documents):
    return torch.tensor([0, *(document.shape[1] for document in documents)], dtype=torch.int32).cumsum(0)
