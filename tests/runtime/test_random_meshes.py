"""Seeded random meshes over all axes, run in one process, give the answer of one process."""

import math
import random

import pytest

import ruda_compile as rc
from ruda_compile.inspection.comparison import compare, eager_outcome
from ruda_compile.inspection.in_process import InProcess
from ruda_compile.mesh import AXES, SCHEDULES
from tests.models import causal_model, joined, token_batch


def random_mesh(draw):
    while (
        not 1
        < math.prod((sizes := {axis: draw.choice([1, 1, 1, 2, 2, 3, 4]) for axis in AXES}).values())
        <= 16
    ):
        pass
    return rc.Mesh(**sizes, schedule=draw.choice(SCHEDULES))


def random_model(draw):
    kind = draw.choice(["llama", "qwen3", "gpt2", "mixtral", "qwen3_moe", "deepseek_v3"])
    if kind in ("gpt2", "deepseek_v3"):
        return causal_model(kind)
    key_heads, group = draw.randint(1, 3), draw.randint(1, 3)
    return causal_model(
        kind,
        head_dim=4,
        num_hidden_layers=draw.randint(1, 5),
        hidden_size=4 * key_heads * group,
        num_attention_heads=key_heads * group,
        num_key_value_heads=key_heads,
        tie_word_embeddings=draw.random() < 0.5,
    )


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 40))]
)
def test_a_random_mesh_matches_one_process(seed):
    draw = random.Random(seed)
    mesh, model = random_mesh(draw), random_model(draw)
    windows = [
        [
            token_batch(draw.choice([0, 1, 2, 3]), draw.randint(2, 9), draw.getrandbits(30), "right")
            for _ in range(draw.choice([0, 1, 1, 2]))
        ]
        for _ in range(mesh.ranks)
    ]
    draw.choice(windows).append(token_batch(2, 6))
    outcome = InProcess(model, token_batch(2, 8), mesh).step(windows, draw.choice([None, 2**30]))
    found = compare(outcome, eager_outcome(model, joined([batch for own in windows for batch in own])))
    assert found.matches(), (mesh, found.loss_error, found.differing())
