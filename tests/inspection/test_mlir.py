import json
import re
import sys
from collections import Counter

import pytest
import torch
from torch import nn

import ruda_compile as rc
from ruda_compile import ops
from ruda_compile.cli.main import main
from ruda_compile.compiler.compiler import plan
from ruda_compile.errors import UnsupportedError
from ruda_compile.inspection.comparison import compare, eager_outcome
from ruda_compile.inspection.mlir import export
from ruda_compile.inspection.mlir.fixed_forms import DECOMPOSITIONS, FIXED_FORMS
from ruda_compile.inspection.mlir.regions import lower
from ruda_compile.inspection.reference import Evaluation, Outcome
from ruda_compile.ir.graph import identifier
from ruda_compile.ir.specs import TensorSpec
from tests.fusion.cases import CASES
from tests.fusion.support import TargetInterpreter, assert_matches, example, fused
from tests.models import Regressor, causal_model, feature_batch, token_batch
from tests.program import test_value_checks as checks

pytest.importorskip("torch_mlir")
from tests.inspection.engine import execute, execute_phase

aten = torch.ops.aten
IN_FULL_PRECISION = [
    name for name, case in CASES.items() if all(spec.dtype.itemsize != 2 for spec in case.specs)
]


@pytest.mark.parametrize("name", IN_FULL_PRECISION)
def test_fused_kernels_agree_with_torch_mlirs_execution_engine(name):
    code, specs, _ = CASES[name]
    torch.manual_seed(0)
    inputs = [example(spec, {"batch": 2, "length": 19}) for spec in specs]
    function = fused(code, specs)
    ours = TargetInterpreter("cpu", torch.device("cpu"), function).results(function, inputs)

    def region(*inputs):
        results = code(*inputs)
        return results if isinstance(results, tuple | list) else (results,)

    text = lower(region, [TensorSpec(tuple(part.shape), part.dtype) for part in inputs], "region", "linalg")
    assert_matches(ours, execute(text, "region", inputs))


def run_exported(model, batch):
    planned = plan(model, batch, mesh=rc.Mesh(1))
    files, unlowered = export(planned, "linalg")
    assert not unlowered
    step = planned.step_after(planned.pass_names[-2])
    prepared = Evaluation(step, model, batch).prepared
    values = {
        f"prepared_{n}": value for n, value in enumerate(prepared[2 * len(step.terms) + len(step.checks) :])
    }
    values |= {f"batch_{key}": value for key, value in batch.items()}
    values |= {identifier(f"buffer_{key}"): value for key, value in model.named_buffers()}
    values |= {identifier(f"shard_{key}"): value.flatten() for key, value in model.named_parameters()}
    values["scale"] = values["gradient_of_loss"] = scale = torch.tensor(1 / int(prepared[0]))
    total, *_ = execute_phase(files["forward.mlir"], "forward", values)
    names = re.findall(r"the gradient of (\S+)", files["backward.mlir"])
    gradients = dict(zip(names, execute_phase(files["backward.mlir"], "backward", values), strict=True))
    shaped = {
        key: gradients[key].view_as(value) if key in gradients else None
        for key, value in model.named_parameters()
    }
    return Outcome(total * scale, shaped)


def test_an_exported_step_gives_eagers_loss_and_gradients():
    model, batch = Regressor(), feature_batch(5)
    assert compare(run_exported(model, batch), eager_outcome(model, batch)).matches()


def test_a_check_on_the_device_is_a_result_of_the_forward():
    model = checks.Picking(checks.gathering)
    text = export(plan(model, checks.batch(0, 1), mesh=rc.Mesh(1)), "linalg").files["forward.mlir"]
    position = re.findall(r"^//   (\w+)$", text, re.MULTILINE).index("fault_0")
    values = {identifier(f"shard_{key}"): value.flatten() for key, value in model.named_parameters()}
    values["buffer_calls"] = model.calls
    for pick in (3, 4):
        values |= {f"batch_{key}": value for key, value in checks.batch(0, pick).items()}
        assert execute_phase(text, "forward", dict(values))[position] == (pick == 4)


@pytest.mark.slow
def test_an_exported_moe_step_gives_eagers_loss_and_gradients():
    model, batch = causal_model("qwen3_moe", num_hidden_layers=1), token_batch(2, 7, padding="right")
    assert compare(run_exported(model, batch), eager_outcome(model, batch)).matches()


@pytest.mark.parametrize(
    "mesh",
    [
        rc.Mesh(2, 2),
        pytest.param(rc.Mesh(1, 2, tensor=2), marks=pytest.mark.slow),
        pytest.param(rc.Mesh(1, context=2), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_torch_dialect_keeps_every_collective_of_the_report(mesh):
    planned = plan(causal_model("qwen3_moe", num_hidden_layers=1), token_batch(2, 8), mesh=mesh)
    moved = Counter()
    for text in export(planned, "torch").files.values():
        for name, source, result in re.findall(r"func.call @(\w+)\(.*\) : \((.*)\) -> \((.*)\)", text):
            if kind := re.match("all_gather|reduce_scatter|all_to_all", name):
                definition = text[text.index(f"func.func @{name}(") :].partition("\n}")[0]
                assert f"_c10d_functional.{kind[0]}" in definition
                shape, bits = re.search(
                    r"\[(.*)\],\D+(\d+)", result if kind[0] == "all_gather" else source
                ).groups()
                moved[kind[0]] += torch.Size(map(int, shape.split(","))).numel() * int(bits) // 8
    predicted = Counter()
    for entry in planned.report().collectives:
        predicted[entry.kind] += entry.bytes
    del predicted["all_reduce"]  # of the loss, which the runtime does after the backward
    # The report is of one micro-batch from each rank of the group.
    assert {kind: mesh.model_ranks * size for kind, size in moved.items()} == predicted


@pytest.mark.slow
def test_a_stage_returns_what_it_sends_and_takes_what_it_receives():
    planned = plan(
        causal_model("llama", tie_word_embeddings=False),
        token_batch(2, 8),
        mesh=rc.Mesh(1, pipeline=2, schedule="1f1b"),
    )
    files = export(planned, "torch").files
    assert (
        "//   to_segment_1_from_0_0" in files["forward.mlir"]
        and "%to_segment_3_from_2_0" in files["backward.mlir"]
    )


@pytest.mark.slow
def test_the_export_shows_shardings_and_the_reason_for_each_collective():
    planned = plan(causal_model("llama", num_hidden_layers=1), token_batch(2, 8), mesh=rc.Mesh(1, tensor=2))
    for text in export(planned, "torch").files.values():
        assert "{tensor: dim 1}" in text and "{tensor: partial}" in text
        assert (
            text.count("// Because")
            == len(re.findall(r"call @(all_gather|reduce_scatter|all_reduce)", text))
            > 0
        )


class Sorting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(5, 3)

    def forward(self, x, y):
        return nn.functional.mse_loss(self.layer(x).sort(-1).values * torch.tensor([1.0, 2.0, 3.0]), y)


def test_collectives_and_what_does_not_lower_are_declared():
    files, unlowered = export(plan(Sorting(), feature_batch(4), mesh=rc.Mesh(2)), "linalg")
    assert [name.split(".")[1] for name in unlowered] == ["sort"]
    assert "func.func private @sort" in files["forward.mlir"]
    assert "func.func private @reduce_scatter" in files["backward.mlir"]
    assert all("linalg." in text and "torch.aten" not in text for text in files.values())


@pytest.mark.slow
def test_the_command_lowers_all_of_an_moe_to_stablehlo(capsys, tmp_path):
    assert main(["inspect", "--mlir", "stablehlo", "--emit", str(tmp_path), "--json"]) == 0
    printed = capsys.readouterr()
    assert "cannot lower" not in printed.err
    for name, text in json.loads(printed.out)["mlir"].items():
        assert "stablehlo.dot" in text and (tmp_path / name).read_text() == text


def test_a_missing_torch_mlir_is_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_mlir.fx", None)
    with pytest.raises(UnsupportedError, match=r"ruda-compile\[mlir\]"):
        export(None, "torch")


def test_fixed_forms_give_what_their_operators_give():
    torch.manual_seed(0)
    keys, rows, offsets = torch.randint(-1, 5, (9, 2)), torch.randn(7, 3), torch.tensor([0, 3, 3, 7])
    pairs = int(((keys >= 0) & (keys < 4)).sum())
    source, place, _ = ops.sort_pairs(keys, 4, pairs)
    index = torch.rand(4, 3).argsort(0)[:2]
    for operator, args in [
        (ops.topk, (rows, 2)),
        (ops.sort_pairs, (keys, 4, pairs)),
        (ops.combine_rows, (torch.randn(pairs, 3), source, place)),
        (ops.grouped_matmul, (rows, torch.randn(3, 3, 5), offsets)),
        (ops.grouped_outer, (rows, torch.randn(7, 5), offsets)),
        (ops.embedding_gradient, (rows, keys[:7, 0], 4, 2, torch.randn(4, 3))),
        (aten.cumsum.default, (keys > 0, 0)),
        (aten.scatter.src, (rows, 0, index, rows[:2] * 2)),
        (aten.scatter.value, (rows, 0, index, 5.0)),
        (aten.scatter_add.default, (rows, 0, index // 2, rows[:2])),
    ]:
        torch.testing.assert_close((FIXED_FORMS | DECOMPOSITIONS)[operator](*args), operator(*args))
