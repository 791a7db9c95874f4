from torch.nn import functional as F

from ruda_compile import ops
from tests.models import VOCABULARY, causal_model, token_batch
from tests.passes.support import Custom, assert_same_meaning, calls, rows, run, step_after


def test_tokens_positions_labels_and_padding_are_read_on_the_host():
    model = causal_model("gpt2")
    step = step_after("batch_checks", model, token_batch(2, 8))
    assert [(check.keys, check.high, check.ignored) for check in step.checks] == [
        (("input_ids",), VOCABULARY, None),
        ((), 64, None),
        (("labels",), VOCABULARY, -100),
    ]
    assert not calls(step.forward, ops.padding_mask)
    assert run(step, model, token_batch(2, 8))[0][-1] is None
    assert run(step, model, token_batch(2, 8, padding="left"))[0][-1] is not None
    assert_same_meaning(step, model, token_batch(3, 6, padding="left"))


def test_indices_that_depend_on_parameters_are_left_alone():
    model = Custom(lambda a, b, c, x, labels: F.embedding(a(x).argmax(-1), b.weight).mean())
    assert step_after("batch_checks", model, rows()).checks == []
