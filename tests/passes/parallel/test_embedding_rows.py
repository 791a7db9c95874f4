import pytest

from ruda_compile import ops
from tests.models import causal_model, token_batch
from tests.passes.support import calls, step_after


@pytest.mark.parametrize("tied", [False, True])
def test_only_an_untied_table_is_reduced_by_rows(tied):
    step = step_after("embedding_rows", causal_model("llama", tie_word_embeddings=tied), token_batch(2, 8))
    assert [node.args[0] for node in calls(step, ops.reduce_rows)] == ([] if tied else ["model.embed_tokens"])
    assert len(calls(step, ops.embedding_gradient)) == tied
