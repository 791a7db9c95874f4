"""Tiny scripts in the style of transformers' and TRL's own, which take the trainer's class as an argument."""

import os
import random
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import transformers
from datasets import Dataset, disable_progress_bars
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.models import VOCABULARY, causal_model

WORDS = [f"w{index}" for index in range(VOCABULARY - 2)]
_TIMES = ("runtime", "per_second", "preparation_time", "total_flos")


def save_base(folder, kind="llama", **changes):
    vocabulary = {word: index for index, word in enumerate(["<pad>", "<eos>", *WORDS])}
    words = Tokenizer(models.WordLevel(vocabulary, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="<pad>",
        eos_token="<eos>",
        model_input_names=["input_ids", "attention_mask"],
    ).save_pretrained(folder)
    causal_model(kind, **changes).save_pretrained(folder)
    return str(folder)


def texts(count, *columns, seed=0):
    """Runs of successive words, which a model can learn."""
    draw = random.Random(seed)

    def text():
        start = draw.randrange(20)
        return " " + " ".join(WORDS[start : start + draw.randint(2, 9)])

    return Dataset.from_list([{column: text() for column in columns} for _ in range(count)])


@contextmanager
def own_environment():
    """accelerate's variables and state would outlive the test. TRL sends no report in CI."""
    from accelerate.state import AcceleratorState, GradientState

    disable_progress_bars()
    with mock.patch.dict(os.environ, CI="1", HF_HUB_DISABLE_TELEMETRY="1"):
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()


def settings(output, batch=4, **changes):
    """`batch` is the global one."""
    world = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    return {
        "output_dir": str(output),
        "per_device_train_batch_size": batch // world,
        "per_device_eval_batch_size": batch // world,
        "learning_rate": 3e-3,
        "max_steps": 4,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "bf16": False,
        "use_cpu": True,
    } | changes


def history(trainer):
    return [
        {key: value for key, value in entry.items() if not key.endswith(_TIMES)}
        for entry in trainer.state.log_history
    ]


def assert_same_logs(ours, theirs, only=None):
    assert len(ours) == len(theirs) > 1
    for own, other in zip(ours, theirs, strict=True):
        assert own.keys() == other.keys()
        keys = [key for key in other if only is None or key in only]
        if abs(other.get("rewards/margins", 1)) < 1e-7 and only is None:
            keys.remove("rewards/accuracies")  # all pairs are tied, and rounding may break a tie
        expected = {key: other[key] for key in keys}
        assert {key: own[key] for key in keys} == pytest.approx(expected, rel=1e-4, abs=1e-3), (own, other)


def weights(model):
    return {name: value.detach().clone() for name, value in model.state_dict().items()}


def assert_same_weights(ours, theirs):
    """Adam turns the rounding of a gradient near 0 into a step of up to the learning rate."""
    assert ours.keys() == theirs.keys()
    for name, value in theirs.items():
        assert (ours[name] - value).abs().mean() < 1e-5, name
