import json
import subprocess
import sys
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from transformers import AutoConfig

import ruda_compile as rc
from ruda_compile.distributed import transport
from ruda_compile.inspection.simulation import simulate
from tests import ROOT
from tests.models import causal_model, token_batch


def test_a_step_runs_as_one_of_1024_ranks_and_calls_torch_as_predicted(monkeypatch):
    moved = Counter()

    def counting(kind, collective, position):
        def call(*args, **options):
            moved[kind] += args[position].nbytes
            return collective(*args, **options)

        return call

    monkeypatch.setattr(transport, "_all_gather", counting("all_gather", transport._all_gather, 0))
    monkeypatch.setattr(dist, "all_to_all_single", counting("all_to_all", dist.all_to_all_single, 1))
    with torch.device("meta"):
        model = causal_model("qwen3_moe", vocab_size=1 << 16)

    found = simulate(model, token_batch(2, 8), mesh=rc.Mesh(512, 2), target="cpu")

    assert not dist.is_initialized()
    assert found.collectives == found.predicted_collectives
    # The peak is in the head, which holds its gathered weight and that weight's gradient at once.
    assert found.predicted_peak_bytes == pytest.approx(found.peak_bytes, rel=0.1)
    assert {entry.group for entry in found.collectives} == {"all", "data", "expert"}
    for kind, size in moved.items():
        assert size == sum(entry.bytes for entry in found.predicted_collectives if entry.kind == kind) > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "mesh",
    [rc.Mesh(8, 2, replicas=4, tensor=2), rc.Mesh(4, context=2, pipeline=2)],
    ids=lambda mesh: mesh.call,
)
def test_a_step_on_all_axes_moves_what_is_predicted(mesh):
    with torch.device("meta"):
        model = causal_model("qwen3_moe", vocab_size=1 << 16)

    tokens = token_batch(2, 8)["input_ids"]
    found = simulate(model, {"input_ids": tokens, "labels": tokens}, mesh=mesh, target="cpu")

    assert [own.bytes for own in found.collectives] == pytest.approx(
        [own.bytes for own in found.predicted_collectives], rel=2e-3
    )
    assert found.predicted_peak_bytes == pytest.approx(found.peak_bytes, rel=0.1)


@pytest.mark.slow
def test_deepseek_v3_on_1024_ranks_is_inspected_in_little_memory(tmp_path):
    AutoConfig.for_model("deepseek_v3").save_pretrained(tmp_path)
    # Not getrusage, which would also count the peak of the process that starts it.
    script = (
        "import sys; from ruda_compile.cli.main import main; main(sys.argv[1:]); "
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    options = "--ranks 1024 --expert-parallel 64 --seq-len 4096 --precision bf16 --json"
    command = [sys.executable, "-c", script, "inspect", "--model", tmp_path, *options.split()]
    answer, kilobytes = map(json.loads, subprocess.check_output(command, cwd=ROOT).splitlines())
    assert answer["parameter_bytes_per_rank"] == pytest.approx(671e9 * 4 / 1024, rel=1e-3)
    assert kilobytes < 2e6
