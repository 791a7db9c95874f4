"""Operators that the compiler has no kernel for run in ATen, split over the ranks by samples."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import ruda_compile as rc
from ruda_compile.inspection.comparison import compare, eager_outcome
from ruda_compile.inspection.in_process import InProcess


@torch.library.custom_op("ruda_tests::cubed", mutates_args=())
def cubed(x: torch.Tensor, scale: float) -> torch.Tensor:
    return torch.from_numpy(x.detach().numpy() ** 3 * scale)


cubed.register_fake(lambda x, scale: torch.empty_like(x))
cubed.register_autograd(
    lambda ctx, gradient: (3 * ctx.scale * ctx.x**2 * gradient, None),
    setup_context=lambda ctx, inputs, output: vars(ctx).update(x=inputs[0], scale=inputs[1]),
)


@torch.library.custom_op("ruda_tests::scaled", mutates_args=())
def scaled(xs: list[torch.Tensor], *, by: float) -> list[torch.Tensor]:
    return [x * by for x in xs]


scaled.register_fake(lambda xs, *, by: [torch.empty_like(x) for x in xs])
scaled.register_autograd(
    lambda ctx, gradients: scaled(gradients, by=ctx.by),
    setup_context=lambda ctx, inputs, keyword_only_inputs, output: vars(ctx).update(keyword_only_inputs),
)


def square(h):
    return h[:, :4] @ h[:, :4].mT + torch.eye(4)


def image(h):
    return h.unflatten(-1, (2, 4)).transpose(1, 2)


def ctc(h, ids, reduction, **options):
    targets, steps = ids[:, :3] % 7 + 1, ids[:, 0] % 2 + h.shape[1] - 1
    scores = h.log_softmax(-1).transpose(0, 1)
    return functional.ctc_loss(scores, targets, steps, ids[:, 1] % 4, reduction=reduction, **options)


CASES = {
    "custom": lambda m, h, ids: cubed(h, 0.5),
    "custom_lists": lambda m, h, ids: torch.mul(*scaled([h, h.sin()], by=0.5)),
    "solve": lambda m, h, ids: torch.linalg.solve(square(h), h[:, :4]),
    "solve_vector": lambda m, h, ids: torch.linalg.solve(square(h), h[:, 0, :4]),
    "cholesky": lambda m, h, ids: torch.linalg.cholesky(square(h)),
    "inverse": lambda m, h, ids: torch.linalg.inv(square(h)),
    "slogdet": lambda m, h, ids: torch.linalg.slogdet(square(h))[1],
    "det": lambda m, h, ids: torch.linalg.det(square(h)).log(),
    "eigh": lambda m, h, ids: torch.linalg.eigvalsh(square(h)),
    "svd": lambda m, h, ids: torch.linalg.svdvals(h[:, :4]),
    "qr": lambda m, h, ids: torch.linalg.qr(square(h)).R,
    "matrix_exp": lambda m, h, ids: torch.linalg.matrix_exp(h[:, :4, :4] / 4),
    "pinv": lambda m, h, ids: torch.linalg.pinv(square(h)),
    "cross": lambda m, h, ids: torch.linalg.cross(h[..., :3], h[..., 3:6]),
    "fft": lambda m, h, ids: torch.fft.irfft(torch.fft.rfft(h, dim=1) * 1j, h.shape[1], dim=1),
    "fft2": lambda m, h, ids: torch.fft.fft2(h).real,
    "stft": lambda m, h, ids: torch.stft(
        h.flatten(1), 8, window=torch.hann_window(8), return_complex=True
    ).abs(),
    "cdist": lambda m, h, ids: torch.cdist(h, h.sin()),
    "cdist_1": lambda m, h, ids: torch.cdist(h, m.table.weight, p=1),
    "grid_sample": lambda m, h, ids: functional.grid_sample(
        image(h), image(h)[..., :2].tanh(), align_corners=False
    ),
    "affine_grid": lambda m, h, ids: functional.affine_grid(
        h[:, :2, :3], [h.shape[0], 1, 3, 3], align_corners=False
    ),
    "bilinear": lambda m, h, ids: functional.interpolate(image(h), scale_factor=2, mode="bilinear"),
    "bicubic": lambda m, h, ids: functional.interpolate(
        image(h), size=(3, 5), mode="bicubic", antialias=True
    ),
    "nearest": lambda m, h, ids: functional.interpolate(h, scale_factor=1.5),
    "pool": lambda m, h, ids: functional.adaptive_avg_pool2d(functional.max_pool2d(image(h), 2), (2, 1)),
    "fold": lambda m, h, ids: functional.fold(functional.unfold(image(h), 2), image(h).shape[2:], 2),
    "reflect": lambda m, h, ids: functional.pad(h, (2, 2), mode="reflect"),
    "pixel_shuffle": lambda m, h, ids: functional.pixel_unshuffle(image(h)[:, :, :4], 2),
    "logcumsumexp": lambda m, h, ids: h.logcumsumexp(1) + h.cumprod(2),
    "median": lambda m, h, ids: h.median(1).values + h.kthvalue(2, 1).values + h.quantile(0.3, 1),
    "special": lambda m, h, ids: torch.special.i0e(h) + h.exp().lgamma() + h.exp().digamma(),
    "lstm": lambda m, h, ids: m.lstm(h[:, :3])[0],
    "margin": lambda m, h, ids: functional.multi_margin_loss(h[:, 0], ids[:, 0] % 8),
    "group_norm": lambda m, h, ids: functional.group_norm(h.mT, 2, *m.table.weight[:2]),
    "windows": lambda m, h, ids: h.as_strided((h.shape[0], h.shape[1] - 2, 3, 8), (*h.stride()[:2], 8, 1)),
    "sparse": lambda m, h, ids: functional.embedding(ids, m.table.weight, sparse=True),
    "bag_sum": lambda m, h, ids: functional.embedding_bag(
        ids, m.table.weight, mode="sum", sparse=True, per_sample_weights=h[..., 0]
    ),
    "bag_mean": lambda m, h, ids: functional.embedding_bag(ids % 3, m.table.weight, padding_idx=1),
    "bag_max": lambda m, h, ids: functional.embedding_bag(ids % 3, m.table.weight, mode="max", padding_idx=1),
    "ctc_mean": lambda m, h, ids: ctc(h, ids, "mean"),
    "ctc_sum": lambda m, h, ids: ctc(h, ids, "sum", zero_infinity=True),
}


class Model(nn.Module):
    def __init__(self, case):
        super().__init__()
        torch.manual_seed(0)
        self.case, self.table = case, nn.Embedding(20, 8)
        self.lstm = nn.LSTM(8, 4, batch_first=True)

    def forward(self, ids):
        result = self.case(self, self.table(ids), ids)
        return result.sin().mean() if result.dim() else result


def dense(outcome):
    gradients = {name: own if own is None else own.to_dense() for name, own in outcome.gradients.items()}
    return outcome._replace(gradients=gradients)


QUICK = ("custom", "fft", "affine_grid", "bag", "ctc", "group", "windows")


@pytest.mark.parametrize(
    "name", [name if name.startswith(QUICK) else pytest.param(name, marks=pytest.mark.slow) for name in CASES]
)
def test_an_operator_without_a_kernel(name):
    model, ids = (
        Model(CASES[name]),
        torch.rand(5, 20, generator=torch.Generator().manual_seed(0)).argsort()[:, :7],
    )
    job = InProcess(model, {"ids": ids[:2, :6]}, rc.Mesh(2))
    outcome = job.step([{"ids": ids[:4]}, {"ids": ids[4:]}])
    assert compare(outcome, dense(eager_outcome(model, {"ids": ids}))).matches()
    assert job.plan.step.join is None


class Bags(nn.Module):
    def __init__(self, mode):
        super().__init__()
        self.bags = nn.EmbeddingBag(20, 8, mode=mode, sparse=mode != "max")

    def forward(self, ids, offsets, weights):
        return self.bags(ids, offsets, weights if self.bags.mode == "sum" else None).sin().mean()


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_with_offsets(mode):
    def batch(start, *offsets):
        ids = torch.arange(start, offsets[-1])
        return {"offsets": torch.tensor(offsets[:-1]) - start, "ids": ids % 7, "weights": ids.cos()}

    model = Bags(mode)
    job = InProcess(model, batch(0, 0, 2, 5), rc.Mesh(2))
    outcome = job.step([batch(0, 0, 3, 3, 7), batch(7, 7, 8, 12)])
    assert compare(outcome, dense(eager_outcome(model, batch(0, 0, 3, 3, 7, 8, 12)))).matches()
    assert job.plan.step.join is None


@torch.library.custom_op("ruda_tests::centred", mutates_args=())
def centred(x: torch.Tensor) -> torch.Tensor:
    return x - x.mean(0)


centred.register_fake(torch.empty_like)
centred.register_autograd(lambda ctx, gradient: centred(gradient))


def test_a_custom_operator_that_mixes_samples_sees_the_whole_batch():
    model, ids = Model(lambda m, h, ids: centred(h)), torch.arange(15).view(5, 3)
    outcome = InProcess(model, {"ids": ids[:2]}, rc.Mesh(2)).step([{"ids": ids[:3]}, {"ids": ids[3:]}])
    assert compare(outcome, eager_outcome(model, {"ids": ids})).matches()
