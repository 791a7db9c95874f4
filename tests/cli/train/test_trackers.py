"""`--report-to`, read back with the trackers' own formats, and the figures that only it asks for."""

import json
import os
import shutil
import struct
import sys
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from ruda_compile.cli.built_in import byte_tokenizer
from ruda_compile.cli.train.utilization import ModelFlops
from tests.cli.forked import train
from tests.cli.reading import write_records
from tests.cli.train.test_adapters import SIZES
from tests.cli.train.test_tasks import distilbert, llama, t5, tokens

TEXTS = ["The ferry left", "Mind the rope.", "Tickets, then!", "Two crossings."]
_WANDB_BLOCK = 32768


def mixtral(**settings):
    sizes = {"num_key_value_heads": 2, "intermediate_size": 16, "num_local_experts": 4}
    config = transformers.MixtralConfig(**SIZES | {"num_hidden_layers": 2}, **sizes, **settings)
    return transformers.AutoModelForCausalLM, config, None


def tensorboard_scalars(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    (folder,) = (run / "tensorboard").iterdir()
    events = EventAccumulator(str(folder)).Reload()
    return {tag: [(own.step, own.value) for own in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def wandb_rows(file):
    """The file is a LevelDB log of protocol buffers, after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, parts = file.read_bytes(), 7, b""
    while at + 7 <= len(content):
        if (room := -at % _WANDB_BLOCK) < 7:
            at += room
        _, size, kind = struct.unpack_from("<IHB", content, at)
        at, parts = at + 7 + size, parts + content[at + 7 : at + 7 + size]
        if kind in (1, 4):  # whole, or the last part
            items, parts = Record.FromString(parts).history.item, b""
            if items:
                yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


@pytest.mark.slow
def test_a_resumed_run_is_one_chart_with_each_step_once(tmp_path):
    settings = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    settings |= {f"WANDB_{kind}_DIR": str(tmp_path / "home") for kind in ("CONFIG", "CACHE", "DATA")}
    before = partial(set_environment, settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(mixtral(output_router_logits=True)[1])
    model.save_pretrained(tmp_path / "start")
    byte_tokenizer().save_pretrained(tmp_path / "start")
    write_records(tmp_path / "a.jsonl", [{"text": text} for text in TEXTS])
    options = ["--model", "start", "--data", "a.jsonl", "--eval-data", "a.jsonl", "--out", "run"]
    options += ["--ranks", 2, "--expert-parallel", 2, "--micro-batch-size", 1, "--save-every", 2]

    first = train(tmp_path, *options, "--steps", 4, "--report-to", "tensorboard", "wandb", before=before)
    run = tmp_path / "run"
    shutil.rmtree(run / "checkpoint")  # as after a kill before step 4 was saved
    (run / "checkpoint-2").rename(run / "checkpoint")
    rest = train(tmp_path, "--resume", "--out", "run", "--steps", 5, "--lr", 0.01, before=before)

    steps, charts = first[:2] + rest, tensorboard_scalars(run)
    for key in ("loss", "lr", "grad_norm", "tokens_per_second", "mfu", "peak_memory"):
        assert charts[f"train/{key}"] == [(step["step"], pytest.approx(step[key])) for step in steps]
    assert [step for step, _ in charts["eval/loss"]] == [0, 2, 4, 5]
    terms = [values[0][1] for tag, values in charts.items() if tag.startswith("terms/")]
    assert len(terms) == 2 and sum(terms) == pytest.approx(steps[0]["loss"])
    routing = model(torch.cat([tokens(f"{text}\0") for text in TEXTS])).router_logits
    for layer, logits in enumerate(routing):
        counts = logits.topk(2).indices.flatten().bincount(minlength=4).float()
        for end, expected in (("max", counts.max()), ("min", counts.min())):
            found = charts[f"expert_load_{end}/model.layers.{layer}.mlp.experts"][0]
            assert found == (1, pytest.approx(float(expected / counts.mean())))

    files = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    rows = [row for file in files for row in wandb_rows(file)]
    assert len(files) == 2 and files[0].name == files[1].name
    assert [row["_step"] for row in rows] == list(range(6))
    assert [row["train/loss"] for row in rows[1:]] == [step["loss"] for step in first + rest[-1:]]
    assert {tag for row in rows for tag in row if tag[0] != "_"} == charts.keys()


def set_environment(settings):
    os.environ.update(settings)


def test_a_missing_tracker_gives_the_command_that_installs_it(tmp_path, job_of, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "pip install 'ruda-compile[wandb]'" in job_of("--report-to", "wandb", "--data", "no-such-file")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("kind", [llama, mixtral, t5, distilbert])
def test_the_weights_flops_are_those_that_torch_counts(kind):
    auto_class, config, _ = kind()
    model = auto_class.from_config(config, attn_implementation="eager", experts_implementation="eager")
    # A classifier's head runs once a text, which the formula overcounts, so that text has one token.
    source, target, lengths = {t5: (7, 5, [7, 5]), distilbert: (1, 1, [1, 0])}.get(kind, (6, 6, [0, 6]))
    with FlopCounterMode(display=False) as counter:
        model(input_ids=torch.ones(1, source).long(), labels=torch.ones(1, target).long()).loss.backward()

    flops = ModelFlops.of(model)

    counted = counter.get_flop_counts()["Global"]
    matmuls = sum(counted.get(each, 0) for each in (torch.ops.aten.mm, torch.ops.aten.addmm))
    assert np.dot(flops.per_token, lengths) == matmuls
    # Eager attention also computes the half that is masked.
    masked = flops.per_pair[1] * lengths[1] ** 2 / 2
    assert flops.count(np.array([lengths])) + masked == pytest.approx(counter.get_total_flops(), rel=1e-3)
