"""Preference records, in each form that they are published in."""

import json
from contextlib import ExitStack

import numpy as np
import pytest
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from ruda_compile.cli.built_in import byte_tokenizer
from ruda_compile.cli.data.fields import Fields
from ruda_compile.cli.data.loading import Loader
from ruda_compile.cli.data.sources import open_data
from ruda_compile.errors import UsageError
from tests.cli.reading import write_records


def said(role, content):
    return {"role": role, "content": content}


ASKED, GOOD, BAD = said("user", "Sky?"), said("assistant", "Blue."), said("assistant", "Green.")
EARLIER = [said("user", "Hi"), said("assistant", "Yes?")]


def pairs_of(folder, records, seq_len=64, tokenizer=None, chosen=()):
    """Each side's prompt and answer."""
    tokenizer, fields = tokenizer or byte_tokenizer(), Fields(chosen, preferences=True)
    sources = open_data(write_records(folder / "a.jsonl", records), None, fields, ExitStack())
    rows = Loader("dpo", tokenizer, seq_len).load(sources, training=True)

    def side(batch, name):
        tokens, learned = batch[f"{name}_ids"][0], batch[f"{name}_labels"][0] != -100
        return tuple(
            tokenizer.decode(tokens[own]).replace("<|endoftext|>", "$") for own in (~learned, learned)
        )

    batches = (rows.batch(np.array([row])) for row in range(len(rows)))
    return [(side(batch, "chosen"), side(batch, "rejected")) for batch in batches]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "The sky is", "chosen": " blue.", "rejected": " green."},
        {"chosen": "The sky is blue.", "rejected": "The sky is green."},
        {
            "Prompt": None,
            "Chosen ": "The sky is blue.",
            "REJECTED": "The sky is green.<|endoftext|>",
            "id": 7,
        },
    ],
)
def test_plain_texts(tmp_path, record):
    assert pairs_of(tmp_path, [record]) == [(("The sky is", " blue.$"), ("The sky is", " green.$"))]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]},
        {"chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
        {"prompt": "Sky?", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD], "messages": [ASKED, GOOD]},
        {"prompt": [ASKED], "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
        {"prompt": "Sky?", "chosen": [GOOD], "rejected": json.dumps([BAD])},
        {"prompt": [ASKED], "chosen": "Blue.", "rejected": "Green."},
        {"prompt": [ASKED], "chosen": {"from": "gpt", "value": "Blue."}, "rejected": BAD},
        {"prompt": [ASKED], "chosen": json.dumps(GOOD), "rejected": json.dumps(BAD)},
    ],
)
def test_chats(tmp_path, record):
    prompt = "user:\nSky?\nassistant:\n"
    assert pairs_of(tmp_path, [record]) == [((prompt, "Blue.$"), (prompt, "Green.$"))]


def test_answers_that_both_sides_share_belong_to_the_prompt(tmp_path):
    ((chosen, _),) = pairs_of(
        tmp_path, [{"chosen": [*EARLIER, ASKED, GOOD], "rejected": [*EARLIER, ASKED, BAD]}]
    )
    assert chosen == ("user:\nHi\nassistant:\nYes?$user:\nSky?\nassistant:\n", "Blue.$")


def test_an_answer_may_be_the_start_of_the_other(tmp_path):
    assert pairs_of(tmp_path, [{"chosen": "Say no", "rejected": "Say no more"}]) == [
        (("Say n", "o$"), ("Say n", "o more$"))
    ]


def test_both_answers_start_where_either_merges_with_the_prompt(tmp_path):
    bpe = models.BPE({token: at for at, token in enumerate(["$", "q", "a", "b", "c", "ab"])}, [("a", "b")])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(bpe), eos_token="$")
    found = pairs_of(tmp_path, [{"prompt": "qa", "chosen": "b", "rejected": "c"}], tokenizer=tokenizer)
    assert found == [(("q", "ab $"), ("q", "a c $"))]


def test_a_pair_is_cut_or_left_out_whole(tmp_path, capsys):
    sides = [("a", "bcdefg", "hijklm"), ("a", "bcdefg", " "), ("abcd", "e", "f"), ("x", "y", "z")]
    records = [dict(zip(("prompt", "chosen", "rejected"), own, strict=True)) for own in sides]

    assert pairs_of(tmp_path, records, 4) == [(("a", "bcd"), ("a", "hij")), (("x", "y$"), ("x", "z$"))]
    assert capsys.readouterr().err.count(": 1 record (") == 3


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "a", "completion": "b"}, "needs the fields `chosen` and `rejected`"),
        ({"chosen": [GOOD], "rejected": [BAD]}, "do not begin with the same message"),
        ({"prompt": "Sea?", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]}, "another prompt"),
        ({"question": "Sky?", "chosen": "Blue.", "rejected": "Green."}, "'question'"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, record, message):
    with pytest.raises(UsageError, match=message):
        pairs_of(tmp_path, [record])


def test_options_that_do_not_go_with_preferences_are_named(tmp_path, job_of):
    write_records(tmp_path / "a.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "c"}])
    assert "Add --task dpo" in job_of("--data", "a.jsonl")
    assert "Give --task dpo too" in job_of("--beta", 0.2)
    assert "needs --data" in job_of("--task", "dpo")
    assert "Leave --pack out" in job_of("--task", "dpo", "--data", "a.jsonl", "--pack")
