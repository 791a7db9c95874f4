"""The public interface in one process."""

import gc
import re
import weakref

import pytest
import torch
from torch.profiler import profile

import ruda_compile as rc
from ruda_compile.errors import MeshError, UnsupportedError
from tests.eager import assert_as_close_as_eager_bf16, assert_matches_eager, assert_same_gradients, eager_step
from tests.models import DENSE, MOE, Regressor, causal_model, feature_batch, token_batch


@pytest.fixture(scope="module")
def llama():
    model = causal_model("llama")
    return model, rc.compile(model, token_batch(1, 8))


def test_one_compile_serves_every_batch_size_and_length(llama):
    model, program = llama
    source = program.source()
    for rows, length, padding in [
        (1, 2, None),
        (5, 33, "left"),
        (4, 4, "right"),
        (8, 8, None),
        (2, 32, "right"),
    ]:
        batch = token_batch(rows, length, seed=1, padding=padding)
        batch["labels"][0, -1] = 3
        program.zero_grad()
        assert_matches_eager(program, program.step(batch), model, [batch])
    assert program.step(token_batch(3, 1)).global_count == 0
    assert program.source() == source


def test_labels_at_padding_count_as_in_eager(llama):
    model, program = llama
    batch = token_batch(3, 9, padding="right")
    batch["labels"] = batch["input_ids"]
    program.zero_grad()
    assert_matches_eager(program, program.step(batch), model, [batch])


def test_steps_add_to_existing_gradients_and_backward_scales_them(llama):
    model, program = llama
    program.zero_grad()
    program.step(token_batch(2, 8))
    (3 * program(token_batch(2, 8)).mean()).backward()
    _, expected = eager_step(model, [token_batch(2, 8)])
    assert_same_gradients(program.full_gradients(), {name: 4 * value for name, value in expected.items()})


def test_a_second_backward_is_refused(llama):
    mean = llama[1](token_batch(2, 8)).mean()
    mean.backward(retain_graph=True)
    with pytest.raises(rc.RudaError, match="differentiated already"):
        mean.backward()


def test_the_graph_can_be_read_after_any_pass(llama):
    _, program = llama

    def operators(after):
        return {str(node.target) for node in program.graph(after).nodes}

    assert "ruda.cross_entropy" in operators("capture") - operators("linear_cross_entropy")
    assert {"ruda.gather", "ruda.reduce_scatter"} <= operators("shard") - operators("recompute")
    assert "aten.rsqrt.default" in operators("schedule") - operators(None)
    with pytest.raises(rc.RudaError, match=r"no pass 'fusion'\. The passes are capture, loss"):
        program.graph("fusion")


def test_the_source_is_the_program_and_its_kernels(llama):
    source = llama[1].source()
    assert "def llama_decoder_layer_backward(" in source["program.py"]
    assert all(f"kernels.{name}(" in source["program.py"] for name in llama[1].report().kernels)
    assert all(f"{name}.cpp" in source for name in llama[1].report().kernels)


@pytest.mark.parametrize("kind", [*DENSE, *MOE])
def test_no_pointwise_norm_or_loss_operator_runs_in_aten(kind):
    dropout = {"attention_dropout": 0.1} if kind != "gpt2" else {"resid_pdrop": 0.1, "attn_pdrop": 0.1}
    program = rc.compile(causal_model(kind, **dropout), token_batch(2, 8))
    assert program.report().aten_operators == {}
    with profile(record_shapes=True) as recorded:
        program.step(token_batch(3, 9, padding="right"))
    arithmetic = re.compile(r"add(?!mm)|mul|div|pow|exp$|tanh|silu|gelu|mean|softmax|norm|loss|where|sqrt")
    large = [
        event
        for event in recorded.events()
        if any(torch.Size(shape).numel() > 27 for shape in event.input_shapes)
    ]
    assert not {event.name for event in large if arithmetic.search(event.name)}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("qwen2", {}),
        ("llama", {"attn_implementation": "eager"}),
        ("mistral", {"sliding_window": 3}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("gemma2", {"head_dim": 8, "sliding_window": 4}),
        ("gpt_oss", {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4}),
    ],
)
def test_other_configurations_match_eager(kind, options):
    model, batch = causal_model(kind, **options), token_batch(3, 9, padding="right")
    model.gradient_checkpointing_enable()
    program = rc.compile(model, token_batch(2, 8))
    assert_matches_eager(program, program.step(batch), model, [batch])


def test_a_batch_without_a_mask_or_with_its_own_positions():
    model, batch = causal_model("llama"), token_batch(3, 9, padding="left")
    bare = {"input_ids": batch["input_ids"], "labels": batch["labels"]}
    program = rc.compile(model, bare)
    positions = (batch["attention_mask"].cumsum(1) - 1).masked_fill(batch["attention_mask"] == 0, 1)
    for given in (bare, {**batch, "position_ids": positions}):
        program.zero_grad()
        assert_matches_eager(program, program.step(given), model, [given])


@pytest.mark.parametrize(
    ("model_dtype", "loss_dtype"), [(torch.float64, torch.float32), (torch.float32, torch.float64)]
)
def test_a_loss_may_have_another_dtype_than_its_model(model_dtype, loss_dtype):
    def objective(model, batch):
        return (model.predict(batch["x"]) - batch["y"]).to(loss_dtype).square().mean()

    model, batch = (
        Regressor().to(model_dtype),
        {key: own.to(model_dtype) for key, own in feature_batch(4).items()},
    )
    program = rc.compile(model, batch, objective=objective)
    objective(model, batch).backward()
    for run in (lambda: program.step(batch), lambda: program(batch).mean().backward()):
        run()
        torch.testing.assert_close(
            program.full_gradients(),
            {name: own.grad for name, own in model.named_parameters()},
            rtol=1e-4,
            atol=1e-6,
        )
        program.zero_grad()


def test_a_float64_language_model_whose_loss_is_float32_matches_eager():
    model, batch = causal_model("gpt2", n_layer=1).double(), token_batch(2, 7)
    program = rc.compile(model, batch)
    program.step(batch)
    model(**batch).loss.backward()
    expected = {name: own.grad for name, own in model.named_parameters()}
    torch.testing.assert_close(program.full_gradients(), expected, rtol=1e-4, atol=1e-6)


def test_float64_stays_float64():
    model = Regressor().double()
    batch = {key: value.double() for key, value in feature_batch(4).items()}
    program = rc.compile(model, batch)
    assert program.step(batch).global_mean().dtype == torch.float64
    assert_same_gradients(program.full_gradients(), eager_step(model, [batch])[1], tolerance=1e-12)


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "plain"])
def test_bf16_is_as_close_to_fp32_as_eager_bf16_and_keeps_fp32_state(kind):
    every_expert = {"num_experts_per_tok": 6} if kind == "qwen3_moe" else {}
    model = Regressor() if kind == "plain" else causal_model(kind, **every_expert)
    batch = feature_batch(9) if kind == "plain" else token_batch(3, 9)
    program = rc.compile(model, batch, precision="bf16")
    assert_as_close_as_eager_bf16(program, model, batch)


def test_dropout_keeps_the_mean_and_the_backward_sees_the_same_mask():
    class Dropping(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(12000))

        def forward(self, x):
            return torch.nn.functional.dropout(x * self.weight, 0.75, self.training).sum()

    program = rc.compile(Dropping(), {"x": torch.ones(1, 12000)})
    torch.manual_seed(0)
    total = program.step({"x": torch.ones(1, 12000)}).global_mean()
    gradient = program.full_gradients()["weight"]
    assert gradient.unique().tolist() == [0, 4]
    assert gradient.sum() == total
    assert total == pytest.approx(12000, rel=0.05)


def test_parameters_with_one_gradient_do_not_share_its_memory():
    class Twins(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = (torch.nn.Parameter(torch.ones(5)) for _ in range(2))

        def forward(self, x, y):
            return (x * (self.first + self.second)).mean()

    model, window = Twins(), [feature_batch(2), feature_batch(3, seed=1)]
    program = rc.compile(model, window[0])
    assert_matches_eager(program, program.step(window), model, window)


def test_freezing_a_shard_after_compiling_takes_effect():
    model = Regressor()
    program = rc.compile(model, feature_batch(2))
    for owner in (model, program):
        owner.get_parameter("body.0.weight").requires_grad_(False)
    assert_matches_eager(program, program.step(feature_batch(3)), model, [feature_batch(3)])


def test_the_program_does_not_keep_the_model_alive():
    model = Regressor()
    weight = weakref.ref(model.gain)
    program = rc.compile(model, feature_batch(2))
    del model
    gc.collect()
    assert weight() is None
    assert program.step(feature_batch(2)).global_count == 6


def test_adamw_follows_a_schedule_and_restores_its_state():
    model = Regressor()
    program = rc.compile(model, feature_batch(2))
    optimizers = [
        rc.AdamW(program, lr=0.1, weight_decay=0.3),
        torch.optim.AdamW(model.parameters(), 0.1, weight_decay=0.3),
    ]
    schedules = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) for optimizer in optimizers]
    for step in range(3):
        program.zero_grad()
        assert_matches_eager(program, program.step(feature_batch(4, step)), model, [feature_batch(4, step)])
        for part in (*optimizers, *schedules):
            part.step()
        optimizers[0].load_state_dict(optimizers[0].state_dict())
    torch.testing.assert_close(program.full_state_dict(), dict(model.state_dict()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"statistics": "step"}, "no statistics='step'"),
        ({"target": "tpu"}, "no target 'tpu'"),
        ({"precision": "fp8"}, "no precision 'fp8'"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(options, message):
    with pytest.raises(UnsupportedError, match=message):
        rc.compile(causal_model("mixtral"), token_batch(1, 8), **options)


def test_a_mesh_must_match_the_ranks():
    with pytest.raises(MeshError, match=r"needs 2 ranks, but 1 is running\. Start 2 ranks"):
        rc.compile(Regressor(), feature_batch(2), mesh=rc.Mesh(data=2))
    with pytest.raises(MeshError, match=r"Mesh\(expert=0\)"):
        rc.Mesh(expert=0)
