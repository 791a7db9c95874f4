"""A chat gives the same tokens however it is kept, and loses no part in silence."""

import importlib.util
import json
import re
from datetime import date
from pathlib import Path

import numpy as np
import pandas
import pytest

from ruda_compile.cli.built_in import byte_tokenizer
from ruda_compile.cli.data.encoders import ChatSettings
from ruda_compile.cli.data.loading import Loader
from ruda_compile.errors import UsageError
from tests.cli.reading import data_file, marked, write_records

REAL = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
SPECIAL = re.compile(r"<\|[\w:/. -]+\|>|<\uff5c[^\uff5c]+\uff5c>|<(?:start|end)_of_turn>|<\|\w+>|<\w+\|>")


def template(turn):
    opening = "<|{{ m.role }}|>"
    prompt = "{{ '<|assistant|>' if add_generation_prompt }}{# <|user|> #}"
    return "{{ bos_token }}{% for m in messages %}" + opening + turn + "{% endfor %}" + prompt


PLAIN = template("{{ m.content }}<|stop|>")
WITH_CALLS = "{{ tools | tojson if tools }}" + template(
    "{{ m.content }}{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|stop|>"
)


def user(text):
    return {"role": "user", "content": text}


def answer(text, **more):
    return {"role": "assistant", "content": text, **more}


def tokenizer_for(source):
    tokenizer = byte_tokenizer()
    specials = sorted(set(SPECIAL.findall(source)))
    tokenizer.add_special_tokens(
        {"bos_token": "<s>", "eos_token": "</s>", "additional_special_tokens": specials}
    )
    tokenizer.chat_template, tokenizer.add_bos_token = source, True
    return tokenizer


@pytest.fixture
def learned(tmp_path):
    def run(source, *records, path=None, **settings):
        records = [{"messages": each} if isinstance(each, list) else each for each in records]
        file, tokenizer = (
            data_file(path or write_records(tmp_path / "a.jsonl", records)),
            tokenizer_for(source),
        )
        rows = Loader("causal", tokenizer, 9999, chats=ChatSettings(**settings)).load([file], training=True)
        return marked(rows, tokenizer)

    return run


TIDE = {"name": "tide", "description": "High water.", "parameters": {"type": "object", "properties": {}}}
CALL = {"name": "tide", "arguments": {"port": "Orrow"}}


def tool_chat(call):
    messages = [user("When?"), answer(None, **call), {"role": "tool", "content": "6:10"}, answer("Early.")]
    return {"messages": messages, "tools": [{"type": "function", "function": TIDE}]}


def test_a_call_is_the_same_in_every_format(learned, tmp_path):
    in_text = CALL | {"arguments": json.dumps(CALL["arguments"])}
    turns = {"human": "When?", "function_call": json.dumps(CALL), "observation": "6:10", "gpt": "Early."}
    forms = [
        tool_chat({"tool_calls": [{"type": "function", "function": CALL}]}),
        tool_chat({"tool_calls": [{"id": "c1", "type": "function", "function": in_text}]}),
        tool_chat({"function_call": in_text}),
        {
            "conversations": [{"from": who, "value": text} for who, text in turns.items()],
            "tools": json.dumps([TIDE]),
        },
    ]
    expected = [
        f"{json.dumps(forms[0]['tools'])}<s><|user|>When?<|stop|><|assistant|>«{json.dumps(CALL)}<|stop|>»"
        "<|tool|>6:10<|stop|><|assistant|>«Early.<|stop|>»"
    ]

    for record in forms:
        assert learned(WITH_CALLS, record) == expected
        pandas.DataFrame([record]).to_csv(tmp_path / "a.csv")
        assert learned(WITH_CALLS, path=tmp_path / "a.csv") == expected


def test_parquet_does_not_give_one_call_the_arguments_of_another(learned, tmp_path):
    calls = [{"name": "tide", "arguments": {key: "Orrow"}} for key in ("port", "bay")]
    records = [{"messages": tool_chat({"tool_calls": [{"function": call}]})["messages"]} for call in calls]
    pandas.DataFrame(records).to_parquet(tmp_path / "a.parquet")
    assert learned(WITH_CALLS, path=tmp_path / "a.parquet") == learned(WITH_CALLS, *records)


@pytest.mark.parametrize(
    ("source", "record", "message"),
    [
        (PLAIN, tool_chat({"function_call": CALL}), "leaves out a tool call of message 2"),
        (
            template("{{ m.content if m.role != 'tool' }}"),
            [user("a"), {"role": "tool", "content": "b"}, answer("c")],
            "leaves out message 2",
        ),
        (PLAIN, tool_chat({}) | {"messages": [user("a"), answer("b")]}, "leaves out the tools"),
        (PLAIN, [user([{"type": "audio"}]), answer("b")], 'a part of type "audio"'),
        (PLAIN, [user("a"), answer("b", weight=0.5)], "the weight is 0.5"),
        (PLAIN, [user("a"), answer("b", plan="First, look at the sky.")], "no use for 'plan'"),
    ],
)
def test_a_part_that_would_be_lost_is_refused(learned, source, record, message):
    with pytest.raises(UsageError, match=f"line 1.*{message}"):
        learned(source, record)


def test_blank_answers_and_those_of_weight_0_are_not_learned(learned, capsys):
    chats = [user("a"), answer("")], [user("a"), answer("b", weight=0), user("c"), answer("d", weight=1)]
    (row,) = learned(PLAIN, *chats)
    assert row == "<s><|user|>a<|stop|><|assistant|>b<|stop|><|user|>c<|stop|><|assistant|>«d<|stop|>»"
    assert "Left out" in capsys.readouterr().err


def test_reasoning_is_learned_though_the_template_drops_it(learned):
    source = template("{{ m.content.split('</think>')[-1] }}<|stop|>")
    for last in (
        answer("<think>\nhm\n</think>\n\nb"),
        answer("b", reasoning_content="hm"),
        answer("b", thinking="hm"),
    ):
        assert learned(source, [user("a"), last])[0].endswith("«<think>\nhm\n</think>\n\nb<|stop|>»")


def test_a_template_without_a_stop_token_stops_by_opening_the_next_turn(learned):
    (row,) = learned(template("{{ m.content }}"), [user("a"), answer("b"), user("c"), answer("d")])
    assert row == "<s><|user|>a<|assistant|>«b<|user|>»c<|assistant|>«d<|user|>»"


def test_an_adapter_also_learns_a_token_at_which_its_base_stops(learned):
    end = tokenizer_for(PLAIN).eos_token_id
    assert learned(PLAIN, [user("a"), answer("b")], known_stops=[end], keeps_stops=True)[0].endswith(
        "«b<|stop|></s>»"
    )


def test_special_tokens_that_a_record_has_already_are_not_doubled(learned):
    assert learned(PLAIN, {"text": "<s>ab</s>"}) == learned(PLAIN, {"text": "ab"}) == ["«<s>ab</s>»"]
    assert learned(PLAIN, {"prompt": "<s>a", "completion": "b</s>\n"}) == ["<s>a«b</s>»"]
    assert learned(PLAIN, [user("a"), answer("b<|stop|>")]) == learned(PLAIN, [user("a"), answer("b")])


def test_a_template_prints_the_date_of_the_runs_start(learned):
    (row,) = learned(
        "{{ strftime_now('%d %b %Y') }}" + PLAIN, [user("a"), answer("b")], today=date(2001, 2, 3)
    )
    assert row.startswith("03 Feb 2001<s>")


def test_a_chats_cost_grows_with_its_turns_and_not_their_square(learned, monkeypatch):
    kind, counts = type(byte_tokenizer()), []
    render = kind.apply_chat_template

    def counted(self, messages, **options):
        counts.append(len(messages))
        return render(self, messages, **options)

    monkeypatch.setattr(kind, "apply_chat_template", counted)
    (row,) = learned(PLAIN, [user("a"), answer("b")] * 150)
    assert row.count("«b<|stop|>»") == 150 and sum(counts) < 40 * 150


@pytest.mark.parametrize("name", ["qwen2_5", "llama3", "gemma3"])
def test_the_learned_tokens_are_those_that_trl_marks(tmp_path, name):
    messages = [user("One?"), answer("Yes."), user("Two?"), answer("No."), user("Three?"), answer("Maybe.")]
    tokenizer = tokenizer_for((REAL / f"{name}.jinja").read_text())
    file = data_file(write_records(tmp_path / "a.jsonl", [{"messages": messages}]))

    batch = Loader("causal", tokenizer, 9999).load([file], training=True).batch(np.arange(1))

    theirs = tokenizer.apply_chat_template(
        messages,
        chat_template=(REAL / f"{name}_training.jinja").read_text(),
        return_assistant_tokens_mask=True,
    )
    tokens, labels = batch["input_ids"][0].tolist(), batch["labels"][0]
    expected = np.array(theirs["input_ids"])[np.array(theirs["assistant_masks"], dtype=bool)]
    assert tokens == theirs["input_ids"][: len(tokens)]
    # TRL also marks the line end after a stop token, which generation never reaches.
    assert tokenizer.decode(labels[labels >= 0]) == tokenizer.decode(expected).replace("\n", "")


@pytest.mark.slow
def test_every_real_template_learns_each_answer_and_its_reasoning_once(learned):
    messages = [user("Q1"), answer("A1", reasoning_content="R1"), user("Q2"), answer("<think>R2</think>A2")]
    files = [file for file in REAL.glob("*.jinja") if "training" not in file.name]
    assert len(files) > 50
    for file in files:
        answers = re.findall("«(.*?)»", "".join(learned(file.read_text(), messages)), re.DOTALL)
        assert [re.findall(r"[QRA]\d", each) for each in answers] == [["R1", "A1"], ["R2", "A2"]], file.name
        assert all(each.endswith((">", "]")) for each in answers), file.name
