"""Makes the reports and views of `ruda-compile inspect`."""

import argparse
import sys
import textwrap
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

from ruda_compile.cli.folders import CodeFolder, write_page
from ruda_compile.cli.inspect.job import job_batch, train_command, weightless_model
from ruda_compile.cli.models import checked_seq_len
from ruda_compile.cli.options import batch_size_of, given_axes, mesh_of
from ruda_compile.cli.steps import load_passes, note, note_unused_expert_axis
from ruda_compile.cli.tasks import DPO
from ruda_compile.compiler.plan import Plan
from ruda_compile.errors import RudaError, UsageError
from ruda_compile.inspection import mlir, views
from ruda_compile.inspection.page import render_page
from ruda_compile.inspection.simulation import simulate
from ruda_compile.ir.levels import LEVELS
from ruda_compile.objectives import preferences
from ruda_compile.planning import verdicts
from ruda_compile.planning.choices import Candidate, Choice
from ruda_compile.planning.cluster import Cluster
from ruda_compile.planning.search import Planner

_WIDTH = 110
_MORE = "See more with --after PASS, --diff PASS, --code, --emit DIR, --html FILE, --mlir DIALECT or --plan."

# The fields for --json, and the same as sections of text.
Answer = tuple[dict[str, Any], list[str]]


class Inspection:
    def __init__(self, options: argparse.Namespace, cluster: Cluster) -> None:
        if (options.recompute or 0) >= len(LEVELS):
            raise UsageError(f"--recompute is {options.recompute}, but the last level is {len(LEVELS) - 1}.")
        self.options, self.cluster, self.mesh = options, cluster, mesh_of(options)
        self._command = train_command(options)
        self.settings = {
            "target": options.target,
            "precision": options.precision,
            "passes": load_passes(options.passes),
            "objective": preferences.DPO() if options.task == DPO else None,
        }
        self.model = weightless_model(options).train()
        self.length = checked_seq_len(options.seq_len, self.model)
        self.samples = options.batch_size or max(batch_size_of(options), self.mesh.ranks)
        self._rows = min(options.micro_batch_size or self.samples, -(-self.samples // self.mesh.ranks))
        self.batch = job_batch(self.model, options.task, self._rows, self.length)
        self.planner = Planner(self.model, self.batch, cluster, options.pipeline_schedule, **self.settings)

    @cached_property
    def choices(self) -> list[Choice]:
        """The first is the one that the views show."""
        options = self.options
        if options.plan or options.mesh:
            return self.planner.choices(
                self.mesh.ranks, self.samples, given_axes(options), options.micro_batch_size
            )
        given = Candidate(self.mesh, self.samples, self._rows, options.recompute or 0)
        if options.recompute is not None or options.simulate:
            return [self.planner.predict(given)]
        return [
            self.planner.as_train_would(given, options.micro_batch_size is None and not options.memory_budget)
        ]

    @cached_property
    def plan(self) -> Plan:
        best = self.choices[0]
        plan = self.planner.plan(best.candidate, best.stage)
        note_unused_expert_axis(plan.captured.layout)
        for flag, name in (("--after", self.options.after), ("--diff", self.options.diff)):
            if name not in (None, *plan.pass_names):
                raise UsageError(f"There is no pass {name!r}. {flag} takes: {', '.join(plan.pass_names)}.")
        return plan

    def answer(self) -> Answer:
        best = self.choices[0]
        fields, judged = self._verdict()
        if self.options.plan:
            return fields, judged
        report = self.plan.report(accumulating=best.candidate.micro_batches > 1)
        shown, sections = self._views()
        self._write_files()
        if self.options.simulate:
            batch = job_batch(self.model, self.options.task, best.candidate.rows, self.length)
            simulation = simulate(self.model, batch, mesh=best.candidate.mesh, **self.settings)
            shown["simulation"] = asdict(simulation)
            sections.append(str(simulation))
        return report.as_dict() | fields | shown, sections or [str(report), *judged, _MORE]

    def _verdict(self) -> Answer:
        best, searched = self.choices[0], self.options.plan or self.options.mesh
        fields: dict[str, Any] = {
            "fits": best.fits,
            "choices": [own.as_dict() for own in self.choices],
            "tokens_per_rank": self.samples * self.length // self.mesh.ranks,
            "cluster": asdict(self.cluster),
            "assumptions": self.cluster.assumptions(),
        }
        sections = [_filled(verdicts.verdict(best, self.cluster))]
        if not searched:
            return fields, sections if best.fits else [*sections, "--plan looks for a mesh that fits."]
        shown = self.choices
        if not best.fits:
            larger = self.planner.smallest_cluster(self.mesh.ranks, self.samples, given_axes(self.options))
            fields["smallest_cluster"] = larger and larger.as_dict() | {"ranks": larger.candidate.mesh.ranks}
            if larger is None:
                return fields, [*sections, "Nor does it fit on 64 times as many."]
            nodes = larger.candidate.mesh.ranks // self.cluster.gpus_per_node
            sections.append(f"The smallest cluster that fits has {nodes} node{'s' * (nodes > 1)}:")
            shown = [larger]
        fields["command"] = self._command(shown[0].candidate, self.length)
        assumed = (_filled(f"- {text}", "  ") for text in fields["assumptions"])
        return fields, [
            *sections,
            verdicts.table(shown, self.length),
            f"To run the first, add --data to this, under torchrun on several nodes:\n{fields['command']}",
            "\n".join(["These are predictions. They assume:", *assumed]),
        ]

    def _views(self) -> Answer:
        options, plan = self.options, self.plan
        fields: dict[str, Any] = {}
        sections = []
        if options.source is not None:
            try:
                fields["source"] = found = views.origins(plan.step_after(options.after), options.source)
            except RudaError as error:
                raise UsageError(str(error)) from error
            sections.append("\n".join(map(_origin_text, found)))
        elif options.after is not None:
            fields["graph"] = views.annotated(plan.step_after(options.after))
            sections.append(fields["graph"])
        if options.diff is not None:
            fields["diff"] = views.difference(plan, options.diff)
            sections.append(fields["diff"] or f"Pass {options.diff} changed nothing.")
        if options.code:
            fields["code"] = plan.source()
            sections += _file_sections(fields["code"])
        if options.mlir is not None:
            fields["mlir"] = self._mlir
            sections += _file_sections(self._mlir) if options.emit is None else []
        return fields, sections

    @cached_property
    def _mlir(self) -> dict[str, str]:
        if self.options.mlir is None:
            return {}
        files, unlowered = mlir.export(self.plan, self.options.mlir)
        if unlowered:
            note(f"torch-mlir cannot lower {', '.join(unlowered)}, so the MLIR only declares them.")
        return files

    def _write_files(self) -> None:
        options = self.options
        if options.emit is not None:
            _emit(self.plan.source() | self._mlir, CodeFolder(options.emit))
        if options.html is not None:
            write_page(
                options.html, render_page(self.plan, _title(options.model), self.cluster, self.choices)
            )
            print(f"Wrote {options.html}", file=sys.stderr)


def _filled(text: str, indent: str = "") -> str:
    return textwrap.fill(text, _WIDTH, subsequent_indent=indent, break_on_hyphens=False)


def _title(model: str | None) -> str:
    if model is None:
        return "The built-in MoE"
    return Path(model).resolve().name if Path(model).exists() else model


def _origin_text(origin: dict[str, str]) -> str:
    module = f" (in {origin['module']})" if origin["module"] else ""
    if not origin["place"]:
        return f"{origin['node']}{module}: an input, or added by a pass"
    return f"{origin['node']}{module}: {origin['place']}\n    {origin['text']}"


def _file_sections(files: dict[str, str]) -> list[str]:
    return [f"==> {name} <==\n{text}" for name, text in files.items()]


def _emit(files: dict[str, str], folder: CodeFolder) -> None:
    try:
        folder.begin()
        for name, text in files.items():
            (folder.staging / name).parent.mkdir(parents=True, exist_ok=True)
            (folder.staging / name).write_text(text, encoding="utf-8")
        folder.finish()
    except OSError as error:
        raise folder.unwritable(error) from error
    print(f"Wrote {len(files)} files to {folder.path}", file=sys.stderr)
