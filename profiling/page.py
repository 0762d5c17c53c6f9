"""A report as one HTML page, with no scripts and nothing to fetch."""

import itertools
from html import escape
from typing import Any

from transept.profiling.display import Table, printable, size
from transept.profiling.tables import tables

_COLOURS = {"parameters": "#4269d0", "optimizer": "#a463f2", "gradients": "#ef8a3c", "activations": "#3ca98b"}
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { max-width: 58rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem } h2 { font-size: 1.1rem; margin: 1.8rem 0 .4rem }
section { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
td, th { padding: .12rem .6rem; text-align: right; white-space: pre; border-bottom: 1px solid #8883 }
td:first-child, th:first-child, .facts td { text-align: left }
.bar { width: 18% } .bar div { height: .7rem; background: #4269d0; border-radius: 2px }
svg { width: 100%; font-size: 12px; fill: currentColor } li { margin: .3rem 0 }
"""


def as_html(report: dict[str, Any]) -> str:
    parts = ["<h1>Transept profile</h1>"]
    for table in tables(report):
        figure = _memory_figure(report["memory"]) if table.title == "Tensor memory" else ""
        parts.append(f"<h2>{_text(table.title)}</h2>{figure}<section>{_table(table)}</section>")
    items = "".join(f"<li><b>{_text(f['finding'])}</b> Try {_text(f['try'])}.</li>" for f in report["findings"])
    parts.append("<h2>Findings</h2>" + (f"<ol>{items}</ol>" if items else "<p>Nothing stands out.</p>"))
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>Transept profile</title>'
    head += f"<style>{_STYLE}</style>"
    return f'<!doctype html>\n<html lang="en"><head>{head}</head><body>{"".join(parts)}</body></html>\n'


def _text(text: str) -> str:
    return escape(printable(text))


def _table(table: Table) -> str:
    rows = ["".join(f"<th>{_text(cell)}</th>" for cell in table.header)]
    for cells, share in itertools.zip_longest(table.rows, table.bars):
        bar = "" if share is None else f'<td class="bar"><div style="width:{100 * min(1, share):.1f}%"></div></td>'
        rows.append("".join(f"<td>{_text(cell)}</td>" for cell in cells) + bar)
    return (
        f'<table class="{"numbers" if table.header else "facts"}">'
        + "".join(f"<tr>{row}</tr>" for row in rows if row)
        + "</table>"
    )


def _label(text: str, x: float, y: float, anchor: str) -> str:
    return f'<text text-anchor="{anchor}" x="{x:.1f}" y="{y:.1f}">{_text(text)}</text>'


def _memory_figure(memory: dict[str, Any]) -> str:
    """The four kinds stacked, over the step's allocations and releases."""
    left, top, width, height, count = 80, 30, 800, 200, len(memory["phases"])
    xs = [left + width * i / max(1, count - 1) for i in range(count)]

    def points(levels: list[int]) -> list[str]:
        return [f"{x:.1f},{top + height * (1 - level / memory['peakBytes']):.1f}" for x, level in zip(xs, levels)]

    shapes, below = [], [0] * count
    for index, (kind, colour) in enumerate(_COLOURS.items()):
        above = [base + level for base, level in zip(below, memory["curve"][kind])]
        shapes.append(f'<polygon fill="{colour}" points="{" ".join(points(above) + points(below)[::-1])}"/>')
        shapes.append(f'<rect fill="{colour}" x="{left + 120 * index}" y="6" width="11" height="11"/>')
        shapes.append(_label(kind, left + 120 * index + 16, 16, "start"))
        below = above
    for share in (0, 0.5, 1):
        shapes.append(_label(size(share * memory["peakBytes"]), left - 6, top + height * (1 - share) + 4, "end"))
    for phase, run in itertools.groupby(zip(memory["phases"], xs), lambda point: point[0]):
        places = [x for _, x in run]
        shapes.append(f'<path stroke="#888" d="M{places[0]:.1f} {top}v{height + 6}"/>')
        if places[-1] - places[0] > 5.5 * len(phase):
            shapes.append(_label(phase, (places[0] + places[-1]) / 2, top + height + 17, "middle"))
    return f'<svg role="img" aria-label="Tensor memory through one step" viewBox="0 0 890 256">{"".join(shapes)}</svg>'
