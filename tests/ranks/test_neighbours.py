"""Transfers that are read straight from another rank's memory."""

import os
from unittest import mock

import numpy
import pytest
import torch
import torch.distributed as dist

import ruda_compile as rc
from ruda_compile.errors import CommunicationError
from ruda_compile.runtime import neighbours
from ruda_compile.runtime.control import connect
from tests.eager import assert_matches_eager
from tests.models import Regressor, causal_model, feature_batch, token_batch


def may_read():
    return bool(neighbours.find_neighbours(connect()).processes)


@pytest.fixture
def direct_ranks(ranks):
    if not all(ranks.run(2, may_read)):
        pytest.skip("this system does not let ranks read each other's memory")
    return ranks


def step_with_an_empty_rank():
    model, batch = causal_model("qwen3_moe"), token_batch(2, 6)
    program = rc.compile(model, batch, mesh=rc.Mesh(data=1, expert=2))
    with (
        mock.patch.object(neighbours, "LEAST_BYTES", 1),
        mock.patch.object(neighbours, "_read", wraps=neighbours._read) as read,
    ):
        assert_matches_eager(program, program.step([batch] * dist.get_rank()), model, [batch])
    return read.call_count


def test_a_step_whose_transfers_are_all_read_directly_matches_eager(direct_ranks):
    assert all(direct_ranks.run(2, step_with_an_empty_rank))


def fail_to_read():
    program = rc.compile(Regressor(), feature_batch(2))
    read = mock.Mock(side_effect=RuntimeError("refused")) if dist.get_rank() else neighbours._read
    with (
        mock.patch.multiple(neighbours, LEAST_BYTES=1, _read=read),
        pytest.raises(CommunicationError, match="rank 1 lost its connection to rank 0: refused"),
    ):
        program.step(feature_batch(2))


def test_a_failed_read_raises_on_every_rank(direct_ranks):
    direct_ranks.run(2, fail_to_read)


def neighbours_when_rank_1_declines():
    with mock.patch.dict(os.environ, {"RUDA_DIRECT_READS": str(1 - dist.get_rank())}):
        return neighbours.find_neighbours.__wrapped__(connect()).processes


def test_both_ranks_must_allow_it(ranks):
    assert ranks.run(2, neighbours_when_rank_1_declines) == [{}, {}]


@pytest.mark.usefixtures("direct_ranks")
def test_a_read_goes_on_where_the_system_stopped(monkeypatch):
    system_call = neighbours._process_vm_readv()
    monkeypatch.setattr(neighbours, "_process_vm_readv", lambda: lambda *args: min(system_call(*args), 10))
    monkeypatch.setattr(neighbours, "_MOST_SPANS", 2)
    sources = [torch.randn(size) for size in (1, 1, 7, 5, 3)]
    copies = [torch.zeros_like(source) for source in sources]
    ours, theirs = neighbours._spans(copies), neighbours._spans(sources)
    with pytest.raises(RuntimeError, match="other sizes"):
        neighbours._read(os.getpid(), ours, numpy.flip(theirs, 0))

    neighbours._read(os.getpid(), ours, theirs)

    assert torch.equal(torch.cat(copies), torch.cat(sources))
