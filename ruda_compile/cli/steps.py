"""The user's passes and random batches, for `inspect` and `verify`."""

import argparse
import pkgutil
import sys
from pathlib import Path
from typing import Any

from ruda_compile.errors import UsageError


def add_pass_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--pass",
        dest="passes",
        action="append",
        default=[],
        metavar="MODULE:NAME",
        help="a pass of your own: a function of a torch.fx.Graph, or a ruda_compile.Pass; may be repeated",
    )


def load_passes(names: list[str]) -> list[Any]:
    # An installed command, unlike `python -m`, does not look in the current folder.
    if names and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    passes = []
    for name in names:
        try:
            passes.append(pkgutil.resolve_name(name))
        except Exception as error:
            raise UsageError(
                f"Cannot import {name}: {error}. --pass takes package.module:function."
            ) from error
    return passes


def example_batch(model: Any, rows: int, length: int, seed: int = 0) -> dict[str, Any]:
    """Random tokens, the same in every process, with the labels that the model's task takes."""
    import torch

    from ruda_compile.cli.models import task_of
    from ruda_compile.cli.tasks import CLASSIFICATION
    from ruda_compile.hf.conventions import text_setting

    config, generator = getattr(model, "config", None), torch.Generator().manual_seed(seed)
    tables = (module.num_embeddings for module in model.modules() if isinstance(module, torch.nn.Embedding))
    vocabulary = text_setting(config, "vocab_size") or next(tables, 2)
    tokens = torch.randint(vocabulary, (rows, length), generator=generator)
    if task_of(model) != CLASSIFICATION:
        return {"input_ids": tokens, "labels": tokens.clone()}
    classes, problem = model.config.num_labels, model.config.problem_type
    if classes == 1 or problem in ("regression", "multi_label_classification"):
        return {"input_ids": tokens, "labels": torch.rand(rows, classes, generator=generator).round()}
    return {"input_ids": tokens, "labels": torch.randint(classes, (rows,), generator=generator)}


def note_unused_expert_axis(layout: Any) -> None:
    if layout.mesh.expert > 1 and not any(bucket.ownership for bucket in layout.buckets):
        note(
            f"this model has no expert layers, so --expert-parallel {layout.mesh.expert} changes nothing: "
            f"every parameter is sharded over all {layout.mesh.shards} ranks."
        )


def note(text: str) -> None:
    print(f"ruda-compile: note: {text}", file=sys.stderr)
