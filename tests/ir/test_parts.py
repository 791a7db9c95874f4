"""Parts of tensors, against a plain listing of who owns each entry."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ruda_compile.ir.parts import parts_of
from ruda_compile.ir.sharding import Split, canonical
from ruda_compile.storage.lazy import in_memory
from ruda_compile.storage.pieces import Piece, assembled, fill

small = st.integers(1, 4)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(1, 7), small), min_size=1, max_size=3),
    small,
    small,
    small,
    small,
    st.data(),
)
def test_parts_hold_each_entry_once_and_join_again(blocks, outer, before, after, count, data):
    owners = [
        rank
        for units, inner in blocks
        for rank in range(count)
        for _ in range((units + rank) // count * inner)
    ] * outer
    full = torch.arange(before * len(owners) * after).view(before, len(owners), after)
    pieces = []
    for rank, part in enumerate(
        parts_of(full.shape, canonical(Split(1, outer, tuple(blocks)), count), count)
    ):
        expected = full[:, torch.tensor(owners) == rank]
        assert part.shape == expected.shape
        assert torch.equal(part.positions(torch.arange(part.numel)), expected.flatten())
        cut = data.draw(st.integers(0, part.numel))
        for span in (range(cut), range(cut, part.numel)):
            fill(own := torch.empty(len(span), dtype=torch.int64), part, span, in_memory(full))
            assert torch.equal(own, expected.flatten()[span.start : span.stop])
            pieces.append(Piece(part, span, in_memory(own).read))
    start = data.draw(st.integers(0, full.numel() - 1))
    stop = data.draw(st.integers(start + 1, full.numel()))
    assert assembled(full.shape, full.dtype, pieces).read(start, stop).tolist() == list(range(start, stop))
