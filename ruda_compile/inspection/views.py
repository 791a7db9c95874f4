"""A step's graphs as text: with the model's source lines, and as the difference that a pass made."""

import difflib
import linecache
import operator
from pathlib import Path

from torch import fx

from ruda_compile.analysis.collectives import why
from ruda_compile.compiler.plan import Plan
from ruda_compile.errors import RudaError
from ruda_compile.ir.listing import comment, list_step
from ruda_compile.ir.step import Step


def source_places(node: fx.Node) -> list[str]:
    """`file:line` of the model's code that made the node. A fused kernel may have several."""
    node = node.all_input_nodes[0] if node.target is operator.getitem else node
    return [place for place in node.meta.get("sources") or [node.meta.get("source")] if place]


def source_text(place: str) -> str:
    path, _, line = place.rpartition(":")
    return linecache.getline(path, int(line)).strip()


def short_source(place: str) -> str:
    return f"{Path(place).name}  {source_text(place)}".strip()


def annotated(step: Step) -> str:
    def notes(node: fx.Node) -> list[str]:
        reason = why(node) or node.meta.get("why")
        return [*map(short_source, source_places(node)), *([f"because {reason}"] if reason else [])]

    return list_step(step, notes)


def difference(plan: Plan, name: str) -> str:
    """A unified diff from the step before the pass to the step after it; empty if they are the same."""
    index = plan.pass_names.index(name)
    earlier = plan.pass_names[index - 1] if index else "nothing"
    before = plan.listing(earlier) if index else ""
    lines = before.splitlines(), plan.listing(name).splitlines()
    return "\n".join(difflib.unified_diff(*lines, f"after {earlier}", f"after {name}", lineterm=""))


def origins(step: Step, name: str) -> list[dict[str, str]]:
    """Where the nodes called `name`, or `function.name`, come from. A kernel goes by its own name too."""
    nodes = [
        (f"{function.name}.{node.name}", node)
        for function in step.functions()
        for node in function.graph.nodes
        if node.op != "output"
    ]
    found = [
        {
            "node": path,
            "module": node.meta.get("module", ""),
            "place": place,
            "text": place and source_text(place),
        }
        for path, node in nodes
        if name in (path, node.name, getattr(node.target, "name", None))
        for place in source_places(node) or [""]
    ]
    if not found:
        near = difflib.get_close_matches(name, {node.name for _, node in nodes})
        hint = f" Did you mean {' or '.join(near)}?" if near else ""
        raise RudaError(f"The graph has no node {comment(name)!r}.{hint} --after PASS lists the nodes.")
    return found
