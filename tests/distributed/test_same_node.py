"""Transfers that are read straight from another rank's memory."""

import os
import platform
from contextlib import nullcontext
from unittest import mock

import numpy
import pytest
import torch
import torch.distributed as dist

import ruda_compile as rc
from ruda_compile.distributed import lockstep, same_node
from ruda_compile.distributed.control import connect
from ruda_compile.errors import CommunicationError
from tests.eager import assert_matches_eager
from tests.models import Regressor, causal_model, feature_batch, token_batch


def may_read():
    return bool(same_node.find_same_node_peers(connect()).processes)


@pytest.fixture
def direct_ranks(ranks):
    if not all(ranks.run(2, may_read)):
        pytest.skip("this system does not let ranks read each other's memory")
    return ranks


def step_with_an_empty_rank(has_boards):
    model, batch = causal_model("qwen3_moe"), token_batch(2, 6)
    with nullcontext() if has_boards else mock.patch.object(lockstep, "_find_boards", lambda _: {}):
        program = rc.compile(model, batch, mesh=rc.Mesh(data=1, expert=2))
    with (
        mock.patch.object(same_node, "LEAST_BYTES", 1),
        mock.patch.object(
            lockstep if has_boards else same_node, "read_spans", wraps=same_node.read_spans
        ) as read,
    ):
        assert_matches_eager(program, program.step([batch] * dist.get_rank()), model, [batch])
    return read.call_count


@pytest.mark.parametrize("has_boards", [False, True][: 1 + (platform.machine() == "x86_64")])
def test_a_step_whose_transfers_are_all_read_directly_matches_eager(direct_ranks, has_boards):
    assert all(direct_ranks.run(2, step_with_an_empty_rank, has_boards))


def fail_to_read(mesh):
    program = rc.compile(Regressor(), feature_batch(2), mesh=mesh)
    read = mock.Mock(side_effect=RuntimeError("refused")) if dist.get_rank() else same_node.read_spans
    with (
        mock.patch.multiple(same_node, LEAST_BYTES=1, read_spans=read),
        mock.patch.object(lockstep, "read_spans", read),
        pytest.raises(CommunicationError, match="rank 1 lost its connection to rank 0: refused"),
    ):
        program.step(feature_batch(2))


@pytest.mark.parametrize("mesh", [rc.Mesh(), rc.Mesh(tensor=2)], ids=["data", "tensor"])
def test_a_failed_read_raises_on_every_rank(direct_ranks, mesh):
    direct_ranks.run(2, fail_to_read, mesh)


def step_with_rank_2_far_away():
    model, batches = causal_model("llama", num_hidden_layers=1), [token_batch(1, 5, at) for at in range(3)]
    program, rank = rc.compile(model, batches[0], mesh=rc.Mesh(tensor=3)), dist.get_rank()
    group = program._shards.ranks.groups["tensor"]
    group._boards = {key: own for key, own in group._boards.items() if (key == 2) == (rank == 2)}
    assert_matches_eager(program, program.step(batches[rank]), model, batches)


@pytest.mark.slow
def test_a_tensor_group_may_lie_on_several_nodes(direct_ranks):
    direct_ranks.run(3, step_with_rank_2_far_away)


def neighbours_when_rank_1_declines():
    with mock.patch.dict(os.environ, {"RUDA_DIRECT_READS": str(1 - dist.get_rank())}):
        return same_node.find_same_node_peers.__wrapped__(connect()).processes


def test_both_ranks_must_allow_it(ranks):
    assert ranks.run(2, neighbours_when_rank_1_declines) == [{}, {}]


@pytest.mark.usefixtures("direct_ranks")
def test_a_read_goes_on_where_the_system_stopped(monkeypatch):
    system_call = same_node._process_vm_readv()
    monkeypatch.setattr(same_node, "_process_vm_readv", lambda: lambda *args: min(system_call(*args), 10))
    monkeypatch.setattr(same_node, "_MOST_SPANS", 2)
    sources = [torch.randn(size) for size in (1, 1, 7, 5, 3)]
    copies = [torch.zeros_like(source) for source in sources]
    ours, theirs = same_node.spans_of(copies), same_node.spans_of(sources)
    with pytest.raises(RuntimeError, match="other sizes"):
        same_node.read_spans(os.getpid(), ours, numpy.flip(theirs, 0))

    same_node.read_spans(os.getpid(), ours, theirs)

    assert torch.equal(torch.cat(copies), torch.cat(sources))
