"""Experts of transformers that normalise their results before those are weighted."""

import types

import pytest
import torch
from torch import nn

import ruda_compile as rc
from tests.eager import assert_matches_eager
from tests.models import feature_batch


def test_a_norm_without_parameters_after_the_experts_is_applied():
    library = pytest.importorskip("transformers.models.muse_spark.modeling_muse_spark")

    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            sizes = {"num_local_experts": 4, "moe_hidden_size": 5, "moe_intermediate_size": 6}
            settings = {"hidden_act": "silu", "post_norm_eps": 1e-6, "_experts_implementation": "eager"}
            self.experts = library.MuseSparkExperts(types.SimpleNamespace(**sizes, **settings))
            self.experts.post_expert_norm = nn.RMSNorm(5, elementwise_affine=False)
            self.router, self.head = nn.Linear(5, 4), nn.Linear(5, 3)
            for parameter in self.experts.parameters():
                nn.init.normal_(parameter)

        def forward(self, x, y):
            weights, ids = self.router(x).softmax(-1).topk(2)
            return (self.head(self.experts(x, ids, weights)) - y).square().mean()

    torch.manual_seed(0)
    model, batch = Routed(), feature_batch(6)
    program = rc.compile(model, batch)
    assert_matches_eager(program, program.step(batch), model, [batch])
