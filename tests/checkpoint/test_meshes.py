"""Checkpoints and exports between meshes with split and copied shards."""

import io
import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file

import ruda_compile as rc
from tests.checkpoint.support import assert_identical, compiled, on_meta
from tests.checkpoint.test_checkpoints import FORMAT_1, OPTIMIZERS, Noisy, losses_of
from tests.models import causal_model, feature_batch

FUSED = {"pad_token_id": 0, "intermediate_size": 47, "num_hidden_layers": 1}


def run(kind, mesh, source, destination):
    model = causal_model(kind, **FUSED)
    model.model.embed_tokens.requires_grad_(False)
    program = compiled(model, mesh=mesh)
    optimizer = rc.AdamW(program, lr=0.01)
    if source is None:
        losses_of(program, optimizer, range(2))
    else:
        program.load(source, optimizer)
    program.save(destination, optimizer, frozen=False)
    moments = [
        own[key].full_tensor() for own in optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")
    ]
    return program.full_state_dict(), moments, losses_of(program, optimizer, range(2, 4))


@pytest.mark.parametrize(
    ("kind", "meshes"),
    [
        ("phi3", [rc.Mesh(1, tensor=2), rc.Mesh(1, replicas=2), rc.Mesh(1, tensor=2)]),
        pytest.param(
            "mixtral",
            [
                rc.Mesh(1, 2, tensor=2),
                rc.Mesh(1, 2, tensor=2),
                rc.Mesh(2, replicas=2),
                rc.Mesh(1, tensor=3),
                rc.Mesh(1, context=2, pipeline=2),
                rc.Mesh(1, 2, pipeline=2, schedule="1f1b"),
                rc.Mesh(2, tensor=2),
                rc.Mesh(1),
            ],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_checkpoint_moves_from_mesh_to_mesh(ranks, tmp_path, kind, meshes):
    folders = [None, *(tmp_path / str(at) for at in range(len(meshes)))]
    first, *others = (
        ranks.run(mesh.ranks, run, kind, mesh, *folders[at : at + 2])[-1] for at, mesh in enumerate(meshes)
    )
    for state, moments, losses in others:
        assert_identical([state, moments], first[:2])
        assert losses == pytest.approx(first[2], abs=1e-4)
    # Of two replicas only the first writes, and a split parameter reads as the manual says.
    manifest = json.loads((folders[1] / "manifest.json").read_text())
    name = next(name for name, entry in manifest["parameters"].items() if name.endswith("o_proj.weight"))
    files = [load_file(folders[1] / shard["file"]) for shard in manifest["shards"]]
    parts = [
        torch.cat(
            [
                files[own["shard"]][f"parameter/{name}"]
                for own in manifest["parameters"][name]["pieces"]
                if own["part"] == part
            ]
        )
        for part in range(2)
    ]
    assert manifest["parameters"][name]["split"] == {"dim": 1, "outer": 1, "blocks": [[2, 16]], "parts": 2}
    assert_identical(torch.cat([part.view(32, 16) for part in parts], 1), first[0][name])
    copied = next(folders[at + 1] for at, mesh in enumerate(meshes) if mesh.replicas > 1)
    assert not any(key.startswith("parameter/") for key in load_file(max(copied.glob("*.safetensors"))))


def open_format_1(mesh):
    program = rc.compile(Noisy(), feature_batch(3), mesh=mesh)
    optimizer = OPTIMIZERS["ours"](program)
    assert program.load(FORMAT_1, optimizer) == {"rows": 12}
    weight, counting = program.body[0].weight, torch.arange(35.0).view(7, 5)
    found = [weight, optimizer.state[weight]["exp_avg"], optimizer.state[weight]["exp_avg_sq"]]
    assert_identical([each.full_tensor() for each in found], [counting, counting + 100, counting + 200])
    return weight.to_local().numel()


def test_format_1_opens_on_the_new_axes(ranks):
    assert ranks.run(2, open_format_1, rc.Mesh(tensor=2)) == [15, 20]
    assert ranks.run(2, open_format_1, rc.Mesh(replicas=2)) == [35, 35]


def test_format_2_still_opens():
    """Mesh(data=2, tensor=2) wrote it, counting as in format 1. Never rewrite it."""
    program = rc.compile(Noisy(), feature_batch(3))
    optimizer = OPTIMIZERS["ours"](program)
    program.load(FORMAT_1.with_name("format_2"), optimizer)
    for shard in program.parameters():
        counting = torch.arange(shard.numel()).to(shard.dtype).view(shard.shape)
        assert_identical(shard.full_tensor(), counting)
        if shard in optimizer.state:
            assert_identical(optimizer.state[shard]["exp_avg_sq"].full_tensor(), counting + 200)
    assert program.body[0].weight in optimizer.state


def through_other_files(folder, mesh):
    model = causal_model("phi3", **FUSED)
    expected = dict(model.state_dict())
    compiled(model, mesh=mesh).save_pretrained(folder / "model")
    assert_identical(
        dict(transformers.AutoModelForCausalLM.from_pretrained(folder / "model").state_dict()), expected
    )
    program = compiled(on_meta(model), mesh=mesh, weights=folder / "model")
    assert_identical(program.full_state_dict(), expected)

    dcp.save(program.state_dict(), checkpoint_id=folder / "dcp")
    plain = {key: torch.zeros_like(value) for key, value in expected.items()}
    dcp.load(plain, checkpoint_id=folder / "dcp")
    assert_identical(plain, expected)

    with pytest.warns(UserWarning, match="only the shards"):
        torch.save(program.state_dict(), file := io.BytesIO())
    for load in (
        lambda: dcp.load(program.state_dict(), checkpoint_id=folder / "dcp"),
        lambda: program.load_state_dict(torch.load(io.BytesIO(file.getvalue()))),
    ):
        program.load_state_dict({key: torch.zeros_like(value) for key, value in expected.items()})
        load()
        assert_identical(program.full_state_dict(), expected)


@pytest.mark.parametrize(
    "mesh",
    [
        rc.Mesh(1, tensor=2),
        pytest.param(rc.Mesh(2, replicas=2, tensor=2), marks=pytest.mark.slow),
        pytest.param(rc.Mesh(1, context=2, pipeline=2), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_split_weights_pass_through_transformers_and_torchs_files(ranks, tmp_path, mesh):
    ranks.run(mesh.ranks, through_other_files, tmp_path, mesh)
