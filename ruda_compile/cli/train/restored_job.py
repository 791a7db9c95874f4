"""The job of a command that does not train: it builds a checkpoint's model as its run did, or any other."""

import argparse
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import torch

from ruda_compile.cli.data.corpus import Corpus
from ruda_compile.cli.data.examples import form_of, have_images
from ruda_compile.cli.data.fields import LABELLED
from ruda_compile.cli.data.sources import Source
from ruda_compile.cli.models import find_model
from ruda_compile.cli.tasks import CLASSIFICATION, model_task
from ruda_compile.cli.train.adapters import settle_adapter_options
from ruda_compile.cli.train.job import TrainingJob
from ruda_compile.cli.train.launching import open_sources
from ruda_compile.cli.train.resuming import SavedRun
from ruda_compile.cli.train.run_folder import RunFolder
from ruda_compile.errors import UsageError


@dataclass
class RestoredJob(TrainingJob):
    """It has `data` only if it cannot do without the run's training data."""

    checkpoint: Path | None = None
    trains: ClassVar[bool] = False

    def _read(self, model: torch.nn.Module) -> Corpus:
        if self.data:
            return super()._read(model)
        loader, found = self._loader(model), self.saved.found if self.saved else None
        if found is not None:
            loader.classes = found.classes
        if self.options.task == CLASSIFICATION and not loader.classes:
            raise UsageError(
                f"{self.source.name} is no trained classifier: it names no classes. Give the result of a "
                "run, or its checkpoint."
            )
        rows = loader.load(self.eval_data, training=False) if self.eval_data else None
        stops, template = (set(found.stops), found.template) if found else (set[int](), None)
        return Corpus(rows or loader.placeholder(), rows, loader.classes, stops, template)

    def _count_steps(self, rows: int) -> None:
        """It takes none."""


def restored_job(
    options: argparse.Namespace,
    saved: SavedRun | None,
    checkpoint: Path | None,
    out: RunFolder,
    cleanup: ExitStack,
    needs_training_data: bool,
) -> RestoredJob:
    data: list[Source] = []
    if needs_training_data:
        try:
            data = open_sources(options, saved, cleanup, training=True)
        except UsageError as error:
            raise UsageError(
                f"{error} It is the run's training data; --train-data says where it is now."
            ) from error
    eval_data = open_sources(options, saved, cleanup, training=False)
    forms = [form_of(source) for source in eval_data]
    settle_adapter_options(options)
    images = getattr(options, "images", False) or have_images(eval_data)
    source = find_model(options.model, model_task(options.task), LABELLED in forms[:1], images)
    return RestoredJob(options, source, data, eval_data, out, saved, checkpoint=checkpoint)
