"""The tensor and replicas axes on real ranks, against eager PyTorch in one process."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

import ruda_compile as rc
from ruda_compile.distributed.transport import Collectives
from ruda_compile.errors import BatchError, MeshError
from ruda_compile.inspection.measuring import counted_communication
from tests.eager import assert_as_close_as_eager_bf16, assert_matches_eager, assert_same_gradients, eager_step
from tests.hf.lora_models import adapted
from tests.kernels.gpu.test_steps import gpu_or_stand_in
from tests.models import Regressor, causal_model, feature_batch, joined, token_batch
from tests.quantization.reference import dense_twin
from tests.runtime.test_same_answer import windows

slow = pytest.mark.slow
TWO = rc.Mesh(tensor=2)


def train_beside_eager(kind, mesh, steps=3, target="cpu", like_nccl=False):
    model, rank = causal_model(kind), dist.get_rank()
    with gpu_or_stand_in():
        program = rc.compile(model, token_batch(rank % 3, 8 + rank), mesh=mesh, target=target)
        groups = program._shards.ranks.groups
        if like_nccl:
            groups.update(
                {name: Collectives(own.group, own.kernels) for name, own in groups.items() if own.size > 1}
            )
        ours = rc.AdamW(program, lr=1e-3, eps=1e-4, max_grad_norm=0.5)
        theirs = torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-4)
        for step in range(steps):
            everyone = windows(dist.get_world_size(), step)
            loss = program.step(everyone[rank])
            assert_matches_eager(program, loss, model, [batch for own in everyone for batch in own])
            assert loss.local_count == sum((batch["labels"][:, 1:] != -100).sum() for batch in everyone[rank])
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            for optimizer in (ours, theirs):
                optimizer.step()
                optimizer.zero_grad()
            assert ours.grad_norm == pytest.approx(float(norm), rel=1e-4)
        torch.testing.assert_close(program.full_state_dict(), dict(model.state_dict()), rtol=0, atol=1e-5)
    return sum(shard.to_local().numel() for shard in program.parameters()) / model.num_parameters()


@pytest.mark.parametrize(
    ("kind", "mesh"),
    [
        ("llama", rc.Mesh(1, tensor=2)),
        ("llama", rc.Mesh(1, replicas=2)),
        pytest.param("gpt2", rc.Mesh(1, tensor=3), marks=slow),
        pytest.param("llama", rc.Mesh(1, tensor=4), marks=slow),
        pytest.param("qwen3", rc.Mesh(2, replicas=2), marks=slow),
        pytest.param("deepseek_v3", rc.Mesh(2, tensor=2), marks=slow),
        pytest.param("qwen3_moe", rc.Mesh(1, 2, replicas=2, tensor=2), marks=slow),
    ],
    ids=str,
)
def test_training_matches_eager_and_each_replica_holds_the_model_once(ranks, kind, mesh):
    held = ranks.run(mesh.ranks, train_beside_eager, kind, mesh)
    assert mesh.replicas <= sum(held) < 1.1 * mesh.replicas


@slow
@pytest.mark.parametrize("target", ["triton", "cuda"])
def test_the_gpu_targets_split_a_step_too(ranks, target):
    ranks.run(2, train_beside_eager, "llama", TWO, 1, target)


@slow
def test_the_back_ends_own_collectives_serve_both_axes(ranks):
    ranks.run(4, train_beside_eager, "llama", rc.Mesh(replicas=2, tensor=2), 2, "cpu", True)


def counted_step(mesh, micro_batches):
    batch = token_batch(2, 8)
    batch["labels"] = batch["input_ids"]
    program = rc.compile(causal_model("llama"), batch, mesh=mesh)
    with counted_communication(program) as counted:
        program.step([batch] * micro_batches)
    return counted.collectives, program.report().collectives


def test_replicas_alone_gather_nothing_and_reduce_once_a_step(ranks):
    counted, predicted = ranks.run(2, counted_step, rc.Mesh(replicas=2), 3)[0]
    assert counted == predicted
    assert [(entry.group, entry.kind) for entry in counted] == [
        ("all", "all_reduce"),
        ("replicas", "all_reduce"),
    ]
    assert counted[1].bytes == 4 * causal_model("llama").num_parameters()


def test_the_report_predicts_the_tensor_axis(ranks):
    counted, predicted = ranks.run(2, counted_step, TWO, 1)[1]
    assert [(own.group, own.kind, own.count) for own in counted] == [
        (own.group, own.kind, own.count) for own in predicted
    ]
    # The head leaves out the last position, which has no label.
    assert [own.bytes for own in counted] == pytest.approx([own.bytes for own in predicted], rel=2e-3)


def own_backward(mesh):
    """Each rank weighs its own loss, adds onto earlier gradients, and gets the gradient of its own input."""
    model, rank = Regressor(), dist.get_rank()
    batches = [feature_batch(rows, rows) for rows in (3, 5)]
    program = rc.compile(model, batches[0], mesh=mesh)
    expected = [copy.deepcopy(batch) for batch in batches]
    for batch in (*batches, *expected):
        batch["x"].requires_grad_()
    for _ in range(2):
        (program(batches[rank]).loss_sum * (rank + 1)).backward()
        sum(model(**batch) * batch["y"].numel() * (at + 1) for at, batch in enumerate(expected)).backward()
    assert_same_gradients(
        program.full_gradients(), {name: own.grad for name, own in model.named_parameters()}
    )
    torch.testing.assert_close(batches[rank]["x"].grad, expected[rank]["x"].grad)
    for ours, theirs in zip(program.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close([ours.sum(), ours.norm()], [theirs.sum(), theirs.norm()])
    torch.manual_seed(rank)
    nn.init.normal_(program.gain), nn.init.normal_(program.body[0].weight)
    return program.full_state_dict()


@pytest.mark.parametrize("mesh", [TWO, rc.Mesh(replicas=2)], ids=["tensor", "replicas"])
def test_a_plain_loop_keeps_its_meaning_and_copies_never_drift(ranks, mesh):
    torch.testing.assert_close(*ranks.run(2, own_backward, mesh), rtol=0, atol=0)


class Counting(nn.Module):
    """A buffer of sums, a loss of the batch's statistics, and a denominator that only the forward knows."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down = nn.Linear(5, 8), nn.Linear(8, 3)
        self.register_buffer("seen", torch.zeros(8))

    def forward(self, x, y):
        hidden = self.up(x).tanh()
        self.seen += hidden.detach().sum(0)
        errors = functional.mse_loss(self.down(hidden), y, reduction="none")
        kept = (errors > 0.3).float()
        return (errors * kept).sum() / kept.sum() + hidden.mean(0).square().sum()


def sums_over_the_step(mesh):
    model, batches = Counting(), [feature_batch(rows, rows) for rows in (4, 1, 3)]
    program = rc.compile(model, batches[0], mesh=mesh)
    assert_matches_eager(program, program.step(batches[dist.get_rank() :: 2]), model, batches)
    torch.testing.assert_close(program.seen, model.seen)


def test_a_micro_batch_counts_once_though_two_ranks_run_it(ranks):
    ranks.run(2, sums_over_the_step, TWO)


def faults():
    model, rank = causal_model("llama"), dist.get_rank()
    program, batches = (
        rc.compile(model, token_batch(2, 8), mesh=TWO),
        [token_batch(2, 6, at) for at in range(2)],
    )
    with pytest.raises(BatchError, match="in the batch of rank 1: input_ids gives 99"):
        program.step(batches[rank] | ({"input_ids": torch.full((2, 6), 99)} if rank else {}))
    with pytest.raises(BatchError, match="rank 1: A batch is a dict"):
        program.step([7] if rank else batches[0])
    program.model.norm.variance_epsilon = 1e-6 + rank
    with pytest.raises(MeshError, match="rank 0 and rank 1 are in one model-parallel group"):
        program.infer({"input_ids": batches[rank]["input_ids"]})
    program.model.norm.variance_epsilon = 1e-6
    if rank:
        program.forecast(token_batch(3, 5) | {"labels": token_batch(3, 5)["labels"]})
    assert_matches_eager(program, program.step(batches[rank]), model, batches)


def test_a_bad_batch_or_another_model_in_the_group_raises_on_all(ranks):
    ranks.run(2, faults)


def evaluate_and_generate(kind, mesh):
    model, rank = causal_model(kind).eval(), dist.get_rank()
    program = rc.compile(model, token_batch(2, 8), mesh=mesh)
    batches = [token_batch(1 + at % 2, 4 + at, at, "left") for at in range(dist.get_world_size())]
    inputs = {key: batches[rank][key] for key in ("input_ids", "attention_mask")}
    with torch.no_grad():
        torch.testing.assert_close(program(batches[rank]).global_mean(), model(**joined(batches)).loss)
        visible = inputs["attention_mask"].bool()
        torch.testing.assert_close(
            program.infer(inputs).logits[visible], model(**inputs).logits[visible], rtol=1e-4, atol=1e-4
        )
    options = {"max_new_tokens": 2 + 2 * rank, "do_sample": False, "pad_token_id": 0}
    assert torch.equal(program.generate(**inputs, **options), model.generate(**inputs, **options))
    alone = program.generate(None if rank else inputs["input_ids"], **options)
    assert (alone is None) == bool(rank)


@pytest.mark.parametrize(
    ("kind", "mesh"),
    [
        pytest.param("llama", rc.Mesh(1, tensor=2), marks=slow),
        pytest.param("mixtral", rc.Mesh(1, 2, tensor=2), marks=slow),
    ],
    ids=str,
)
def test_evaluation_and_generation_give_each_rank_its_own_rows(ranks, kind, mesh):
    ranks.run(mesh.ranks, evaluate_and_generate, kind, mesh)


def four_bits(mesh):
    dense = causal_model(
        "llama", hidden_size=128, intermediate_size=384, num_hidden_layers=1, initializer_range=0.05
    )
    packed = rc.quantize(copy.deepcopy(dense))
    dense, packed = (
        adapted(each, target_modules="all-linear") for each in (dense_twin(dense, packed, 64), packed)
    )
    batches = [token_batch(2, 5 + at, at) for at in range(2)]
    program = rc.compile(packed, batches[0], mesh=mesh)
    loss, (expected_loss, expected) = program.step(batches[dist.get_rank()]), eager_step(dense, batches)
    torch.testing.assert_close(loss.global_mean(), expected_loss)
    trained = (
        {name: own for name, own in found.items() if own is not None}
        for found in (program.full_gradients(), expected)
    )
    assert_same_gradients(*trained)
    codes = program.named_shards("packed").values()
    held = torch.tensor(sum(shard.to_local().numel() for shard in codes))
    dist.all_reduce(held)
    assert held == sum(shard.numel() for shard in codes)


@slow
def test_lora_on_split_4_bit_weights(ranks):
    ranks.run(2, four_bits, TWO)


def in_bf16_and_checkpointed(mesh):
    model, batch = causal_model("llama"), token_batch(2, 9)
    assert_as_close_as_eager_bf16(rc.compile(model, batch, mesh=mesh, precision="bf16"), model, batch)
    model.gradient_checkpointing_enable()
    program = rc.compile(model, batch, mesh=mesh)
    assert_matches_eager(program, program.step(batch), model, [batch])


@slow
def test_bf16_and_activation_checkpointing(ranks):
    ranks.run(2, in_bf16_and_checkpointed, TWO)
