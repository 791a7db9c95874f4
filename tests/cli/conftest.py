import pytest
from transformers import AutoConfig


@pytest.fixture
def config_folder(tmp_path):
    """Makes a folder that holds only the config.json of a tiny model."""

    def make(model_type="llama", **changes):
        sizes = {
            "vocab_size": 256,
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "max_position_embeddings": 64,
        }
        folder = tmp_path / model_type
        AutoConfig.for_model(model_type, **sizes | changes).save_pretrained(folder)
        return folder

    return make
