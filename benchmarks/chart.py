"""Draws the headline tables of docs/benchmarks.md, so that the chart always shows the published figures."""

import io
import re
from typing import NamedTuple

import matplotlib.pyplot as plt

TICKWHEEL_COLOR = "#2563eb"
PEER_COLOR = "#b6bdc9"


class Panel(NamedTuple):
    marker: str
    title: str
    column: str
    case: str | None = None  # selects rows, in a table that has a Case column


class Bar(NamedTuple):
    subject: str
    value: float
    color: str


PANELS = [
    Panel("wheel.cancel 3.14", "Schedule + cancel, a million pending (ns; lower is better)", "1,000,000: ns"),
    Panel("wheel.lateness 3.14", "Median lateness of a single timer (µs; lower is better)", "p50 µs"),
    Panel("durable.sqlite 3.11", "Drain on SQLite (timers per second)", "drain/s", "10,000 random"),
    Panel("durable.redis 3.11", "Drain on Redis (timers per second)", "drain/s", "10,000 random"),
]


def parse_bars(page, panel):
    table = re.search(rf"<!-- {panel.marker} -->\n((?:\|.*\n)+)", page)[1]
    header, _, *rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines()]
    bars = []
    for row in rows:
        if panel.case in (None, row[1]) and "baseline" not in row[0]:
            cell = row[header.index(panel.column)]
            color = TICKWHEEL_COLOR if "×" in cell else PEER_COLOR  # only tickwheel's cells have a ratio
            bars.append(Bar(row[0], float(cell.split()[0].replace(",", "")), color))
    return bars


def render_chart(page):
    """Return the SVG for the Markdown text `page`. The same text always gives the same bytes."""
    plt.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "tickwheel"})
    figure, grid = plt.subplots(2, 2, figsize=(10, 5.5), layout="constrained")
    for axes, panel in zip(grid.flat, PANELS, strict=True):
        subjects, values, colors = zip(*parse_bars(page, panel), strict=True)
        axes.bar_label(axes.barh(subjects, values, color=colors), fmt="{:,.0f}", padding=3)
        axes.set(title=panel.title, xticks=[], xlim=(0, max(values) * 1.2))
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return svg.getvalue()
