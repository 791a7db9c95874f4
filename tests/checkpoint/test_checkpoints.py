"""Checkpoints continue a run on any mesh, and a bad save or a bad file never costs the weights."""

import copy
import errno
import json
import os
import random
import shutil
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

import ruda_compile as rc
from ruda_compile.checkpoint import manifest
from ruda_compile.errors import CheckpointError
from tests.checkpoint.support import assert_identical, compiled
from tests.models import Regressor, causal_model, feature_batch, token_batch

FORMAT_1 = Path(__file__).with_name("format_1")


def own_rows(batch):
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    return {key: value.tensor_split(world)[rank] for key, value in batch.items()}


def losses_of(program, optimizer, steps):
    losses = []
    for step in steps:
        losses.append(program.step(own_rows(token_batch(4, 8, step))).global_mean().item())
        optimizer.step()
        optimizer.zero_grad()
    return losses


def moe_run(folder, expert, resume):
    model = causal_model("mixtral", tie_word_embeddings=True)
    program = compiled(model, mesh=rc.Mesh(expert=expert))
    optimizer = rc.AdamW(program, lr=1.0 if resume else 0.01)
    if resume:
        assert program.load(folder, optimizer) == {"rows": 8}
    else:
        losses_of(program, optimizer, range(2))
        program.save(folder, optimizer, {"rows": 8})
    return program.full_state_dict(), losses_of(program, optimizer, range(2, 5))


def test_a_run_continues_on_other_meshes(ranks, tmp_path):
    (state, losses), *_ = ranks.run(4, moe_run, tmp_path, 2, False)
    assert manifest.read_manifest(tmp_path).step == 2
    for other_state, other_losses in (
        ranks.run(3, moe_run, tmp_path, 3, True)[0],
        moe_run(tmp_path, 1, True),
    ):
        assert_identical(other_state, state)
        assert other_losses == pytest.approx(losses, abs=1e-4)


class Noisy(Regressor):
    """Dropout, a buffer that adds up the rows, and frozen parameters of other dtypes."""

    def __init__(self):
        super().__init__()
        self.codes = nn.Parameter(torch.arange(250, 255, dtype=torch.uint8), requires_grad=False)
        self.words = nn.Parameter(torch.tensor([[-(2**31)], [7], [2**31 - 1]]).int(), requires_grad=False)
        self.register_buffer("seen", torch.zeros(5))

    def forward(self, x, y):
        self.seen = self.seen + x.sum(0)
        return super().forward(nn.functional.dropout(x, 0.3, self.training), y)


OPTIMIZERS = {
    "ours": lambda program: rc.AdamW(program, lr=0.1),
    "adamw": lambda program: torch.optim.AdamW(program.parameters(), lr=0.1, amsgrad=True),
    "adafactor": lambda program: torch.optim.Adafactor(program.parameters(), lr=0.1),
    "sgd": lambda program: torch.optim.SGD(program.parameters(), lr=0.1, momentum=0.9),
}


def noisy(kind="ours"):
    program = rc.compile(Noisy(), feature_batch(2))
    return program, OPTIMIZERS[kind](program)


def noisy_steps(program, optimizer, count):
    found = []
    for _ in range(count):
        batch = own_rows(feature_batch(4, seed=random.randrange(100) + numpy.random.randint(100)))
        found.append(program.step(batch).global_mean().item())
        optimizer.step()
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] *= 0.9
    return found


def resume_exactly(folder, kind):
    program, optimizer = noisy(kind)
    noisy_steps(program, optimizer, 2)
    program.save(folder, optimizer, [dist.get_rank(), 2**70])
    unbroken = noisy_steps(program, optimizer, 3)
    resumed, optimizer = noisy(kind)
    for shard in resumed.parameters():
        shard.data.zero_()
    assert resumed.load(folder, optimizer) == [dist.get_rank(), 2**70]
    assert noisy_steps(resumed, optimizer, 3) == unbroken
    assert_identical(resumed.full_state_dict(), program.full_state_dict())


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_the_same_mesh_repeats_the_losses_exactly(ranks, tmp_path, kind):
    ranks.run(2, resume_exactly, tmp_path, kind)


def test_extra_keeps_the_types_of_a_schedulers_state(tmp_path):
    program, optimizer = noisy()
    extra = [torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5]).state_dict(), {1: (2, [3]), "1": None}]
    program.save(tmp_path, optimizer, extra)
    assert repr(program.load(tmp_path, optimizer)) == repr(extra)


def test_format_1_still_opens():
    """Two ranks wrote it with every weight and moment counting up from 0, 100 and 200. Never rewrite it."""
    program, optimizer = noisy()
    assert program.load(FORMAT_1, optimizer) == {"rows": 12}
    assert optimizer.param_groups[0]["lr"] == 0.25
    for name, shard in program.named_parameters():
        counting = torch.arange(shard.numel()).to(shard.dtype).view(shard.shape)
        assert_identical(shard.full_tensor(), counting)
        if shard.requires_grad and not name.startswith("unused"):
            state = optimizer.state[shard]
            moments = [state[key].full_tensor() for key in ("exp_avg", "exp_avg_sq")]
            assert_identical(moments, [counting + 100, counting + 200])
            assert state["step"] == 3
    assert_identical(program.seen, torch.full((5,), 0.5))
    assert torch.equal(torch.rand(3), torch.rand(3, generator=torch.Generator().manual_seed(7)))


def test_the_manifest_and_safetensors_are_enough_to_read_a_tensor():
    listing = json.loads((FORMAT_1 / "manifest.json").read_text())
    files = [load_file(FORMAT_1 / shard["file"]) for shard in listing["shards"]]
    entry = listing["parameters"]["body.0.weight"]
    pieces = [files[piece["shard"]]["parameter/body.0.weight"] for piece in entry["pieces"]]
    assert_identical(torch.cat(pieces).view(entry["shape"]), torch.arange(35.0).view(7, 5))


def snapshot(program, optimizer):
    return copy.deepcopy((program.state_dict(), optimizer.state_dict()["state"], torch.get_rng_state()))


def assert_refused(program, optimizer, folder, message):
    before = snapshot(program, optimizer)
    with pytest.raises(CheckpointError, match=message):
        program.load(folder, optimizer)
    assert_identical(snapshot(program, optimizer), before)


@pytest.fixture(scope="module")
def trained():
    program, optimizer = noisy()
    noisy_steps(program, optimizer, 1)
    return program, optimizer


def flip_last_bit(file):
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def edited(old, new):
    return lambda file: file.write_text(file.read_text().replace(old, new, 1))


def resealed(change):
    def edit(file):
        listing = manifest.read_manifest(file.parent)
        change(listing)
        manifest.commit(file.parent, listing)

    return edit


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("*00001-of*", flip_last_bit, "00001-of-00002.safetensors is damaged: its checksum"),
        ("*00001-of*", lambda file: os.truncate(file, 100), "00002.safetensors is damaged: it has 100 of"),
        ("*00000-of*", Path.unlink, "00000-of-00002.safetensors is missing"),
        ("*.json", Path.unlink, "There is no checkpoint"),
        ("*.json", lambda file: os.truncate(file, 100), "manifest.json is damaged"),
        ("*.json", lambda file: file.write_text("[" * 100_000), "manifest.json is damaged"),
        ("*.json", lambda file: torch.save({}, file), "manifest.json is damaged"),
        ("*.json", edited("0.25", "0.26"), "manifest.json is damaged: its checksum"),
        ("*.json", edited('"version": 1', '"version": 3'), "format version 3.*Upgrade"),
        ("*.json", resealed(lambda m: m.shards[1].update(file="../other")), "not a shard in its folder"),
        ("*.json", resealed(lambda m: m.parameters["codes"]["pieces"].pop()), "pieces of codes"),
        ("*.json", resealed(lambda m: m.parameters["codes"].update(dtype="F32")), "codes as torch.float32"),
        (
            "*.json",
            resealed(lambda m: m.parameters["words"].update(shape=[1, 3])),
            r"words has shape \[1, 3\]",
        ),
        ("*.json", resealed(lambda m: m.parameters.pop("gain")), "it has no parameter gain"),
        (
            "*.json",
            resealed(lambda m: m.buffers.update(more=m.buffers["seen"])),
            "this one has no buffer more",
        ),
        ("*.json", resealed(lambda m: m.optimizer.update({"class": "SGD"})), "optimizer is SGD"),
        ("*.json", resealed(lambda m: setattr(m, "optimizer", None)), "saved without an optimizer"),
    ],
)
def test_a_bad_checkpoint_is_refused_by_name_and_changes_nothing(trained, tmp_path, pattern, damage, message):
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    damage(next(tmp_path.glob(pattern)))
    assert_refused(*trained, tmp_path, message)


def faults_on_rank_1(folder, damaged):
    program, optimizer = noisy()
    noisy_steps(program, optimizer, 1)
    assert_refused(program, optimizer, damaged, r"rank 1: .*checksum is wrong")
    program.save(folder, optimizer)
    saved, files = snapshot(program, optimizer), sorted(os.listdir(folder))
    assert_refused(program, optimizer, [folder, FORMAT_1][dist.get_rank()], "different checkpoints")
    noisy_steps(program, optimizer, 1)

    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank():
            patch.setattr(os, "fsync", full)
        with pytest.raises(CheckpointError, match=r"rank 1: Cannot write .*No space left"):
            program.save(folder, optimizer)
    with pytest.raises(CheckpointError, match="same folder"):
        program.save(damaged.with_name(f"own {dist.get_rank()}"))
    assert sorted(os.listdir(folder)) == files
    program.load(folder, optimizer)
    assert_identical(snapshot(program, optimizer), saved)


def test_a_fault_on_one_rank_stops_all_and_keeps_the_last_checkpoint(ranks, tmp_path):
    flip_last_bit(next(shutil.copytree(FORMAT_1, tmp_path / "damaged").glob("*00001-of*")))
    ranks.run(2, faults_on_rank_1, tmp_path / "run", tmp_path / "damaged")


def test_a_kill_at_any_point_of_a_save_leaves_a_whole_checkpoint(tmp_path, monkeypatch):
    """A kill leaves the folder as it is at that moment, so this copies it around every lasting change."""
    (program, optimizer), folder, moments = noisy(), tmp_path / "run", []

    def copying(operation):
        def run(*args):
            moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))
            operation(*args)
            moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))

        return run

    program.save(folder, optimizer, "old")
    states = {"old": program.full_state_dict()}
    noisy_steps(program, optimizer, 1)
    states["new"] = program.full_state_dict()
    with monkeypatch.context() as patch:
        for name in ("fsync", "replace", "unlink"):
            patch.setattr(os, name, copying(getattr(os, name)))
        program.save(folder, optimizer, "new")
    found = []
    for moment in moments:
        found.append(program.load(moment, optimizer))
        assert_identical(program.full_state_dict(), states[found[-1]])
        program.save(moment)
        assert len(os.listdir(moment)) == 2
    assert found == sorted(found, reverse=True)
    assert set(found) == {"old", "new"}


def test_what_cannot_be_saved_is_refused_before_anything_is_written(trained, tmp_path):
    program, _ = trained
    (tmp_path / "thesis.txt").write_text("mine")
    with pytest.raises(CheckpointError, match=r"did not write, such as thesis\.txt"):
        program.save(tmp_path)
    with pytest.raises(CheckpointError, match="extra cannot be written as JSON"):
        program.save(tmp_path / "new", extra=torch.ones(1))
    with pytest.raises(CheckpointError, match="not this program's"):
        program.save(tmp_path / "new", torch.optim.SGD(Regressor().parameters()))
    assert os.listdir(tmp_path) == ["thesis.txt"]


def partly_frozen(change=None):
    torch.manual_seed(0)
    model = Regressor()
    frozen = model.body[0].weight.requires_grad_(False)
    if change:
        change(frozen.view(-1))
    program = rc.compile(model, feature_batch(4))
    return program, rc.AdamW(program, lr=0.1)


def save_without_frozen(folder):
    program, optimizer = partly_frozen()
    program.step(own_rows(feature_batch(4)))
    optimizer.step()
    program.save(folder, optimizer, frozen=False)
    return program.full_state_dict()


def test_frozen_weights_can_be_left_out_and_must_then_be_the_same_on_any_mesh(ranks, tmp_path):
    expected = ranks.run(2, save_without_frozen, tmp_path)[0]

    program, optimizer = partly_frozen()
    program.load(tmp_path, optimizer)
    assert_identical(program.full_state_dict(), expected)
    name = "body.0.weight"
    assert not any(key.endswith(name) for file in tmp_path.glob("*.safetensors") for key in load_file(file))
    for change in (lambda flat: flat[-1].mul_(1 + 2**-22), lambda flat: flat.copy_(flat.flip(0))):
        assert_refused(*partly_frozen(change), tmp_path, f"another base: {name} differs")
