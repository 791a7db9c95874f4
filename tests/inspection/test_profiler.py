from torch.profiler import ProfilerActivity, profile

import ruda_compile as rc
from tests.models import causal_model, token_batch


def lineage(event):
    return [] if event is None else [*lineage(event.cpu_parent), event.name]


def test_a_step_shows_under_the_models_module_names():
    model, batch = causal_model("llama"), token_batch(2, 8)
    program = rc.compile(model, batch)
    with profile(activities=[ProfilerActivity.CPU]) as recorded:
        program.step(batch)

    chains = [lineage(event) for event in recorded.events() if event.name.startswith(("model", "lm_head"))]
    # Merged projections are named "mlp.gate_proj+up_proj".
    assert {chain[-1].partition("+")[0] for chain in chains} <= dict(model.named_modules()).keys()
    for phase in ("ruda::forward", "ruda::backward"):
        # Both layers run one generated function, yet each has its own name.
        for layer in ("model.layers.0", "model.layers.1"):
            assert any(
                chain[0] == phase and layer in chain and chain[-1] == f"{layer}.mlp.down_proj"
                for chain in chains
            )
