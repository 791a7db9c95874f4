import pytest
import torch
from transformers import AutoConfig

from ruda_compile.cli.main import main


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


@pytest.fixture
def job_of(tmp_path, monkeypatch, capsys):
    """What the ranks of `train` would be given; if they would not start, its message."""
    jobs = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    monkeypatch.setattr(
        "ruda_compile.distributed.launch.launch", lambda _, __, job, **___: [jobs.append(job)]
    )

    def run(*arguments):
        capsys.readouterr()
        status = main(["train", *map(str, arguments)])
        assert status in (0, 2)
        return capsys.readouterr().err.splitlines()[-1] if status else jobs.pop()

    return run
