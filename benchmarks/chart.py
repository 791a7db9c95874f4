"""Draws the results of `python -m benchmarks.step --json FILE` as an SVG bar chart."""

import argparse
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path

from benchmarks.jobs import COMPILED, DEFAULT_ALLOCATOR, EAGER, LIGER, RUDA
from benchmarks.results import Row

_LABELS = {
    RUDA: "ruda-compile",
    EAGER: "FSDP2 eager",
    COMPILED: "FSDP2 + torch.compile",
    LIGER: "FSDP2 + Liger",
}
_OUR_COLOUR, _PEER_COLOUR = "#0b6bcb", "#a9b1ba"
_LABEL_WIDTH, _PANEL_WIDTH, _LONGEST_BAR, _LINE_HEIGHT, _MARGIN = 170, 250, 150, 22, 16


@dataclass(frozen=True)
class _Panel:
    title: str
    key: str
    unit: str
    scale: float


_PANELS = (
    _Panel("Step time", "step_seconds", "ms", 1e3),
    _Panel("Peak memory a rank", "peak_process_bytes", "MiB", 2**-20),
    _Panel("Launch to first step, cold", "cold_start_seconds", "s", 1),
)


def draw(rows: Sequence[Row]) -> str:
    """One group of bars a workload. Each group of each panel has its own scale, which starts at zero."""
    rows = [row for row in rows if row["status"] == "ok"]
    panels = [panel for panel in _PANELS if any(panel.key in row for row in rows)]
    y = _MARGIN + _LINE_HEIGHT // 2
    shapes = [_text(_left_edge(index), y, panel.title, bold=True) for index, panel in enumerate(panels)]
    for workload in dict.fromkeys(row["workload"] for row in rows):
        group = _charted({row["system"]: row for row in rows if row["workload"] == workload})
        y += _LINE_HEIGHT + 6
        shapes.append(_text(_MARGIN, y, workload, bold=True))
        for row in group:
            y += _LINE_HEIGHT
            shapes += _line(row, group, panels, y)
    width, height = _left_edge(len(panels)), y + _LINE_HEIGHT
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="13" fill="#1f2328">',
            "<title>ruda-compile against FSDP2; shorter bars are better</title>",
            '<rect width="100%" height="100%" fill="white"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def _charted(rows: dict[str, Row]) -> list[Row]:
    """FSDP2 eager is shown at its best: its time with the tuned allocator, its memory with the default."""
    if DEFAULT_ALLOCATOR in rows and EAGER in rows:
        memory = rows[DEFAULT_ALLOCATOR]["peak_process_bytes"]
        rows[EAGER] = rows[EAGER] | {"peak_process_bytes": min(memory, rows[EAGER]["peak_process_bytes"])}
    return [rows[system] for system in _LABELS if system in rows]


def _line(row: Row, group: Sequence[Row], panels: Sequence[_Panel], y: int) -> Iterator[str]:
    yield _text(_MARGIN, y, _LABELS[row["system"]])
    colour = _OUR_COLOUR if row["system"] == RUDA else _PEER_COLOUR
    for index, panel in enumerate(panels):
        if panel.key in row:
            x = _left_edge(index)
            length = round(_LONGEST_BAR * row[panel.key] / max(other.get(panel.key, 0) for other in group))
            yield f'<rect x="{x}" y="{y - 12}" width="{length}" height="15" fill="{colour}"/>'
            yield _text(x + length + 6, y, f"{row[panel.key] * panel.scale:,.0f} {panel.unit}")


def _left_edge(panel: int) -> int:
    return _MARGIN + _LABEL_WIDTH + panel * _PANEL_WIDTH


def _text(x: int, y: int, content: str, *, bold: bool = False) -> str:
    weight = ' font-weight="bold"' if bold else ""
    return f'<text x="{x}" y="{y}"{weight}>{escape(content)}</text>'


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", help="JSON files from benchmarks.step")
    parser.add_argument("--out", type=Path, required=True, metavar="SVG")
    options = parser.parse_args(arguments)
    options.out.write_text(
        draw([row for file in options.results for row in json.loads(file.read_text())["rows"]])
    )


if __name__ == "__main__":
    main()
