"""Makes the reports and views of `ruda-compile inspect`."""

import argparse
import sys
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ruda_compile.capture.skeleton import plan_layout, weightless_copy
from ruda_compile.cli.folders import CodeFolder, write_page
from ruda_compile.cli.models import checked_seq_len, find_model
from ruda_compile.cli.options import batch_size_of, mesh_of
from ruda_compile.cli.steps import example_batch, load_passes, note, note_unused_expert_axis
from ruda_compile.compiler import compiler
from ruda_compile.compiler.plan import Plan
from ruda_compile.errors import RudaError, UsageError
from ruda_compile.inspection import mlir, planner, views
from ruda_compile.inspection.cluster import Cluster
from ruda_compile.inspection.page import render_page
from ruda_compile.inspection.simulation import simulate
from ruda_compile.mesh import Mesh
from ruda_compile.passes.autodiff.activation_checkpointing import LEVELS

_MORE = "See more with --after PASS, --diff PASS, --code, --emit DIR, --html FILE, --mlir DIALECT or --plan."

# The fields for --json, and the same as sections of text.
Answer = tuple[dict[str, Any], list[str]]


class Inspection:
    def __init__(self, options: argparse.Namespace, cluster: Cluster) -> None:
        if (options.recompute or 0) >= len(LEVELS):
            raise UsageError(f"--recompute is {options.recompute}, but the last level is {len(LEVELS) - 1}.")
        self.options, self.cluster, self.mesh = options, cluster, mesh_of(options)
        self.settings = {
            "target": options.target,
            "precision": options.precision,
            "passes": load_passes(options.passes),
        }
        self.model = find_model(options.model).build(weights=False)[0].train()
        length = checked_seq_len(options.seq_len, self.model)
        fullest_rank_rows = -(-batch_size_of(options) // self.mesh.ranks)
        self.batch = example_batch(self.model, fullest_rank_rows, length)

    @cached_property
    def plan(self) -> Plan:
        plan = self._plan_for(self.mesh).at_level(self.options.recompute or 0)
        note_unused_expert_axis(plan.captured.layout)
        for flag, name in (("--after", self.options.after), ("--diff", self.options.diff)):
            if name not in (None, *plan.pass_names):
                raise UsageError(f"There is no pass {name!r}. {flag} takes: {', '.join(plan.pass_names)}.")
        return plan

    def answer(self) -> Answer:
        if self.options.plan:
            return self._choices()
        report = self.plan.report()
        fields, sections = self._views()
        self._write_files()
        if self.options.simulate:
            simulation = simulate(self.model, self.batch, mesh=self.mesh, **self.settings)
            fields["simulation"] = asdict(simulation)
            sections.append(str(simulation))
        return report.as_dict() | fields, sections or [str(report), _MORE]

    def _plan_for(self, mesh: Mesh) -> Plan:
        return compiler.plan(self.model, self.batch, mesh=mesh, **self.settings)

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
            write_page(options.html, render_page(self.plan, _title(options.model), self.cluster))
            print(f"Wrote {options.html}", file=sys.stderr)

    def _choices(self) -> Answer:
        precision, ranks = self.options.precision, self.mesh.shards
        skeleton = weightless_copy(self.model, precision)
        asked = plan_layout(skeleton, self.mesh, precision)
        note_unused_expert_axis(asked)
        experts = min((bucket.ownership.experts for bucket in asked.buckets if bucket.ownership), default=1)
        degrees = [degree for degree in range(1, experts + 1) if ranks % degree == 0]
        layouts = (
            [asked]
            if self.options.expert_parallel
            else [
                plan_layout(skeleton, replace(self.mesh, data=ranks // degree, expert=degree), precision)
                for degree in degrees
            ]
        )
        print(f"Comparing {len(layouts) * len(LEVELS)} steps...", file=sys.stderr)
        choices = planner.ranked_choices(layouts, lambda layout: self._plan_for(layout.mesh), self.cluster)
        tokens = self.batch["input_ids"].numel()
        fields = {
            "choices": list(map(asdict, choices)),
            "tokens_per_rank": tokens,
            "cluster": asdict(self.cluster),
            "assumptions": planner.assumptions(self.cluster),
        }
        return fields, [planner.describe(choices, tokens, self.cluster, self.mesh)]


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
