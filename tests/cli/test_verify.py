import argparse
import json
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional

from ruda_compile.cli.main import main
from ruda_compile.cli.verify.check import Check, uneven_shares
from ruda_compile.mesh import Mesh
from ruda_compile.passes.user import Pass
from tests.cli.running import ruda_compile

aten = torch.ops.aten


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.middle, self.head = nn.Embedding(11, 8), nn.Linear(8, 8), nn.Linear(8, 11)

    def forward(self, input_ids, labels, attention_mask=None):
        logits = self.head(self.middle(self.table(input_ids)).sin())
        return SimpleNamespace(loss=functional.cross_entropy(logits.flatten(0, 1), labels.flatten()))


def flip_sine_gradient(graph):
    for node in graph.find_nodes(op="call_function", target=aten.cos.default):
        node.target = aten.sin.default


wrong_backward = Pass(flip_sine_gradient, after="autodiff")


def check_of(*passes, ranks=3):
    options = argparse.Namespace(
        model=f"{__name__}:Tiny",
        seq_len=None,
        batch_size=None,
        target="cpu",
        seed=0,
        in_process=False,
        passes=[f"{__name__}:{name}" for name in passes],
    )
    return Check.of(options, Mesh(ranks))


@pytest.mark.parametrize(("rows", "ranks"), [(4, 1), (5, 2), (4, 2), (6, 3), (1, 4), (11, 8)])
def test_shares_are_uneven(rows, ranks):
    shares = uneven_shares(rows, ranks)
    assert (sum(shares), len(shares)) == (rows, ranks)
    assert all(share < shares[0] for share in shares[1:])


def test_a_wrong_pass_is_named_with_the_first_parameter_that_it_spoils(ranks):
    check = check_of("wrong_backward")
    verdict = check.judge(ranks.run(3, check.on_rank)[0])
    assert not verdict.matches and verdict.loss_error < 1e-5
    assert verdict.differing == ["table.weight", "middle.weight", "middle.bias"]
    assert "is table.weight" in str(verdict) and "after pass flip_sine_gradient" in str(verdict)


def test_a_fault_between_ranks_is_told_from_one_in_a_pass(ranks):
    check = check_of()
    outcome = ranks.run(3, check.on_rank)[0]
    assert check.judge(outcome).matches
    outcome.gradients["head.bias"][0] = float("nan")
    answer = json.loads(json.dumps(check.judge(outcome).as_dict(), allow_nan=False))
    assert (answer["first_parameter"], answer["first_pass"], answer["cause"]) == ("head.bias", None, "ranks")


def test_one_process_proves_a_mesh_of_64_ranks_and_finds_a_wrong_pass(capsys):
    flags = ["verify", "--in-process", "--model", f"{__name__}:Tiny", "--tensor-parallel", "4", "--json"]
    assert main([*flags, "--ranks", "64", "--replicas", "2"]) == 0
    answer = json.loads(capsys.readouterr().out)
    assert answer["matches"] and len(answer["rows_per_rank"]) == 64
    assert main([*flags, "--pass", f"{__name__}:wrong_backward"]) == 1
    assert json.loads(capsys.readouterr().out)["first_pass"] == "flip_sine_gradient"


@pytest.mark.slow
def test_the_command_checks_an_moe_and_fails_on_a_mismatch():
    result = ruda_compile("verify", "--ranks", 4, "--json")
    answer = json.loads(result.stdout)
    assert (result.returncode, answer["matches"], answer["rows_per_rank"]) == (0, True, [5, 1, 1, 0])
    result = ruda_compile("verify", "--model", f"{__name__}:Tiny", "--pass", f"{__name__}:wrong_backward")
    assert result.returncode == 1 and "after pass flip_sine_gradient" in result.stdout
