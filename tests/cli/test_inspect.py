import json
import linecache
import re
import shlex

import pytest
import torch.distributed as dist

from ruda_compile.cli.main import main
from tests.cli.forked import train

MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "head_dim": 16}


@pytest.fixture
def inspect(capsys, config_folder):
    def run(*arguments, status=0, model=None):
        assert main(["inspect", "--model", str(model or config_folder()), *map(str, arguments)]) == status
        assert not dist.is_initialized()
        return capsys.readouterr()

    return run


def test_the_summary_fits_a_screen_and_says_that_a_dense_model_has_no_expert_axis(inspect):
    printed = inspect("--ranks", 64, "--expert-parallel", 8)
    lines = printed.out.splitlines()
    assert len(lines) <= 40 and max(map(len, lines)) <= 110
    for part in ("+1 linear_cross_entropy", "activations", "peak per rank", "all_gather", "FLOP", "--diff"):
        assert part in printed.out
    assert "no expert layers, so --expert-parallel 8 changes nothing" in printed.err


def test_json_has_the_summary_and_every_view(inspect, config_folder):
    views = ("--after", "capture", "--diff", "shard")
    printed = inspect(
        "--ranks", 4, "--expert-parallel", 2, *views, "--json", model=config_folder("qwen3_moe", **MOE)
    )
    answer = json.loads(printed.out)
    assert "note" not in printed.err
    assert answer["peak_bytes_per_rank"] == sum(answer["bytes_at_peak"].values())
    assert {entry["group"] for entry in answer["collectives"]} == {"all", "data", "expert"}
    assert "torch.rsqrt(" in answer["graph"] and "ruda.gather" not in answer["graph"]
    added = [line for line in answer["diff"].splitlines() if line.startswith("+") and "ruda.gather(" in line]
    assert len(added) == answer["changes"]["shard"]["ruda.gather"]


@pytest.mark.slow
def test_a_preference_pair_is_planned_as_two_sequences(inspect):
    causal, dpo = (json.loads(inspect("--task", task, "--json").out) for task in ("causal", "dpo"))
    assert dpo["flops"] >= 2 * causal["flops"]
    assert "--task dpo" in inspect("--task", "dpo", "--plan", "--ranks", 1).out


def test_every_view_of_a_tensor_mesh_shows_shardings_and_reasons(inspect, tmp_path):
    mesh = ("--ranks", 8, "--tensor-parallel", 2, "--replicas", 2)
    printed = inspect(*mesh, "--after", "lower", "--html", tmp_path / "step.html").out
    assert "{data: dim 0, tensor: partial}" in printed and "because matmul needs all of a value" in printed
    page = (tmp_path / "step.html").read_text()
    assert "tensor: partial" in page and "matmul needs all of a value" in page
    summary = inspect(*mesh).out
    assert "replicas 2, data 2, expert 1, tensor 2" in summary and "100% of the matmuls" in summary
    assert "times --tensor-parallel 2 does not divide" in inspect(*mesh, "--ranks", 6, status=2).err


@pytest.mark.slow
def test_the_views_show_a_stage_and_its_all_to_alls(inspect, config_folder, tmp_path):
    mesh = ("--pipeline-parallel", 2, "--context-parallel", 2, "--html", tmp_path / "step.html")
    printed = inspect(*mesh, model=config_folder(num_hidden_layers=4)).out
    for part in (
        "(shown) runs model.",
        "pipeline send",
        "attention needs a value split along dim 2",
        "It fits",
    ):
        assert part in printed
    assert "It fits: " in (tmp_path / "step.html").read_text()


def test_the_verdict_counts_adapters_4_bits_and_accumulated_gradients(inspect, config_folder):
    def held(*options):
        answer = inspect(
            "--json", "--batch-size", 2, *options, model=config_folder(hidden_size=64, intermediate_size=256)
        )
        return json.loads(answer.out)["bytes_at_peak"]

    whole, accumulated, adapted = (
        held(),
        held("--micro-batch-size", 1),
        held("--lora", 1, "--quantize", "nf4"),
    )
    assert whole["gradients"] < accumulated["gradients"] == whole["parameters"]
    assert (
        adapted["parameters"] < 0.5 * whole["parameters"] and adapted["optimizer"] < 0.05 * whole["optimizer"]
    )


@pytest.mark.slow
def test_the_plans_command_trains_and_so_does_an_automatic_mesh(inspect, tmp_path):
    answer = json.loads(inspect("--plan", "--ranks", 2, "--batch-size", 3, "--seq-len", 16, "--json").out)
    times = [own["step_seconds"] for own in answer["choices"]]
    assert answer["fits"] and len(times) == 5 and times == sorted(times)
    words = shlex.split(answer["command"])[2:]
    planned = train(tmp_path, *words, "--steps", 2, "--out", "planned")
    chosen = train(
        tmp_path, *words[:2], "--ranks", 2, *words[-6:-4], *words[-2:], "--mesh", "auto", "--steps", 2
    )
    assert [own["loss"] for own in chosen] == pytest.approx([own["loss"] for own in planned], rel=1e-5)


@pytest.mark.slow
def test_where_nothing_fits_the_smallest_cluster_is_named(inspect, config_folder):
    model = config_folder(hidden_size=512, intermediate_size=2048, num_hidden_layers=2)
    printed = inspect(
        "--plan", "--nodes", 1, "--gpus-per-node", 1, "--gpu-memory", 0.07, model=model, status=1
    )
    assert "It does not fit" in printed.out and "Nothing fits" in printed.err
    assert re.search(r"smallest cluster that fits has \d+ nodes", printed.out)


def test_a_fused_kernel_leads_to_all_of_its_source_lines(inspect):
    kernel = next(name for name in json.loads(inspect("--json").out)["kernels"] if "rsqrt" in name)
    origins = json.loads(inspect("--source", kernel, "--json").out)["source"]
    for origin in origins:
        path, line = origin["place"].rsplit(":", 1)
        assert origin["text"] == linecache.getline(path, int(line)).strip()
    assert all(any(part in origin["text"] for origin in origins) for part in (".pow(2)", "rsqrt"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--diff", "polish"), "--diff takes: capture"),
        (("--after", "capture", "--source", "rsqr"), "Did you mean rsqrt"),
        (("--recompute", 9), "the last level is 8"),
        (("--plan", "--recompute", 0), "Run them separately"),
        (("--pass", "no_such_module:tidy"), "Cannot import no_such_module:tidy"),
    ],
)
def test_what_does_not_exist_is_refused(inspect, arguments, message):
    assert message in inspect(*arguments, status=2).err


def test_html_never_replaces_a_file_of_the_users(inspect, tmp_path):
    (tmp_path / "notes.html").write_text("mine")
    assert "did not write it" in inspect("--html", tmp_path / "notes.html", status=2).err
    assert "Cannot write" in inspect("--html", tmp_path / "notes.html" / "step.html", status=2).err
    assert (tmp_path / "notes.html").read_text() == "mine"


@pytest.mark.parametrize("target", ["cpu", "triton", "cuda"])
def test_emitted_files_are_the_printed_code_and_need_no_compiler(inspect, tmp_path, monkeypatch, target):
    monkeypatch.setenv("PATH", "")
    folder = tmp_path / "code"
    printed = inspect("--target", target, "--code", "--emit", folder, "--html", tmp_path / "step.html").out

    files = [file for file in folder.rglob("[!.]*") if file.is_file()]
    assert len(files) > 1
    for file in files:
        assert f"==> {file.relative_to(folder)} <==\n{file.read_text().rstrip()}" in printed
        assert file.name in (tmp_path / "step.html").read_text()
