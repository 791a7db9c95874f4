"""A step as one web page that loads nothing.

All that comes from the model travels as JSON, and the page's script shows it as text.
"""

import base64
import hashlib
import operator
from collections.abc import Sequence
from dataclasses import asdict
from importlib import resources
from typing import Any

import jinja2
from torch import fx

from ruda_compile import ops
from ruda_compile.analysis.collectives import COLLECTIVES, why
from ruda_compile.analysis.peak_memory import KINDS
from ruda_compile.analysis.scenario import Scenario
from ruda_compile.compiler.plan import Plan
from ruda_compile.fusion import is_view
from ruda_compile.inspection import views
from ruda_compile.ir.function import Function
from ruda_compile.ir.kernel import Kernel
from ruda_compile.ir.listing import target_name
from ruda_compile.ir.specs import tensor_specs
from ruda_compile.kernels.library import KernelLibrary
from ruda_compile.planning import verdicts
from ruda_compile.planning.choices import Choice
from ruda_compile.planning.cluster import Cluster
from ruda_compile.planning.timeline import Timeline
from ruda_compile.support.torch_private import OpOverload


def render_page(plan: Plan, title: str, cluster: Cluster, choices: Sequence[Choice] = ()) -> str:
    """`choices` are the planner's, with that of `plan` first."""
    template, style, script = (
        resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
        for name in ("page.html.j2", "page.css", "page.js")
    )
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    accumulating = any(own.candidate.micro_batches > 1 for own in choices[:1])
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return environment.from_string(template).render(
        verdict=verdicts.verdict(choices[0], cluster) if choices else "",
        plans=verdicts.table(choices, plan.sizes.get("length", 1)) if choices[1:] else "",
        title=title,
        style=style,
        script=script,
        digest=digest,
        data=_page_data(plan, cluster, accumulating),
    )


def _page_data(plan: Plan, cluster: Cluster, accumulating: bool) -> dict[str, Any]:
    step, graph, report, files = (
        plan.step,
        plan.memory.graph,
        plan.report(accumulating=accumulating),
        plan.source(),
    )
    functions = [*step.entries, *(function for function in step.functions() if function not in step.entries)]
    places = {
        node: (number, row)
        for number, function in enumerate(functions)
        for row, node in enumerate(_rows(function))
    }
    scenario = Scenario.of(graph, step.layout, plan.sizes)
    spans = {span.node: span for span in Timeline(graph).spans(scenario, cluster)}
    memory: list[tuple[float, tuple[int, ...]]] = []
    now = 0.0
    for node, held in zip(graph.nodes, plan.memory.usage(scenario, accumulating), strict=True):
        span = spans.get(node)
        now = span.start if span and span.transfer is None else now
        # Of the nodes at one instant, the fullest stands for all.
        if memory and memory[-1][0] == now:
            memory[-1] = max(memory[-1], (now, held), key=lambda entry: sum(entry[1]))
        else:
            memory.append((now, held))
        now = span.end if span and span.transfer is None else now
    return {
        "report": asdict(report),
        "changed": {name: report.changed(name) for name in report.changes},
        "target": plan.target.name,
        "assumptions": cluster.assumptions(),
        "kinds": KINDS,
        "memory": memory,
        "spans": [
            [
                span.start,
                span.end,
                node.meta["phase"],
                node.meta["module"],
                *places[node.meta["origin"]],
                span.transfer,
            ]
            for node, span in spans.items()
        ],
        "functions": [
            {
                "name": function.name,
                "callers": [
                    call.meta.get("module", "")
                    for other in functions
                    for call in other.calls()
                    if call.target is function
                ],
                "nodes": [_node_data(node, plan, functions, places, files) for node in _rows(function)],
            }
            for function in functions
        ],
        "files": list(files.items()),
    }


def _rows(function: Function) -> list[fx.Node]:
    return [node for node in function.graph.nodes if node.op == "call_function" and not _is_plumbing(node)]


def _is_plumbing(node: fx.Node) -> bool:
    return node.target is operator.getitem or is_view(node)


def _producer(node: fx.Node) -> fx.Node:
    return _producer(node.all_input_nodes[0]) if _is_plumbing(node) else node


def _node_data(
    node: fx.Node,
    plan: Plan,
    functions: list[Function],
    places: dict[fx.Node, tuple[int, int]],
    files: dict[str, str],
) -> dict[str, Any]:
    target, producers = node.target, dict.fromkeys(map(_producer, node.all_input_nodes))
    name = target_name(target).removeprefix("ruda.")
    own_files: list[str] = []
    if isinstance(target, Kernel):
        kind, own_files = "kernel", [file for file in files if file.startswith(f"{name}.")]
    elif isinstance(target, Function):
        kind = "block"
    elif isinstance(target, OpOverload):
        kind = "aten"
    elif hasattr(KernelLibrary, name):
        kind, own_files = (
            "library",
            [file for file in plan.target.library.sources([name], plan.dtype) if file in files],
        )
    else:
        kind = "collective" if target in (*COLLECTIVES, ops.wait, ops.receive) else "runtime"
    return {
        "name": name,
        "kind": kind,
        "module": node.meta.get("module", ""),
        "results": [repr(spec) for spec in tensor_specs(node.meta.get("spec"))],
        "why": why(node),
        "inputs": [places[producer][1] for producer in producers if producer in places],
        "sources": [views.short_source(place) for place in views.source_places(node)],
        "files": own_files,
        "callee": functions.index(target) if isinstance(target, Function) else None,
    }
