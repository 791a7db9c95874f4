"""transformers and peft load what `save_pretrained` writes."""

import copy
import errno
import os
from functools import partial

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, models

import ruda_compile as rc
from ruda_compile.errors import CheckpointError
from ruda_compile.hf.exporting import Export
from ruda_compile.storage import model_folders
from ruda_compile.storage.lazy import in_memory
from tests.checkpoint.support import assert_identical, compiled, on_meta
from tests.models import Regressor, causal_model, feature_batch, token_batch

load_model = partial(transformers.AutoModelForCausalLM.from_pretrained, experts_implementation="eager")


def export(model, folder, tokenizer=None, merge=False, dtype=None):
    """What rank 0 does, without the cost of compiling."""
    tensors = {name: in_memory(each) for name, each in (*model.named_parameters(), *model.named_buffers())}
    trainable = [name for name, each in model.named_parameters() if each.requires_grad]
    Export(model, tensors, trainable, None).write(folder, tokenizer, merge, dtype)


def logits(model):
    return model.eval()(token_batch(2, 8)["input_ids"]).logits.detach()


def adapted(kind, **options):
    config = peft.LoraConfig(r=4, lora_alpha=6, **{"init_lora_weights": False, **options})
    return peft.get_peft_model(causal_model(kind), config)


def stream_and_fail(source, folder):
    model = on_meta(causal_model("mixtral", tie_word_embeddings=True))
    program = compiled(model, weights=source, mesh=rc.Mesh(2, 2))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ruda_compile.storage.lazy._CHUNK_ELEMENTS", 500)
        with pytest.raises(CheckpointError, match=r"rank 0: Cannot write to .*config\.json"):
            program.save_pretrained(source / "config.json")
        program.save_pretrained(folder)
    assert program.step(token_batch(2, 8, dist.get_rank())).global_count


@pytest.mark.slow
def test_four_ranks_write_weights_config_and_tokenizer(ranks, tmp_path):
    model, source, folder = (
        causal_model("mixtral", tie_word_embeddings=True),
        tmp_path / "in",
        tmp_path / "out",
    )
    model.generation_config.eos_token_id = [5, 6]
    model.save_pretrained(source)
    words = Tokenizer(models.WordLevel({"?": 0, "hello": 1}, "?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(source)
    ranks.run(4, stream_and_fail, source, folder)
    loaded = load_model(folder)
    assert_identical(loaded.state_dict(), model.state_dict())
    assert loaded.config.use_cache
    assert loaded.generation_config.eos_token_id == [5, 6]
    assert transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids("hello") == 1
    assert sorted(os.listdir(folder)) == sorted(os.listdir(source))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_neox", "mixtral", "qwen3_moe", "deepseek_v3"])
def test_the_files_are_those_that_transformers_writes(tmp_path, kind):
    model = causal_model(kind)
    export(model, tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    assert_identical(*(load_file(tmp_path / side / "model.safetensors") for side in ("ours", "theirs")))
    assert len({(tmp_path / side / "config.json").read_text() for side in ("ours", "theirs")}) == 1


def test_a_large_model_is_split_and_replaces_the_old_file(tmp_path, monkeypatch):
    export(causal_model("gpt2"), tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    monkeypatch.setattr(model_folders, "_LARGEST_FILE_BYTES", 10_000)
    export(causal_model("llama"), tmp_path, dtype=torch.bfloat16)
    assert len(list(tmp_path.glob("model-*"))) > 2
    assert_identical(load_model(tmp_path).state_dict(), causal_model("llama").bfloat16().state_dict())
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_full_disk_leaves_the_old_folder(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    export(causal_model("gpt2"), tmp_path)
    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(CheckpointError, match="No space left"):
        export(causal_model("llama"), tmp_path)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_plain_module_gives_its_state_dict(tmp_path):
    rc.compile(Regressor(), feature_batch(2)).save_pretrained(tmp_path)
    assert_identical(load_file(tmp_path / "model.safetensors"), Regressor().state_dict())


ADAPTERS = [
    ("llama", {"target_modules": "all-linear", "use_rslora": True}),
    ("llama", {"target_modules": ["q_proj", "lm_head"]}),
    ("llama", {"target_modules": ["v_proj"], "use_dora": True, "modules_to_save": ["norm"]}),
    ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True, "task_type": "CAUSAL_LM"}),
    ("mixtral", {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}),
]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("kind", "options"), ADAPTERS)
def test_an_adapter_is_saved_as_peft_saves_it_or_merged(tmp_path, kind, options):
    model = adapted(kind, **options)
    for parameter in model.parameters():
        parameter.data += parameter.requires_grad * 0.05
    before = copy.deepcopy(model.state_dict())
    export(model, tmp_path / "ours")
    export(model, tmp_path / "merged", merge=True)
    assert_identical(model.state_dict(), before)
    model.save_pretrained(tmp_path / "theirs")
    assert_identical(
        *(load_file(tmp_path / side / "adapter_model.safetensors") for side in ("ours", "theirs"))
    )
    assert_identical(
        logits(peft.PeftModel.from_pretrained(causal_model(kind), tmp_path / "ours")), logits(model)
    )
    torch.testing.assert_close(logits(load_model(tmp_path / "merged")), logits(model), rtol=1e-4, atol=1e-4)
    with pytest.raises(CheckpointError, match="holds an adapter"):
        export(model, tmp_path / "ours", merge=True)


def test_an_adapter_that_would_lose_trained_weights_is_refused(tmp_path):
    model = adapted("llama", target_modules=["q_proj"])
    model.base_model.model.model.norm.requires_grad_()
    with pytest.raises(CheckpointError, match=r"norm\.weight is trained.*merge=True"):
        export(model, tmp_path)
    assert not os.listdir(tmp_path)


def adapter_slices(folder):
    program = compiled(adapted("llama", target_modules=["q_proj"]))
    adapters = [shard.detach().to_local() for shard in program.parameters() if shard.requires_grad]
    for shard in adapters:
        shard.fill_(dist.get_rank() + 1)
    program.save_pretrained(folder / "adapter")
    program.save(folder / "checkpoint")
    for shard in adapters:
        shard.zero_()
    program.load(folder / "checkpoint")
    return torch.cat(adapters).unique().tolist()


def test_every_ranks_slice_of_an_adapter_is_saved(ranks, tmp_path):
    assert ranks.run(2, adapter_slices, tmp_path) == [[1], [2]]
    saved = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    assert [values.flatten().tolist() for values in saved.values()] == [[1] * 64 + [2] * 64] * 4
