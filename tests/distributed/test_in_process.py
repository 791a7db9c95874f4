"""The control plane at sizes that only ranks in one process can reach."""

import math

import pytest
import torch

import ruda_compile as rc
from ruda_compile.codegen.reference import ReferenceTarget
from ruda_compile.distributed.groups import straddled_nodes
from ruda_compile.distributed.in_process import InProcessControl, Network, run_in_process
from ruda_compile.errors import BatchError, CommunicationError


def on_controls(size, work):
    network = Network(size)
    return network, network.run(lambda rank: work(InProcessControl(network, rank)))


@pytest.mark.parametrize("size", [2, 3, 5, 8, 13])
def test_messages_of_any_length_reach_all_ranks_in_order(size):
    noise = torch.randint(10**6, (size, 400), generator=torch.Generator().manual_seed(0)).tolist()
    messages = [noise[rank][: 400 * (rank % 3 == 1)] for rank in range(size)]

    def work(control):
        return control.all_gather(messages[control.rank]), control.broadcast(
            torch.tensor(control.rank), size - 2
        )

    assert on_controls(size, work)[1] == [(messages, size - 2)] * size


def test_an_agreement_of_1024_ranks_takes_logarithmically_many_messages_a_rank():
    def work(control):
        peers, transfer = [], control.transfer

        def noting(operation, sends=(), receives=()):
            peers.extend(peer for peer, _ in sends)
            transfer(operation, sends, receives)

        control.transfer = noting
        return control.agree("step", lambda: (None, ["a digest", 7]))[1][-1], peers

    network, results = on_controls(1024, work)
    assert network.messages["control"] == 2 * 1024 - 2
    assert max(len(peers) for _, peers in results) == math.log2(1024)
    # With eight ranks on a node, only the first of each talks to other nodes.
    assert all(
        peer // 8 == rank // 8 for rank, (_, peers) in enumerate(results) if rank % 8 for peer in peers
    )


def test_an_error_deep_in_the_tree_reaches_every_rank():
    def work(control):
        def fail():
            if control.rank == 11:
                raise BatchError("too long")
            return None, None

        with pytest.raises(BatchError, match="rank 11: too long"):
            control.agree("step", fail)
        return True

    assert all(on_controls(13, work)[1])


@pytest.mark.parametrize("length", [1, 70_001])
def test_an_all_reduce_gives_all_ranks_the_same_bits(length):
    values = torch.randn(5, length, generator=torch.Generator().manual_seed(0))

    def work(ranks):
        return ranks.groups["all"].all_reduce(values[ranks.rank].clone())

    first, *others = run_in_process(rc.Mesh(5), ReferenceTarget().library, work)
    torch.testing.assert_close(first, values.sum(0))
    assert all(torch.equal(first, other) for other in others)


def test_ranks_that_wait_for_each_other_raise():
    def work(ranks):
        ranks.groups["all" if ranks.rank else "data"].all_reduce(torch.ones(1))

    with pytest.raises(CommunicationError, match="wait for each other: rank 0 for rank 1 in the all-reduce"):
        run_in_process(rc.Mesh(2), ReferenceTarget().library, work)


def test_groups_lie_within_nodes_or_the_user_is_told():
    mesh = rc.Mesh(2, replicas=2, tensor=2)
    groups = mesh.partitions()
    assert [list(groups[name][0]) for name in ("tensor", "shards", "replicas")] == [[0, 1], [0, 2], [0, 4]]
    assert straddled_nodes(mesh, list("aaaabbbb")) is None
    assert straddled_nodes(mesh, list("aabbccdd")) is None
    assert "Ranks 0 to 1 form one group 'tensor'" in straddled_nodes(mesh, list("abababab"))
    assert "'shards'" in straddled_nodes(mesh, list("aabbaabb"))
