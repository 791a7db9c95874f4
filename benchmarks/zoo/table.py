"""The results as a page of the manual."""

import re
from collections import Counter
from typing import Any

import torch
import transformers

from benchmarks.zoo.check import AXES
from benchmarks.zoo.tiny import FAMILIES

_INTRODUCTION = """\
# Models

`python -m benchmarks.zoo --table docs/reference/models.md` writes this page. It makes a tiny random instance
of every causal, masked, sequence-to-sequence and image-text-to-text architecture in transformers
{transformers}, and runs one step on two CPU ranks (torch {torch}), with uneven rows and padding, at another
shape than it was compiled for. Images differ in number and size, and where the model allows it one rank has
none. A model *matches* when its loss and every gradient are those of eager PyTorch in one process; see
[api.md](api.md#program). One that is exact but [runs unsplit](values.md#what-runs-unsplit) does not count.

**{matches} of the {running} that run in eager match ({share:.0%}).** {refused} are refused with the cause,
{unsplit} run unsplit, {differs} differ and {crashes} crash. {left_out} more are left out, because shrinking
their default configuration gave no instance that runs in eager on the sweep's batches. Rounding alone can
exceed the tolerance of 1e-4 at a gated delta net's `A_log`: eager's own float32 gradient there is 1e-4
(qwen3_5_moe) to 3e-4 (minicpm_ocr) from its float64 one.

| Family | Match | Left out |
| --- | ---: | ---: |
{families}
Those that match then run on two ranks of each axis below, [in one process](meshes.md#checking-a-mesh). The
axis's column gives the share of the work that is really split over it: of the matmuls' FLOPs, or for a
pipeline, of the cost that its stages have in equal parts. Most of these models have two layers, which a
pipeline cannot balance finely. An empty cell has not been run. {squared} have a value which grows with the
square of the length, and a † marks any such; see [meshes.md](meshes.md#context-parallelism).

| Axis | Match | Half or more split | 90% or more split |
| --- | ---: | ---: | ---: |
{axes}
| Architecture | Outcome | Error | {titles} | Experts | Left to ATen, or the cause |
| --- | --- | --- |{rules} --- | --- |
"""


def page(results: dict[str, dict[str, Any]]) -> str:
    counts = Counter(own["outcome"].replace(" ", "_") for own in results.values())
    running = len(results) - counts["left_out"]
    introduction = _INTRODUCTION.format(
        transformers=transformers.__version__,
        torch=torch.__version__.partition("+")[0],
        running=running,
        squared=sum(map(_is_squared, results.values())),
        families="".join(_family(family, results) for family in FAMILIES),
        axes="".join(_summary(axis, [own[axis] for own in results.values() if axis in own]) for axis in AXES),
        titles=" | ".join(f"`{axis}=2`" for axis in AXES),
        rules=" ---: |" * len(AXES),
        share=counts["matches"] / max(running, 1),
        **{key: counts[key] for key in ("matches", "refused", "unsplit", "differs", "crashes", "left_out")},
    )
    return introduction + "".join(_row(name, own) for name, own in sorted(results.items()))


def _family(family: str, results: dict[str, dict[str, Any]]) -> str:
    counts = Counter(own["outcome"] for name, own in results.items() if name.startswith(f"{family}/"))
    running = counts.total() - counts["left out"]
    return f"| {family} | {counts['matches']} of {running} | {counts['left out']} |\n"


def _summary(axis: str, results: list[dict[str, Any]]) -> str:
    shares = [own["split"] for own in results if own["outcome"] == "matches"]
    counts = " | ".join(str(sum(share >= least for share in shares)) for least in (0.5, 0.9))
    return f"| `{axis}=2` | {len(shares)} of {len(results)} | {counts} |\n"


def _is_squared(own: dict[str, Any]) -> bool:
    return bool(own.get("context", {}).get("squared"))


def _share(own: dict[str, Any] | None) -> str:
    return "" if own is None else f"{own['split']:.0%}" if own["outcome"] == "matches" else own["outcome"]


def _row(name: str, own: dict[str, Any]) -> str:
    error = f"{own['error']:.0e}" if "error" in own else ""
    note = _brief(own["note"]) if "note" in own else ", ".join(f"`{key}`" for key in own["aten"])
    shares = " | ".join(
        _share(own.get(axis)) + " †" * (axis == "context" and _is_squared(own)) for axis in AXES
    )
    return f"| {name} | {own['outcome']} | {error} | {shares} | {own.get('experts', '')} | {note} |\n"


def _brief(message: str) -> str:
    """Its first sentence, as plain text in a cell, without the rank, the folders or torch's own words."""
    text = re.sub(r"^rank \d+: |/\S*/| \((aten|Could not|local_scalar).*", "", " ".join(message.split()))
    return re.sub(r"([|<>*_`\\])", r"\\\1", text.partition(". ")[0][:200])
