"""The step benchmarks at toy sizes: their arithmetic, their fairness to the peers, and that they run."""

import json
from dataclasses import replace
from xml.etree import ElementTree

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import chart, scaling, step
from benchmarks.jobs import COMPILED, DEFAULT_ALLOCATOR, EAGER, RUDA, Job, JobError, Setup, environment_of
from benchmarks.results import add_comparisons, format_rows
from benchmarks.systems import WithLoss, build_batch, build_model, next_token_loss
from benchmarks.workloads import WORKLOADS

CPU = torch.device("cpu")


@pytest.mark.parametrize("name", ["toy", "toy-moe"])
def test_the_floors_flops_are_those_that_torch_counts(name):
    workload = WORKLOADS[name]
    model = build_model(workload, CPU, experts="eager")
    model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(**build_batch(workload, 0)).loss.backward()

    config = workload.config
    attention_width = config["num_hidden_layers"] * config["num_attention_heads"] * config["head_dim"]
    masked_half = 6 * workload.tokens * workload.length * attention_width
    assert workload.matmul_flops() == pytest.approx(counter.get_total_flops() - masked_half, rel=1e-3)


@pytest.mark.parametrize(("name", "parameters"), [("dense", 134_515_008), ("llama-1b", 1_235_814_400)])
def test_workloads_have_the_size_of_their_namesakes(name, parameters):
    assert build_model(WORKLOADS[name], torch.device("meta")).num_parameters() == parameters


def test_the_compiled_peers_head_computes_the_models_own_loss():
    model, batch = build_model(WORKLOADS["toy"], CPU), build_batch(WORKLOADS["toy"], 0)
    torch.testing.assert_close(WithLoss(model, next_token_loss)(**batch), model(**batch).loss)


def test_only_the_speed_peers_get_the_tuned_allocator(monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_MAX_", "7")
    settings = {
        system: environment_of(system, Setup(WORKLOADS["toy"]), None).get("MALLOC_MMAP_MAX_")
        for system in (RUDA, EAGER, COMPILED, DEFAULT_ALLOCATOR)
    }
    assert settings == {RUDA: None, EAGER: "0", COMPILED: "0", DEFAULT_ALLOCATOR: None}


def sample_rows(our_last_loss=4.0):
    def row(system, seconds, peak, **more):
        return {
            "workload": "a<b",
            "system": system,
            "status": "ok",
            "ranks": 2,
            "device": "cpu",
            "precision": "fp32",
            "tokens_per_rank": 8,
            "matmul_flops_per_rank": 100,
            "losses": [5.0, 4.0],
            "collectives": {"all_gather": 3},
            "step_seconds": seconds,
            "peak_step_bytes": peak,
            "peak_process_bytes": 1000,
        } | more

    return [
        row(RUDA, 2.0, 300, cold_start_seconds=5.0, losses=[5.0, our_last_loss]),
        row(EAGER, 3.0, 900),
        row(COMPILED, 4.0, 800, cold_start_seconds=20.0),
        row(DEFAULT_ALLOCATOR, 1.0, 600, losses=[5.0]),
    ]


def test_each_ratio_uses_its_own_peer():
    rows = sample_rows()
    add_comparisons(rows, {"torch.mm": 50.0, "oneDNN": 100.0})
    assert rows[0]["ratios"] == {
        "speedup": 1.5,
        "time_over_floor": 2.0,
        "peak_step_bytes": 0.5,
        "peak_process_bytes": 1.0,
        "cold_start_seconds": 0.25,
    }
    assert "1.50x  speed against fsdp2-eager" in format_rows(rows)
    assert "same losses" in format_rows(rows)


def test_other_losses_are_reported():
    rows = sample_rows(our_last_loss=4.1)
    add_comparisons(rows, {})
    assert "ruda REACHED OTHER LOSSES" in format_rows(rows)
    assert "same losses" not in format_rows(rows)


def test_the_charts_bars_follow_the_figures():
    picture = ElementTree.fromstring(chart.draw(sample_rows()))
    bars = [shape for shape in picture if shape.tag.endswith("rect") and "x" in shape.attrib]
    times = [int(bar.get("width")) for bar in bars if bar.get("x") == bars[0].get("x")]
    assert [width / max(times) for width in times] == pytest.approx([0.5, 0.75, 1.0], abs=0.01)
    assert "a<b" in [shape.text for shape in picture]


@pytest.mark.slow
def test_a_failing_system_shows_its_cause():
    broken = replace(WORKLOADS["toy"], model_type="no-such-model")
    with Job(EAGER, Setup(broken)) as job, pytest.raises(JobError, match="no-such-model"):
        job.step()


@pytest.mark.slow
def test_ours_and_eager_reach_the_same_losses(tmp_path):
    file = tmp_path / "results.json"
    status = step.main(
        ["--workload", "toy-moe", "--systems", RUDA, EAGER, "--no-startup", "--json", str(file)]
    )

    ours, peer = json.loads(file.read_text())["rows"]
    assert status == 0, (ours, peer)
    assert ours["losses"] == pytest.approx(peer["losses"], rel=1e-4)
    assert ours["losses"][-1] < ours["losses"][0] - 0.1
    assert peer["collectives"] == {"all_gather": 5, "reduce_scatter": 3}
    assert ours["collectives"]
    assert set(ours["floor_seconds"]) == {"torch.mm", "ruda", "oneDNN", "NumPy"}
    assert 0 < ours["peak_step_bytes"] <= ours["peak_process_bytes"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["toy-lora", "toy-packed", "toy-generate"])
def test_the_other_kinds_of_work_agree_with_the_peer(name):
    rows = step.run_workload(name, systems=[RUDA, EAGER], steps=1, startup=False, floor=False)
    assert [row.get("losses_agree") for row in rows] == [True] * 2, rows


def test_the_floor_of_lora_leaves_out_the_frozen_weights_gradients():
    workload = WORKLOADS["toy-lora"]
    model = build_model(workload, CPU)
    model.set_attn_implementation("eager")
    model.enable_input_require_grads()  # as for every block but the first
    with FlopCounterMode(display=False) as counter:
        model(**build_batch(workload, 0)).loss.backward()
    masked_half = 6 * workload.tokens * workload.length * 2 * 64
    assert workload.matmul_flops() == pytest.approx(counter.get_total_flops() - masked_half, rel=1e-3)


@pytest.mark.slow
def test_a_whole_comparison():
    rows = step.run_workload("toy")
    assert [row.get("losses_agree") for row in rows] == [True] * 4, rows
    assert {"speedup", "peak_step_bytes", "cold_start_seconds", "warm_start_seconds"} <= set(
        rows[0]["ratios"]
    )


@pytest.mark.slow
def test_the_gpu_settings_rehearsed_on_the_cpu():
    options = {"ranks": 1, "precision": "bf16", "interleave": False, "startup": False}
    rows = step.run_workload("toy-moe", systems=[RUDA, EAGER], **options)
    assert [row.get("losses_agree") for row in rows] == [True] * 2, rows


@pytest.mark.slow
def test_scaling(tmp_path):
    file = tmp_path / "scaling.json"
    assert scaling.main(["--workload", "toy-moe", "--json", str(file)]) == 0
    rows = {row["measure"]: row for row in json.loads(file.read_text())["rows"]}
    assert list(rows) == list(scaling.MEASURES)
    assert rows["state"]["ratio"] == pytest.approx(0.5, abs=0.03)
