import pytest

from tests.models import causal_model


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """The folder of a small Llama with biases and a tied head."""
    folder = tmp_path_factory.mktemp("base")
    causal_model("llama", attention_bias=True).save_pretrained(folder)
    return folder
