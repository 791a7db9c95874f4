import torch
from torch.nn.functional import scaled_dot_product_attention

from ruda_compile import ops
from ruda_compile.ir.specs import spec_of
from tests.models import causal_model, token_batch
from tests.passes.support import assert_same_meaning, calls, rows, step_after


def test_attention_takes_the_causal_flag_the_padding_and_unrepeated_heads():
    model = causal_model("llama")
    step = step_after("causal_masks", model, token_batch(2, 8))
    ((query, key, _, bias, padding, causal, _),) = [node.args for node in calls(step, ops.attention)]
    assert (bias, padding.name, causal) == (None, "padding", True)
    assert (spec_of(query).shape[2], spec_of(key).shape[2]) == (4, 2)
    assert not calls(step, ops.attention_mask)
    assert_same_meaning(step, model, token_batch(3, 6, padding="left"))


def test_a_sliding_window_becomes_the_first_key_of_each_query():
    model = causal_model("qwen3", use_sliding_window=True, sliding_window=3, max_window_layers=1)
    step = step_after("causal_masks", model, token_batch(2, 8))
    assert [(node.args[3], node.args[5], len(node.args[7:])) for node in calls(step, ops.attention)] == [
        (None, True, 0),
        (None, True, 1),
    ]
    assert_same_meaning(step, model, token_batch(3, 6, padding="left"))


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.projection = torch.nn.Linear(4, 4)

    def forward(self, x, mask):
        heads = self.projection(x)[:, None]
        return scaled_dot_product_attention(heads, heads, heads, mask)[:, 0]


class Windowed(torch.nn.Module):
    """The second block sees a window, and the others everything before."""

    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList(Block() for _ in range(3))

    def forward(self, x, labels):
        batch, length = labels.shape
        starts = (torch.arange(length) - 1).clamp(min=0).int().expand(batch, length)
        for block, first_keys in zip(self.blocks, [None, starts, None], strict=True):
            x = block(
                x,
                ops.attention_mask(
                    [batch, 1, length, length], torch.bool, True, None, None, first_keys, None
                ),
            )
        return x.square().sum(2).mean()


def test_starts_reach_attention_through_the_blocks_that_are_given_them():
    model = Windowed()
    step = step_after("causal_masks", model, rows())
    assert {tuple(map(str, node.args[7:])) for node in calls(step, ops.attention)} == {(), ("starts",)}
    assert not calls(step, ops.attention_mask)
    assert_same_meaning(step_after("gradient_sums", model, rows()), model, rows(4))
