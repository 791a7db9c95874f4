import copy

import torch
import transformers

import ruda_compile as rc
from tests.models import token_batch


def on_meta(model, kind=transformers.AutoModelForCausalLM, **changes):
    config = copy.deepcopy(model.config)
    config.update(changes)
    with torch.device("meta"):
        return kind.from_config(config)


def compiled(model, **options):
    return rc.compile(model, token_batch(2, 8), **options)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
