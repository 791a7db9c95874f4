"""`--eval-split`."""

import pytest

from ruda_compile.cli.built_in import byte_tokenizer
from ruda_compile.cli.data.loading import Loader
from ruda_compile.errors import UsageError
from tests.cli.reading import data_file, marked, write_records


def parts(path, share):
    loader, sources = Loader("causal", byte_tokenizer(), 256), [data_file(path)]
    split = loader.held_out(sources, share)
    return [
        marked(loader.load(sources, training=own, split=split), loader.tokenizer) for own in (True, False)
    ]


def test_the_parts_make_up_the_data_share_no_prompt_and_ignore_its_order(tmp_path):
    records = [{"prompt": f"{number % 20}=", "completion": str(number)} for number in range(40)]

    learned, held = parts(write_records(tmp_path / "a.jsonl", records), 0.25)

    assert (len(learned), len(held), len({*learned, *held})) == (30, 10, 40)
    assert not {row.split("=")[0] for row in learned} & {row.split("=")[0] for row in held}
    assert parts(write_records(tmp_path / "b.jsonl", records[::-1]), 0.25)[1] == held[::-1]


def test_a_common_prompt_does_not_swell_the_held_out_part(tmp_path):
    for common in "abcdef":
        prompts = [common] * 16 + ["w", "x", "y", "z"]
        file = write_records(tmp_path / "a.jsonl", [{"prompt": own, "completion": "!"} for own in prompts])
        assert list(map(len, parts(file, 0.1))) == [18, 2]
    with pytest.raises(UsageError, match="one prompt or text"):
        parts(write_records(tmp_path / "a.jsonl", [{"text": "same"}, {"text": "Same "}]), 0.5)


def test_the_end_of_a_plain_text_is_held_out(tmp_path):
    (tmp_path / "a.txt").write_text("abcdefghijklmnopqrst")
    assert parts(tmp_path / "a.txt", 0.25) == [["«abcdefghijklmno<|endoftext|>»"], ["«pqrst<|endoftext|>»"]]


def test_a_label_that_is_only_held_out_is_a_class(tmp_path, config_folder, job_of):
    write_records(tmp_path / "a.jsonl", [{"text": name * 3, "label": name} for name in "abcd"])
    options = ["--model", config_folder(), "--data", "a.jsonl", "--task", "classification"]

    corpus = job_of(*options, "--eval-split", "25%").corpus

    assert (len(corpus.rows), len(corpus.eval_rows), corpus.classes) == (3, 1, list("abcd"))
    assert "Leave one out" in job_of(*options, "--eval-split", 0.5, "--eval-data", "a.jsonl")
