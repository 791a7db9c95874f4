"""Callers' objectives, sequence losses, and losses that depend on the whole window."""

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.nn import functional

import ruda_compile as rc
from examples.distillation import StudentAndTeacher, distillation
from examples.dpo import BETA, PolicyAndReference
from tests.models import VOCABULARY, Regressor, causal_model, feature_batch, joined, token_batch
from tests.objectives.support import assert_matches, boundaries, on_meshes, own_share, random_tokens, run_on

SHAPES = [(2, 9, "right"), (1, 14, None), (3, 5, "left")]


def token_batches():
    return [token_batch(rows, length, rows, padding) for rows, length, padding in SHAPES]


def prefer(kind, mesh, axis=None):
    models = PolicyAndReference(causal_model(kind))
    with torch.no_grad():
        models.policy.lm_head.weight.mul_(1.3)
    batches = [
        {
            f"{side}_{key}": token_batch(rows, length, length)[source]
            for side, length in lengths.items()
            for key, source in (("ids", "input_ids"), ("labels", "labels"))
        }
        for rows, lengths in ((2, {"chosen": 6, "rejected": 9}), (3, {"chosen": 8, "rejected": 5}))
    ]

    def likelihood(model, batch, side):
        labels = batch[f"{side}_labels"][:, 1:]
        chances = model(batch[f"{side}_ids"]).logits[:, :-1].log_softmax(-1)
        return (chances.gather(2, labels.clamp(min=0)[..., None])[..., 0] * (labels != -100)).sum(1)

    def margin(model):
        return torch.cat(
            [likelihood(model, own, "chosen") - likelihood(model, own, "rejected") for own in batches]
        )

    program = rc.compile(
        models,
        batches[0],
        mesh=rc.Mesh(*mesh, **{axis or "replicas": 1 + bool(axis)}),
        objective=rc.DPO(BETA),
    )
    loss = program.step(own_share(batches))
    assert loss.global_count == 5
    expected = -functional.logsigmoid(BETA * (margin(models.policy) - margin(models.reference))).mean()
    assert_matches(program, loss, models, expected)


@pytest.mark.parametrize(("kind", "mesh"), on_meshes(("llama", (2, 1), True), ("qwen3_moe", (2, 2), False)))
def test_dpo_is_counted_by_pair(ranks, kind, mesh):
    run_on(ranks, prefer, kind, mesh)


@pytest.mark.slow
@pytest.mark.parametrize("axis", ["tensor", "context", "pipeline"])
def test_dpo_is_exact_on_the_model_parallel_axes(ranks, axis):
    ranks.run(2, prefer, "llama", (1, 1), axis)


def distil(mesh):
    models, batches = StudentAndTeacher(causal_model("llama"), causal_model("qwen3")), token_batches()
    program = rc.compile(models, batches[0], mesh=rc.Mesh(*mesh), objective=distillation)
    loss, whole = program.step(own_share(batches)), joined(batches)
    visible = whole["attention_mask"].bool()
    student, teacher = models.student(**whole), models.teacher(**whole)
    own, wanted = ((part.logits[visible] / 2).log_softmax(-1) for part in (student, teacher))
    soft = 4 * functional.kl_div(own, wanted, reduction="batchmean", log_target=True)
    counts = {"labels": int((whole["labels"][:, 1:] != -100).sum()), "teacher": int(visible.sum())}
    assert {name: term.global_count for name, term in loss.terms.items()} == counts
    assert loss.global_count == counts["labels"]
    torch.testing.assert_close(loss.terms["teacher"].global_mean(), soft.detach())
    assert_matches(program, loss, models, student.loss + soft)


@pytest.mark.slow
def test_each_term_has_its_own_count(ranks):
    run_on(ranks, distil, (3, 1))


def by_confidence(model, batch):
    """Both the weights and the count come from the forward."""
    predicted = model.predict(batch["x"])
    errors, valid = (predicted - batch["y"]).square(), predicted > 0
    weights = torch.where(valid, predicted.detach().sigmoid(), 0)
    return {
        "weighted": rc.LossTerms(errors * weights, weights, valid),
        "counted": rc.LossTerms(torch.where(~valid, errors, 0), valid=~valid),
        "root": errors.mean().sqrt()
        + (predicted.mean(0) * batch["y"].sum(0)).square().sum() / batch["y"].shape[0],
    }


def complete_late(mesh):
    model, batches = Regressor(), [feature_batch(rows, rows) for rows in (4, 1, 7, 2, 3)]
    program = rc.compile(model, batches[0], objective=by_confidence)
    for window in (batches, batches[:2]):
        whole = joined(window)
        terms = by_confidence(model, whole)
        weighted, counted = terms["weighted"], terms["counted"]
        loss = program.step(own_share(window))
        assert (loss.global_count, loss.terms["counted"].global_count) == (
            int(weighted.valid.sum()),
            int(counted.valid.sum()),
        )
        torch.testing.assert_close(loss.global_weight, weighted.normalizers.sum())
        expected = (
            weighted.values.sum() / weighted.normalizers.sum() + counted.values.sum() / counted.valid.sum()
        )
        assert_matches(program, loss, model, expected + terms["root"])
    assert list(program.step([]).terms) == ["weighted", "counted", "root"]


def test_denominators_from_the_forward_and_functions_of_sums_are_exact(ranks):
    run_on(ranks, complete_late, (3, 1))


def balance(kind, mesh):
    model = causal_model(kind, output_router_logits=True, router_aux_loss_coef=0.5)
    batches = token_batches()
    program = rc.compile(model, batches[0], mesh=rc.Mesh(*mesh))
    rows = [
        {key: value[at : at + 1] for key, value in batch.items()}
        for batch in batches
        for at in range(len(batch["labels"]))
    ]
    for window in (batches, rows):
        loss = program.step(own_share(window))
        assert loss.global_count == int((joined(batches)["labels"][:, 1:] != -100).sum())
        assert_matches(program, loss, model, model(**joined(batches)).loss)
    assert program.source()["program.py"].count("_decoder_layer_forward(\n") == 1

    unmasked = [
        {"input_ids": tokens, "labels": tokens}
        for tokens in (random_tokens(6, rank) for rank in range(dist.get_world_size()))
    ]
    loss = program(unmasked[dist.get_rank()])
    loss.mean().backward()
    assert_matches(program, loss, model, model(**joined(unmasked)).loss)


@pytest.mark.parametrize(("kind", "mesh"), on_meshes(("qwen3_moe", (2, 2), True), ("mixtral", (3, 1), False)))
def test_transformers_balancing_loss_is_the_same_for_any_split(ranks, kind, mesh):
    run_on(ranks, balance, kind, mesh)


def test_per_round_statistics_skip_the_extra_pass():
    model, batches = Regressor(), [feature_batch(rows, rows) for rows in (4, 2)]

    def root(model, batch):
        return model(**batch).sqrt()

    program = rc.compile(model, batches[0], objective=root, statistics="round")
    assert_matches(
        program, program.step(batches), model, (root(model, batches[0]) + root(model, batches[1])) / 2
    )


def test_the_extra_pass_repeats_dropout_and_counts_buffers_once():
    class Noisy(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = torch.nn.Parameter(torch.tensor(2.0))
            self.register_buffer("steps", torch.tensor(0))
            self.register_buffer("calls", torch.tensor(0))

        def forward(self, x):
            self.steps += 1
            self.calls += 1
            return (functional.dropout(x, 0.5) * self.gain * self.steps).mean().square()

    program = rc.compile(Noisy(), {"x": torch.ones(4, 5)})
    loss = program.step([{"x": torch.ones(rows, 5)} for rows in (4, 3, 6)])
    # The loss is c * gain^2 only if both passes saw the same values.
    torch.testing.assert_close(program.full_gradients()["gain"], loss.global_mean())
    assert (program.steps, program.calls) == (1, 1)


def classify(mesh):
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=VOCABULARY,
        hidden_size=16,
        intermediate_size=22,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_labels=3,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
        initializer_range=0.3,
    )
    model = transformers.BertForSequenceClassification(
        config
    ).double()  # the key bias has only rounding for a gradient
    texts, labels = [random_tokens(length, length) for length in (4, 0, 9, 2)], torch.tensor([2, 1, 0, 1])
    present = [0, 2, 3]
    rows = {
        "input_ids": torch.cat([functional.pad(text, (0, 9 - text.shape[1])) for text in texts]),
        "labels": labels,
    }
    rows |= {"attention_mask": (rows["input_ids"] != 0).long(), "token_type_ids": rows["input_ids"] % 2}
    row = {"input_ids": torch.cat(texts, 1), "labels": labels, "cu_seqlens": boundaries(texts)}
    row["token_type_ids"] = row["input_ids"] % 2

    def highest_state(model, batch):
        hidden = model.bert(
            batch["input_ids"], batch["attention_mask"], batch["token_type_ids"]
        ).last_hidden_state
        pooled, counts = rc.pool(hidden, batch["attention_mask"], "max")
        losses = functional.cross_entropy(model.classifier(pooled), batch["labels"], reduction="none")
        return rc.LossTerms(torch.where(counts > 0, losses, 0), valid=counts > 0)

    def alone(text, objective):
        states = model.bert(text, token_type_ids=text % 2)
        return model.classifier(
            states.last_hidden_state.amax(1) if objective is highest_state else states.pooler_output
        )

    for objective in (rc.SequenceClassification(), highest_state):
        program = rc.compile(model, rows, objective=objective)
        loss = program.step(own_share([rows, row]))
        assert loss.global_count == 6
        logits = torch.cat([alone(texts[at], objective) for at in present])
        assert_matches(program, loss, model, functional.cross_entropy(logits, labels[present]))


def test_sequences_are_counted_once_padded_or_packed(ranks):
    run_on(ranks, classify, (2, 1))


@pytest.mark.parametrize(
    ("kind", "expected"), [("mean", [2, 5, 0]), ("max", [3, 6, 0]), ("first", [1, 6, 0]), ("last", [3, 4, 0])]
)
def test_pooling_reads_only_visible_tokens(kind, expected):
    nan = float("nan")
    hidden = torch.tensor([[1, 3, nan], [float("inf"), 6, 4], [nan, nan, nan]])[..., None].requires_grad_()
    pooled, counts = rc.pool(hidden, hidden[..., 0].isfinite(), kind)
    assert (pooled[:, 0].tolist(), counts.tolist()) == (expected, [2, 2, 0])
    assert torch.autograd.grad(pooled.sum(), hidden)[0].isfinite().all()


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        (lambda model, batch: rc.LossTerms(model(**batch)), "already reduced"),
        (lambda model, batch: rc.LossTerms(model.predict(batch["x"]), valid=batch["y"]), "must be a boolean"),
        (lambda model, batch: rc.LossTerms(model.predict(batch["x"]), batch["y"][:, 0]), "one shape"),
        (lambda model, batch: None, "objective returned no loss"),
        (rc.CausalLM, "Give an instance"),
    ],
)
def test_what_cannot_be_completed_is_refused_by_name(objective, message):
    with pytest.raises(rc.RudaError, match=message):
        rc.compile(Regressor(), feature_batch(4), objective=objective)


def test_loss_weights_that_nothing_reads_are_refused():
    with pytest.raises(rc.RudaError, match="no mean cross-entropy"):
        rc.compile(Regressor(), {**feature_batch(4), "loss_weights": torch.ones(4)})
