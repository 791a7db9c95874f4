"""Muon against torch's Muon and AdamW in one process.

bfloat16 turns the last bit of a gradient into a percent of the update, so both sides get the same gradients.
"""

import copy
import math
import re
from collections import Counter

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

import ruda_compile as rc
from ruda_compile.codegen.targets import target_named
from ruda_compile.compiler.compiler import Compiler
from ruda_compile.distributed.in_process import run_in_process
from ruda_compile.distributed.transport import Collectives
from ruda_compile.errors import CommunicationError
from ruda_compile.program import muon
from ruda_compile.program.hidden_matrices import is_hidden_matrix, mark_hidden_matrices
from ruda_compile.runtime import matrix_owners
from ruda_compile.runtime.sharded_tensor import ShardedTensor
from ruda_compile.runtime.shards import Shards
from ruda_compile.storage.lazy import in_memory
from tests.eager import assert_matches_eager
from tests.kernels.gpu.pretend_device import GPU, pretend_gpu
from tests.models import Regressor, causal_model, token_batch

# A large eps lets AdamW's update follow the gradients' scale.
ADAMW = {"lr": 0.003, "eps": 0.1, "weight_decay": 0.05}
OURS = {"lr": 0.02, **{f"adamw_{key}": value for key, value in ADAMW.items()}}

needs_no_gpu = pytest.mark.skipif(torch.cuda.device_count() > 0, reason="it emulates one")


class Reference:
    """torch's optimizers on a transformers model, where each expert's matrix is a parameter of its own."""

    def __init__(self, model, max_grad_norm=None, **options):
        self.parameters, self.limit = dict(model.named_parameters()), max_grad_norm
        hidden = [
            name
            for name, each in self.parameters.items()
            if each.dim() > 1 and re.search(r"\.(layers|h)\.", name) and not name.endswith("bias")
        ]
        self.matrices = {
            name: [nn.Parameter(each) for each in self._stack(self.parameters[name].data)] for name in hidden
        }
        others = [each for name, each in self.parameters.items() if name not in hidden]
        self.optimizers = [
            torch.optim.Muon([each for own in self.matrices.values() for each in own], 0.02, **options),
            torch.optim.AdamW(others, **ADAMW),
        ]

    def step(self, gradients):
        norm = math.sqrt(sum(each.double().square().sum() for each in gradients.values() if each is not None))
        scale = min(self.limit / (norm + 1e-6), 1) if self.limit else 1
        for name, gradient in gradients.items():
            self.parameters[name].grad = gradient = None if gradient is None else gradient * scale
            for index, matrix in enumerate(self.matrices.get(name, ())):
                matrix.grad = None if gradient is None else self._stack(gradient)[index]
        for optimizer in self.optimizers:
            optimizer.step()
        return norm

    @staticmethod
    def _stack(tensor):
        return tensor.view(-1, *tensor.shape[-2:])


def sharded(model, mesh, work):
    """`work(parameters by name)` on every rank, in this process."""
    mesh, batch = mesh.fitted(mesh.ranks), token_batch(2, 8)
    compiler = Compiler(model, mesh, target_named("cpu"), "fp32")
    if mesh.tensor * mesh.pipeline > 1:
        compiler.new_plan(batch, compiler.trainable)

    def on_rank(ranks):
        weightless = dict(compiler.model.named_parameters())
        shards = Shards(compiler.layout, ranks, compiler.target.library, weightless)
        for name, value in model.named_parameters():
            shards.fill(name, in_memory(value))
        mark_hidden_matrices(compiler.model, shards.parameters)
        return work(shards.parameters)

    return run_in_process(mesh, compiler.target.library, on_rank)


def random_gradients(model, seed):
    generator = torch.Generator().manual_seed(seed)
    return {
        name: torch.randn(each.shape, generator=generator) if each.requires_grad else None
        for name, each in model.named_parameters()
    }


def give(parameters, gradients):
    for name, each in parameters.items():
        whole = gradients[name]
        each.grad = None if whole is None else ShardedTensor(each.cut.own_part(whole).clone(), each.cut)


def assert_holds(parameters, model):
    """Every rank's own shard, so that a copy which has drifted shows too."""
    for name, expected in model.named_parameters():
        own = parameters[name]
        torch.testing.assert_close(own.local.cpu(), own.cut.own_part(expected.detach()), rtol=0, atol=1e-6)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


LOPSIDED = {"model.layers.0": rc.ExpertLayout(4, [0, 0, 5, 5, 5])}


@pytest.mark.parametrize(
    ("kind", "mesh", "options"),
    [
        ("mixtral", rc.Mesh(2, 2, LOPSIDED, replicas=2), {"max_grad_norm": 1.0}),
        ("gpt2", rc.Mesh(2, tensor=3), {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}),
        slow("llama", rc.Mesh(1), {"ns_steps": 3, "momentum": 0.5, "ns_coefficients": (1.5, -0.5, 0.01)}),
        slow("qwen2", rc.Mesh(1, replicas=3, tensor=4), {"weight_decay": 0.0}),
        slow("deepseek_v3", rc.Mesh(3, context=2), {}),
        slow("gpt_oss", rc.Mesh(1, 2, tensor=2), {}),
        slow("qwen3_moe", rc.Mesh(1, 2, replicas=2, tensor=2, context=2, pipeline=2), {}),
    ],
)
def test_each_matrix_is_orthogonalised_once_and_updated_as_torch_does(kind, mesh, options, monkeypatch):
    model = causal_model(kind, **({"num_local_experts": 4, "head_dim": 8} if kind == "gpt_oss" else {}))
    expected = copy.deepcopy(model)
    reference, steps = Reference(expected, **options), [random_gradients(model, seed) for seed in range(2)]
    once = Counter(each.shape for own in reference.matrices.values() for each in own)
    # One matrix has no gradient in the first step.
    late = next(iter(reference.matrices))
    steps[0][late] = None
    norms = [reference.step(gradients) for gradients in steps]
    shapes, real = [], muon._Update.orthogonalise
    monkeypatch.setattr(muon._Update, "orthogonalise", lambda *own: shapes.append(own[2].shape) or real(*own))
    monkeypatch.setattr(matrix_owners, "ROUND_ELEMENTS", 3000)

    def train(parameters):
        optimizer = rc.Muon(parameters.values(), **OURS, **options)
        for gradients, norm in zip(steps, norms, strict=True):
            give(parameters, gradients)
            optimizer.step()
            assert optimizer.grad_norm == pytest.approx(norm)
        assert_holds(parameters, expected)

    sharded(model, mesh, train)
    assert Counter(shapes) + Counter([reference.matrices[late][0].shape]) == once + once


@pytest.mark.parametrize("mesh", [rc.Mesh(1, 4, LOPSIDED), rc.Mesh(2, replicas=3)])
def test_the_work_is_balanced_and_a_round_is_bounded(mesh, monkeypatch):
    monkeypatch.setattr(matrix_owners, "ROUND_ELEMENTS", 3000)

    def costs(parameters):
        cuts = [each.cut for each in parameters.values() if is_hidden_matrix(each)]
        rounds = matrix_owners.deal(cuts)
        assert 1 < len(rounds) < 8 and all(sum(own.received) <= 3000 for own in rounds)
        shapes = [sorted(cuts[matrix.parameter].info.shape[-2:]) for own in rounds for matrix in own.owned]
        return [short**2 * (2 * long + short) for short, long in shapes]

    by_rank = sharded(causal_model("mixtral"), mesh, costs)
    assert max(map(sum, by_rank)) < 1.15 * sum(map(sum, by_rank)) / mesh.ranks


@pytest.mark.slow
def test_the_adapters_of_stacked_experts_are_orthogonalised_by_expert():
    targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = peft.LoraConfig(r=3, target_modules=[], target_parameters=targets, init_lora_weights=False)
    model = peft.get_peft_model(causal_model("mixtral"), config)
    gradients = random_gradients(model, 0)

    def train(parameters):
        give(parameters, gradients)
        rc.Muon(parameters.values(), lr=0.02).step()
        return {
            name: (own.cut.info, own.full_tensor()) for name, own in parameters.items() if own.requires_grad
        }

    found = sharded(model, rc.Mesh(2, 2), train)[0]
    assert len(found) == 8
    for name, (info, actual) in found.items():
        experts = [nn.Parameter(own.clone()) for own in info.as_sharded(model.get_parameter(name).data)]
        for expert, gradient in zip(experts, info.as_sharded(gradients[name]), strict=True):
            expert.grad = gradient.contiguous()
        torch.optim.Muon(experts, lr=0.02).step()
        assert len(experts) == 5
        torch.testing.assert_close(info.as_sharded(actual), torch.stack(experts), rtol=0, atol=1e-6)


def for_adamw(model):
    """The parameters with several dimensions that Muon leaves alone."""

    def names(parameters):
        groups = [own for own in rc.Muon(parameters.items()).param_groups if not own["use_muon"]]
        return {name for own in groups for name in own["param_names"] if parameters[name].dim() > 1}

    return sharded(model, rc.Mesh(1), names)[0]


def test_embeddings_and_heads_are_left_to_adamw():
    assert for_adamw(causal_model("gpt2")) == {"transformer.wte.weight", "transformer.wpe.weight"}
    qwen = causal_model("qwen2")
    assert for_adamw(qwen) == {"model.embed_tokens.weight", "lm_head.weight"}
    answering = transformers.AutoModelForQuestionAnswering.from_config(qwen.config)
    assert for_adamw(answering) == {"transformer.embed_tokens.weight", "qa_outputs.weight"}
    wrapped = nn.ModuleDict({"trunk": qwen.model, "mix": nn.Linear(32, 8), "out": nn.Linear(8, 2)})
    assert for_adamw(wrapped) == {"trunk.embed_tokens.weight", "out.weight"}
    named = nn.ModuleDict({"value_head": nn.Linear(4, 2), "conv": nn.Conv1d(4, 4, 3), "mix": nn.Linear(4, 4)})
    assert for_adamw(named) == {"value_head.weight", "conv.weight"}
    classifier = transformers.AutoModelForSequenceClassification.from_config(qwen.config)
    config = peft.LoraConfig(r=2, task_type="SEQ_CLS", target_modules=["q_proj", "embed_tokens"])
    adapted = peft.get_peft_model(classifier, config)
    assert for_adamw(adapted) == {n for n, _ in adapted.named_parameters() if re.search("embed|score", n)}


def test_groups_override_the_choice_and_schedulers_reach_both_parts():
    def check(parameters):
        own = dict(parameters)
        groups = [
            {"params": [own.pop("body.0.weight")], "use_muon": False, "lr": 0.5, "betas": (0.8, 0.9)},
            {"params": [own.pop("unused.weight")], "use_muon": True, "momentum": 0.5},
            {"params": [own.pop("gain")], "weight_decay": 0.0},
            {"params": list(own.values()), "lr": torch.tensor(0.25), "adamw_lr": None},
        ]
        optimizer = rc.Muon(groups, lr=2.0, adamw_lr=1.0, adamw_weight_decay=0.3)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        optimizer.step()
        scheduler.step()
        found = [(own["use_muon"], own["lr"], own["weight_decay"]) for own in optimizer.param_groups]
        assert found == [
            (False, 0.25, 0.3),
            (True, 1.0, 0.1),
            (False, 0.5, 0.0),
            (True, 0.125, 0.1),
            (False, 0.125, 0.3),
        ]
        assert [optimizer.param_groups[0][key] for key in ("betas", "eps")] == [(0.8, 0.9), 1e-8]

    sharded(Regressor(), rc.Mesh(1), check)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_muon": True}, r"gain is torch.float32 \[\], but Muon updates only"),
        ({"momentum": -1}, "momentum is -1"),
        ({"adjust_lr_fn": "rms"}, "no adjust_lr_fn 'rms'"),
        ({"ns_steps": 100}, "ns_steps is 100"),
        ({"ns_coefficients": (1, 2)}, "three numbers"),
        ({"adamw_betas": (0.9, 1)}, "betas are"),
        ({"params": [nn.Parameter(torch.ones(2, 2))]}, "no parameter of a compiled program"),
    ],
)
def test_what_cannot_be_honoured_is_refused(settings, message):
    with pytest.raises(rc.RudaError, match=message):
        sharded(Regressor(), rc.Mesh(1), lambda own: rc.Muon([{"params": list(own.values()), **settings}]))


def test_a_skipped_update_changes_nothing_and_ranks_that_disagree_raise():
    model = Regressor()
    good, spoilt = random_gradients(model, 0), random_gradients(model, 1)
    spoilt["body.0.weight"][0, 0] = torch.nan

    def train(parameters):
        def state():
            kept = [each for own in optimizer.state.values() for each in own.values()]
            return [getattr(each, "local", each).clone() for each in (*parameters.values(), *kept)]

        optimizer = rc.Muon(parameters.values(), lr=0.1, max_grad_norm=1.0)
        give(parameters, good)
        optimizer.step()
        before = state()
        give(parameters, spoilt)
        optimizer.step()
        assert optimizer.skipped
        give(parameters, good | {f"body.{3 * (parameters['gain'].cut.rank % 2)}.weight": None})
        with pytest.raises(CommunicationError, match="Muon's step of 1 matrices"):
            optimizer.step()
        torch.testing.assert_close(state(), before, rtol=0, atol=0)

    # So many ranks that some shards of a matrix are empty.
    with pytest.warns(RuntimeWarning, match=r"skipped this update.*body\.0\.weight"):
        sharded(model, rc.Mesh(9), train)


def train_beside_torch(kind, mesh, folder, earlier=()):
    """Two steps, after those that the checkpoint has had. Returns the gradients of all."""
    model, world = causal_model(kind), dist.get_world_size()
    batches = [token_batch(2, 6, seed) for seed in range(world)]
    program = rc.compile(model, batches[0], mesh=mesh)
    optimizer, expected = rc.Muon(program, **OURS, max_grad_norm=1.0), causal_model(kind)
    reference, history = Reference(expected, 1.0), list(earlier)
    for gradients in earlier:
        reference.step(gradients)
    if earlier:
        program.load(folder, optimizer)
    for _ in range(2):
        assert_matches_eager(program, program.step(batches[dist.get_rank()]), expected, batches)
        history.append(program.full_gradients())
        optimizer.step()
        optimizer.zero_grad()
        reference.step(history[-1])
        assert_holds(dict(program.named_parameters()), expected)
    program.save(folder, optimizer)
    return history


def test_a_model_trains_as_in_one_process(ranks, tmp_path):
    ranks.run(2, train_beside_torch, "llama", rc.Mesh(2), tmp_path)


@pytest.mark.slow
def test_the_state_follows_a_run_through_every_axis(ranks, tmp_path):
    history = ()
    for axis in ("expert", "tensor", "replicas", "context", "pipeline"):
        history = ranks.run(2, train_beside_torch, "mixtral", rc.Mesh(1, **{axis: 2}), tmp_path, history)[0]
    assert len(history) == 10


def on_a_gpu(mesh):
    model = causal_model("llama")
    expected, gradients = copy.deepcopy(model), random_gradients(model, 0)
    Reference(expected, 1.0).step(gradients)
    with pretend_gpu() as gpu:
        program = rc.compile(model, token_batch(2, 8), mesh=mesh)
        groups = program._shards.ranks.groups
        groups.update(
            {key: Collectives(own.group, own.kernels) for key, own in groups.items() if own.size > 1}
        )
        optimizer = rc.Muon(program, **OURS, max_grad_norm=1.0)
        give(dict(program.named_parameters()), {name: own.to(GPU) for name, own in gradients.items()})
        gpu.waits.clear()
        optimizer.step()
        assert gpu.waits == []
        assert_holds(dict(program.named_parameters()), expected)


@needs_no_gpu
@pytest.mark.slow
@pytest.mark.parametrize("axis", ["tensor", "replicas"])
def test_a_step_on_nccls_transport_never_waits_for_the_gpu(ranks, axis):
    ranks.run(2, on_a_gpu, rc.Mesh(**{axis: 2}))


@needs_no_gpu
@pytest.mark.slow
def test_a_budget_moves_the_momentum_to_the_host(tmp_path):
    model, batch = causal_model("llama"), token_batch(2, 8)
    expected = copy.deepcopy(model)
    reference = Reference(expected)

    def train(program, optimizer, seed):
        reference.step(gradients := random_gradients(model, seed))
        give(dict(program.named_parameters()), {name: own.to(GPU) for name, own in gradients.items()})
        optimizer.step()
        assert_holds(dict(program.named_parameters()), expected)
        return {own["momentum_buffer"].local.is_cpu for own in optimizer.state.values() if len(own) == 2}

    with pretend_gpu():
        program = rc.compile(model, batch)
        optimizer = rc.Muon(program, **OURS)
        assert train(program, optimizer, 0) == {False}
        program._shards.moments.move_to_host()
        assert train(program, optimizer, 1) == {True}
        program.save(tmp_path, optimizer)
        program = rc.compile(model, batch, memory_budget=1000)
        program.load(tmp_path, optimizer := rc.Muon(program))
        assert [train(program, optimizer, seed) for seed in (2, 3)] == [{True}] * 2
