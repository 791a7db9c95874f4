import pytest

from ruda_compile.analysis.pipeline_schedule import even_segments, full_schedule, most_held, verify_schedule
from ruda_compile.errors import GraphError


def test_one_chunk_a_stage_gives_1f1b():
    own = even_segments(4, "1f1b")
    actions = full_schedule(own, 6)
    for stage in range(4):
        order = "".join(own[at].kind[0] for _, at, _, _ in actions if own[at].stage == stage)
        ahead = 3 - stage
        assert order == "f" * ahead + "fb" * (6 - ahead) + "b" * ahead
        assert most_held(own, stage) == 4 - stage
    assert actions[-1].end == 6 * (6 + 3)


@pytest.mark.parametrize(("stages", "count"), [(2, 8), (4, 8), (8, 32)])
def test_interleaving_fills_most_of_the_bubbles_in_bounded_memory(stages, count):
    plain, interleaved = (
        max(own.end for own in full_schedule(even_segments(stages, name), count)) - 6 * count
        for name in ("1f1b", "interleaved")
    )
    assert interleaved <= plain / 3
    assert max(most_held(even_segments(stages, "interleaved"), at) for at in range(stages)) <= 1.5 * stages


def test_an_order_that_could_deadlock_is_refused():
    own = even_segments(2, "1f1b")
    actions, spans = list(full_schedule(own, 2)), [range(4)] * 2
    for wrong, message in [
        ([actions[-1], *actions[:-1]], "segment 3 of micro-batch 1 before segment"),
        ([*actions, actions[0]], "twice"),
        (actions[:-1], "every segment"),
    ]:
        with pytest.raises(GraphError, match=message):
            verify_schedule(own, spans, wrong)
