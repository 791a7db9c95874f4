"""torch's optimizers and utilities on a program's parameters give the one-process result, or raise."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

import ruda_compile as rc
from tests.eager import assert_same_gradients, eager_step
from tests.models import causal_model, token_batch
from tests.program.habits.support import (
    Small,
    assert_same_step,
    assert_same_weights,
    compiled,
    gradients,
    own,
    rank,
    rows,
)


def decay_groups(model):
    matrices = [each for each in model.parameters() if each.ndim >= 2]
    others = [each for each in model.parameters() if each.ndim < 2]
    return [{"params": matrices, "weight_decay": 0.3}, {"params": others, "weight_decay": 0.0, "lr": 0.02}]


OPTIMIZERS = {
    "sgd": lambda model: optim.SGD(model.parameters(), 0.1, momentum=0.9, nesterov=True),
    "adamw groups": lambda model: optim.AdamW(decay_groups(model), 0.05),
    "adamw foreach": lambda model: optim.AdamW(model.parameters(), 0.05, amsgrad=True, foreach=True),
    "adamw fused": lambda model: optim.AdamW(model.parameters(), 0.05, fused=True),
    "adafactor": lambda model: optim.Adafactor(model.parameters(), 0.05),
    "adafactor foreach": lambda model: optim.Adafactor(model.parameters(), 0.05, foreach=True),
    "muon": lambda model: optim.Muon([each for each in model.parameters() if each.ndim == 2], 0.05),
    **{
        kind.__name__: lambda model, kind=kind: kind(model.parameters())
        for kind in map(
            vars(optim).get, ["Adagrad", "Adadelta", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop"]
        )
    },
}


def optimize(name):
    program, eager = compiled(Small())
    ours, theirs = OPTIMIZERS[name](program), OPTIMIZERS[name](eager)
    for _ in range(3):
        assert_same_step(program, eager)
        ours.step()
        theirs.step()
    assert_same_weights(program, eager)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_of_torch_makes_the_update_of_one_process(ranks, name):
    ranks.run(2, optimize, name)


def optimize_with_a_closure():
    program, eager = compiled(Small())
    ours, theirs = (optim.LBFGS(each.parameters(), 0.5, max_iter=3) for each in (program, eager))

    def our_loss():
        ours.zero_grad()
        return program.step(own(rows())).global_mean()

    def their_loss():
        return eager_step(eager, [rows()])[0]

    ours.step(our_loss)
    theirs.step(their_loss)
    assert_same_weights(program, eager)


def test_lbfgs_makes_the_update_of_one_process(ranks):
    ranks.run(2, optimize_with_a_closure)


def fused_groups():
    program, eager = compiled(Small())
    ours, theirs = rc.AdamW(decay_groups(program), 0.05), optim.AdamW(decay_groups(eager), 0.05)
    schedules = [optim.lr_scheduler.OneCycleLR(each, [0.1, 0.01], total_steps=5) for each in (ours, theirs)]
    for _ in range(4):
        assert_same_step(program, eager)
        for each in (ours, theirs, *schedules):
            each.step()
    assert_same_weights(program, eager)


def test_the_fused_adamw_takes_groups(ranks):
    ranks.run(2, fused_groups)


def _centre(model):
    for each in model.parameters():
        each.grad -= each.grad.mean(dim=-1, keepdim=True)


def _scale_by_hand(model):
    norm = torch.stack([each.grad.norm() for each in model.parameters()]).norm().item()
    for each in model.parameters():
        each.grad.data.div_(norm)


def _zero_a_row(model):
    model.first.weight.grad[3] = 0


UTILITIES = {
    "clip_grad_norm_": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.1),
    "largest entry": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.01, "inf"),
    "one by one": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.1, 1, foreach=False),
    "clip_grad_value_": lambda model: nn.utils.clip_grad_value_(model.parameters(), 0.02),
    "parameters_to_vector": lambda model: nn.utils.parameters_to_vector(model.parameters()).detach(),
    "count": lambda model: sum(each.numel() for each in model.parameters()),
    "statistics": lambda model: [model.last.weight.std().item(), model.last.weight.grad.abs().max().item()],
    "centre": _centre,
    "by hand": _scale_by_hand,
    "a row": _zero_a_row,
}


def apply_utility(name):
    program, eager = compiled(Small())
    assert_same_step(program, eager)
    torch.testing.assert_close(UTILITIES[name](program), UTILITIES[name](eager))
    assert_same_gradients(program.full_gradients(), gradients(eager))


@pytest.mark.parametrize("name", UTILITIES)
def test_a_utility_gives_the_result_of_one_process(ranks, name):
    ranks.run(2, apply_utility, name)


def write_weights():
    program, eager = compiled(Small())
    averages = [copy.deepcopy(eager) for _ in range(2)]
    for model, average in zip((program, eager), averages, strict=True):
        torch.manual_seed(1)
        nn.init.xavier_uniform_(model.first.weight)
        nn.init.zeros_(model.last.bias)
        model.last.weight.data = model.last.weight.data * 2
        with torch.no_grad():
            for mean, latest in zip(average.parameters(), model.parameters(), strict=True):
                mean.lerp_(latest, 0.25)
    assert_same_step(program, eager)
    torch.testing.assert_close(*(each.state_dict() for each in averages))
    with pytest.raises(rc.RudaError, match="different values"), torch.no_grad():
        program.last.bias.copy_(torch.full((3,), float(rank())))


def test_weights_can_be_written_and_averaged(ranks):
    ranks.run(2, write_weights)


def clip_experts():
    model, batches = causal_model("qwen3_moe"), [token_batch(2, 6), token_batch(3, 6, seed=1)]
    program = rc.compile(model, batches[0], mesh=rc.Mesh(data=1, expert=2))
    assert [each.shape for each in program.parameters()] == [each.shape for each in model.parameters()]
    assert list(program.state_dict()) == list(model.state_dict())
    program.step(batches[rank()])
    eager_step(model, batches)
    torch.testing.assert_close(
        *(nn.utils.clip_grad_norm_(each.parameters(), 0.1) for each in (program, model))
    )
    for each in (program, model):
        optim.Adafactor(each.parameters(), 0.01, eps=(1e-3, 1e-3)).step()
    assert_same_weights(program, model)


def test_experts_have_their_true_shapes_too(ranks):
    ranks.run(2, clip_experts)


def state_dicts(folder):
    import torch.distributed.checkpoint as checkpoint

    program, eager = compiled(Small())
    assert all(isinstance(each, rc.ShardedTensor) for each in program.state_dict().values())
    with pytest.warns(UserWarning, match="only the shards of rank"):
        torch.save(program.state_dict(), file := io.BytesIO())
    files = [None, None]
    dist.all_gather_object(files, file.getvalue())
    checkpoint.save(program.state_dict(), checkpoint_id=folder)

    def spoil():
        program.load_state_dict({name: value + 1 for name, value in eager.state_dict().items()})
        assert not torch.equal(program.last.bias.full_tensor(), eager.last.bias)

    spoil()
    with pytest.raises(rc.RudaError, match="that rank 0 of 2 saved"):
        program.load_state_dict(torch.load(io.BytesIO(files[0])))
    program.load_state_dict(torch.load(io.BytesIO(files[rank()])))
    assert_same_weights(program, eager)
    spoil()
    checkpoint.load(program.state_dict(), checkpoint_id=folder)
    assert_same_weights(program, eager)


def test_a_state_dict_loads_whole_or_not_at_all(ranks, tmp_path):
    ranks.run(2, state_dicts, tmp_path)


def refusals():
    model = Small()
    forgotten = optim.SGD(model.parameters(), 0.1)
    program, eager = compiled(model)
    assert_same_step(program, eager)
    attempts = {
        r"Make it from program.parameters\(\)": forgotten.step,
        "DistributedDataParallel": lambda: nn.parallel.DistributedDataParallel(program),
        "sharded": lambda: nn.parallel.DistributedDataParallel(nn.Sequential(program))(own(rows())),
        "remove this call": lambda: dist.all_reduce(program.last.bias.grad),
        "copied or pickled": lambda: copy.deepcopy(program),
        "program.save": lambda: pickle.dumps(program),
        "dtype and device": program.half,
        "no parameter of a compiled program": lambda: rc.AdamW(model),
    }
    for message, attempt in attempts.items():
        with pytest.raises((rc.RudaError, RuntimeError), match=message):
            attempt()
    assert program.to("cpu").float() is program
    assert_same_step(program, eager)


def test_an_optimizer_on_the_model_raises_although_it_has_old_gradients():
    model = Small()
    forgotten = optim.SGD(model.parameters(), 0.1)
    model(**rows()).backward()
    forgotten.zero_grad(set_to_none=False)
    program = rc.compile(model, rows())
    program.step(rows())
    with pytest.raises(rc.RudaError, match="nothing would learn"):
        forgotten.step()


def test_what_would_mix_shards_up_raises(ranks):
    ranks.run(2, refusals)
