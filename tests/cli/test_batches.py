import pytest
import torch

from ruda_compile.cli.batches import cut_into_rows
from ruda_compile.cli.built_in import byte_tokenizer


def row_bytes(rows):
    return [bytes(rows.tokens[start:end].tolist()) for start, end in rows.spans]


def test_rows_cover_each_document_and_never_join_two():
    rows = cut_into_rows(["abcdefghi", "é", "xyz"], byte_tokenizer(), seq_len=4)
    assert row_bytes(rows) == [b"abcd", b"efgh", b"ghi\0", b"\xc3\xa9\0", b"xyz\0"]


def test_a_text_longer_than_one_piece_keeps_every_token():
    text = "".join(f"line {number}\n" for number in range(5000))
    rows = cut_into_rows([text], byte_tokenizer(), seq_len=64)
    assert bytes(rows.tokens.tolist()) == text.encode() + b"\0"


def test_only_padded_batches_have_a_mask():
    tokenizer = byte_tokenizer()
    assert set(cut_into_rows(["abcdefghi"], tokenizer, 4).batch(0, 0, 3)) == {"input_ids", "labels"}

    batch = cut_into_rows(["abc", "d"], tokenizer, 8).batch(0, 0, 2)
    assert sorted(batch["labels"].tolist()) == [[97, 98, 99, 0], [100, 0, -100, -100]]
    assert torch.equal(batch["attention_mask"], (batch["labels"] != -100).long())


@pytest.mark.parametrize(("size", "ranks"), [(4, 2), (5, 3), (1, 4), (23, 2)])
def test_the_ranks_parts_make_up_the_one_rank_batch(size, ranks):
    rows = cut_into_rows(["a" * length for length in range(1, 8)], byte_tokenizer(), 6)
    for step in range(4):
        parts = [rows.batch(7, step, size, rank, ranks) for rank in range(ranks)]
        for name, whole in rows.batch(7, step, size).items():
            assert len(whole) == size
            assert torch.equal(torch.cat([part[name] for part in parts]), whole)


def test_each_epoch_holds_every_row_once_in_an_order_set_by_the_seed():
    rows = cut_into_rows(list("abcdefghij"), byte_tokenizer(), 4)

    def order(seed):
        return [token for step in range(5) for token in rows.batch(seed, step, 4)["input_ids"][:, 0].tolist()]

    first, second = order(0)[:10], order(0)[10:]
    assert sorted(first) == sorted(second) == list(b"abcdefghij")
    assert first != second
    assert order(0) != order(1)
