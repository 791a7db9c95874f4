"""A loop that was written for the model keeps its lines."""

import pytest
import torch

import ruda_compile as rc
from ruda_compile.errors import BatchError, UnsupportedError
from tests.models import Regressor, causal_model, feature_batch, joined, token_batch


def accumulate(model, batches):
    values = []
    for batch in batches:
        loss = model(**batch).loss
        (loss / len(batches)).backward()
        values.append(loss.item())
    return values


def on_a_rank(by_rank):
    program = rc.compile(causal_model("llama"), by_rank[0][0])
    assert (program.device, program.config.hidden_size) == (next(program.parameters()).device, 32)
    return accumulate(program, by_rank[torch.distributed.get_rank()]), program.full_gradients()


def test_the_loss_and_its_gradient_are_those_of_all_ranks(ranks):
    by_rank = [[token_batch(2, 7, 0), token_batch(3, 5, 1)], [token_batch(1, 9, 2), {}]]
    model = causal_model("llama")
    expected = accumulate(model, [joined([by_rank[0][0], by_rank[1][0]]), by_rank[0][1]])

    (values, gradients), (other_values, _) = ranks.run(2, on_a_rank, by_rank)

    assert values == other_values == pytest.approx(expected, rel=1e-5)
    torch.testing.assert_close(gradients, {name: each.grad for name, each in model.named_parameters()})


def test_only_the_loss_is_an_output():
    model, batch = Regressor(), feature_batch(3)
    program = rc.compile(model, batch)

    output = program(**batch)

    assert output.item() == output["loss"].item() == output[0].item() == pytest.approx(model(**batch).item())
    assert not hasattr(output, "logits")
    for read in (lambda: output.logits, lambda: output["logits"], lambda: output[1]):
        with pytest.raises(UnsupportedError, match=r"program\.infer"):
            read()
    with pytest.raises(BatchError, match="every input named"):
        program(batch["x"], y=batch["y"])
    predicted = program.infer_with(lambda model, x, y: model.predict(x) - y, batch)
    torch.testing.assert_close(predicted.cpu(), model.predict(batch["x"]) - batch["y"])
