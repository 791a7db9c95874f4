"""Which tokens are learned, and how rows are drawn, dealt and packed."""

import multiprocessing
import re

import numpy as np
import pytest
import torch

from ruda_compile.cli.built_in import byte_tokenizer
from ruda_compile.cli.data.classes import choose_classes
from ruda_compile.cli.data.loading import Loader
from ruda_compile.cli.data.rows import pack
from ruda_compile.cli.data.store import TokenStore, packed_marks
from ruda_compile.errors import UsageError
from tests.cli.reading import data_file, write_records


@pytest.fixture
def load(tmp_path):
    def run(records, seq_len=64, task="causal", training=True, template=None, **settings):
        tokenizer = byte_tokenizer()
        tokenizer.chat_template = template
        records = [{"text": each} if isinstance(each, str) else each for each in records]
        file = data_file(write_records(tmp_path / "a.jsonl", records))
        return Loader(task, tokenizer, seq_len, **settings).load([file], training=training)

    return run


def shown(rows, key="input_ids"):
    """Each row as text, with _ for an ignored label and $ for the end token."""
    tokens = (rows.batch(np.array([row]))[key][0].tolist() for row in range(len(rows)))
    return [bytes({-100: 95, 0: 36}.get(token, token) for token in row).decode() for row in tokens]


def chat(*contents):
    roles = ["user", "assistant"] * len(contents)
    return {
        "messages": [{"role": role, "content": each} for role, each in zip(roles, contents, strict=False)]
    }


def test_rows_cover_each_text_and_never_join_two(load):
    assert shown(load(["abcdefghi", "é", "xyz"], 4)) == ["abcd", "efgh", "ghi$", "é$", "xyz$"]


def test_evaluation_predicts_each_token_once(load):
    assert shown(load(["abcdefghij", "xyz"], 4, training=False)) == ["abcd", "defg", "ghij", "j$", "xyz$"]


@pytest.mark.parametrize("separator", ["\n", " ", "-"])
def test_a_long_text_keeps_every_token(load, separator):
    text = separator.join(map(str, range(15_000)))
    store = load([text]).store
    assert bytes(store.read(0, len(store))[0].tolist()) == text.encode() + b"\0"


def test_workers_give_the_rows_of_one_process(load, monkeypatch):
    records = [{"prompt": f"{number} = ", "completion": "one " * (number % 9)} for number in range(300)]
    alone = load(records).digest()
    monkeypatch.setattr("ruda_compile.cli.data.workers._GROUP_CHARACTERS", 2000)
    monkeypatch.setattr("ruda_compile.cli.data.workers.usable_cores", lambda: 3)
    assert load(records).digest() == alone


def test_what_is_cut_off_is_never_tokenized(tmp_path, monkeypatch):
    tokenizer, lengths = byte_tokenizer(), []
    encode = type(tokenizer).__call__

    def watched(self, texts, **options):
        lengths.extend(map(len, texts))
        return encode(self, texts, **options)

    monkeypatch.setattr(type(tokenizer), "__call__", watched)
    answer = "long " * 20_000
    files = [{"prompt": "a", "completion": answer}], [chat("a", answer)]
    for records in files:
        rows = Loader("causal", tokenizer, 64).load(
            [data_file(write_records(tmp_path / "a.jsonl", records))], training=True
        )
        assert len(rows.store) == 64 and max(lengths) < 2000


def test_only_answers_are_learned(load):
    rows = load([{"prompt": "1+1=", "completion": "2"}, {"prompt": "", "completion": "ab"}])
    assert (shown(rows), shown(rows, "labels")) == (["1+1=2$", "ab$"], ["____2$", "ab$"])
    rows = load([{"source": "ja", "target": "yes"}])
    assert (shown(rows), shown(rows, "labels")) == (["ja\nyes$"], ["___yes$"])


def test_a_chat_without_a_template_gets_a_plain_one(load):
    rows = load([chat("a", "b", "c", "d", "unanswered")])
    assert shown(rows) == ["user:\na\nassistant:\nb$user:\nc\nassistant:\nd$"]
    assert shown(rows, "labels") == ["_" * 19 + "b$" + "_" * 19 + "d$"]


def test_a_template_that_rewrites_earlier_answers_gets_a_row_for_each(load):
    template = (
        "{% for m in messages %}{{ m.role[0] }}:{{ (m.content if loop.last else m.content.split('|')[-1]) }}"
        "{{ eos_token + ';' }}{% endfor %}{{ 'a:' if add_generation_prompt }}"
    )
    rows = load([chat("x", "hm|y", "z", "oh|w")], template=template)
    assert shown(rows) == ["u:x$;a:hm|y$", "u:x$;a:y$;u:z$;a:oh|w$"]
    assert shown(rows, "labels") == ["_______hm|y$", "_________________oh|w$"]
    with pytest.raises(UsageError, match=r"line 1: .* refuses this chat: No users"):
        load([chat("x", "y")], template="{{ raise_exception('No users') }}")


def test_truncation_is_reported_and_never_leaves_a_run_without_targets(load, capsys):
    records = [{"prompt": prompt, "completion": "xyz"} for prompt in ("abcdef", "abc", "a", "abcdefg")]

    assert shown(load(records, 5), "labels") == ["___xy", "_xyz$"]
    cut, left_out = capsys.readouterr().err.splitlines()
    assert cut.startswith("Cut to --seq-len 5: 1 record") and cut.endswith("line 2).")
    assert "prompt alone fills --seq-len 5: 2 records" in left_out
    for overlong in (records[:1], [chat("a", "b")]):
        with pytest.raises(UsageError, match=r"No token is left to predict.*line 1.*Raise --seq-len"):
            load(overlong, 5)


@pytest.mark.parametrize(
    ("task", "fields"),
    [
        ("causal", ("source", "target")),
        ("seq2seq", ("target", "source")),
        ("classification", ("text", "label")),
    ],
)
def test_half_blank_records_are_left_out_with_a_notice(load, capsys, task, fields):
    records = [dict(zip(fields, values, strict=True)) for values in ("ab", ("", ""), " c", "de")]
    assert len(load(records, task=task)) == 2
    assert re.fullmatch(r"Left out, .*: 1 record \(.*line 3\)\.\n", capsys.readouterr().err)


def test_each_side_of_a_pair_is_cut_alone(load):
    rows = load([{"source": "abcdef", "target": "x"}, {"source": "g", "target": "uvwxyz"}], 4, "seq2seq")
    assert (shown(rows), shown(rows, "labels")) == (["abc$", "g$"], ["x$", "uvwx"])


@pytest.mark.parametrize(
    ("labels", "own", "classes"),
    [
        (["pos", "Neg", "POS"], [], ["Neg", "pos"]),
        (["10", "9", "-1"], [], ["-1", "9", "10"]),
        (["1", "no"], ["NO", "YES"], ["NO", "YES"]),
        (["a", "b", "c"], ["NO", "YES"], ["a", "b", "c"]),
        (["0", "1"], ["1", "2"], ["0", "1"]),
    ],
)
def test_classes_are_the_models_own_if_the_labels_fit_them(labels, own, classes):
    assert choose_classes(labels, own) == classes


def test_labels_become_numbers_and_unknown_ones_are_refused(load):
    records = [{"text": "a", "label": label} for label in ("yes", "no", "Yes")]
    assert load(records, task="classification").batch(np.arange(3))["labels"].tolist() == [1, 0, 1]
    with pytest.raises(UsageError, match="line 2: the label 'no' is none of the model's classes"):
        load(records, task="classification", training=False, classes=["maybe", "yes"])
    with pytest.raises(UsageError, match="two classes or more"):
        load(records[:1], task="classification")


def test_only_padded_batches_have_a_mask(load):
    assert set(load(["abcdefghi"], 4).batch(np.arange(3))) == {"input_ids", "labels"}

    batch = load(["abc", "d"], 8).batch(np.arange(2))
    assert batch["labels"].tolist() == [[97, 98, 99, 0], [100, 0, -100, -100]]
    assert torch.equal(batch["attention_mask"], (batch["labels"] != -100).long())


@pytest.mark.parametrize(("size", "ranks", "at_once"), [(4, 2, None), (5, 3, 1), (1, 4, None), (23, 2, 5)])
def test_the_ranks_shares_make_up_the_one_rank_batch(load, size, ranks, at_once):
    rows = load(list("abcdefg"))
    chosen = rows.drawn(7, 3, size)
    parts = [part for rank in range(ranks) for part in rows.window(chosen, rank, ranks, at_once)]
    assert torch.equal(torch.cat([part["labels"] for part in parts]), rows.batch(chosen)["labels"])
    assert len(chosen) == size and all(0 < len(part["labels"]) <= (at_once or size) for part in parts)


def test_each_epoch_holds_every_row_once_in_an_order_set_by_the_seed(load):
    rows = load(list("abcdefghij"))

    def order(seed):
        return [row for step in range(5) for row in rows.drawn(seed, 4 * step, 4)]

    first, second = order(0)[:10], order(0)[10:]
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second
    assert order(0) != order(1)


def test_packing_keeps_every_sequence_and_wastes_little():
    sizes = np.random.default_rng(0).integers(1, 65, 2000)
    members, starts = pack(sizes.tolist(), 128)
    filled = np.add.reduceat(sizes[members], starts[:-1])
    assert sorted(members) == list(range(2000))
    assert filled.max() <= 128 and filled.mean() > 126


def test_a_packed_batch_marks_its_boundaries(load):
    batch = load(["abc", "d", "efghi"], 6, packed=True).batch(np.arange(2))
    assert bytes(batch["input_ids"][0].tolist()) == b"efghi\0abc\0d\0"
    assert batch["cu_seqlens"].tolist() == [0, 6, 10, 12]


def test_a_spawned_rank_reads_the_same_tokens():
    store = TokenStore()
    store.append(packed_marks([5, 2**31 - 1], [True, False]))
    store.finish()
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        tokens, marks = pool.apply(store.read, (0, 2))
    assert (tokens.tolist(), marks.tolist()) == ([5, 2**31 - 1], [True, False])
