"""A report as one HTML page, with no scripts and nothing to fetch."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2

from transept.profiling.display import printable, size
from transept.profiling.tables import tables

_COLOURS = {"parameters": "#4269d0", "optimizer": "#a463f2", "gradients": "#ef8a3c", "activations": "#3ca98b"}


def as_html(report: dict[str, Any]) -> str:
    environment = jinja2.Environment(
        autoescape=True, finalize=lambda value: f"{value:.1f}" if isinstance(value, float) else printable(str(value))
    )
    page = environment.from_string(Path(__file__).with_name("page.html.jinja").read_text(encoding="utf-8"))
    return page.render(report, tables=tables(report), stacked=_stacked, phases=_phases, size=size)


def _stacked(memory: dict[str, Any]) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """Each kind of tensor, its colour, and its curve stacked on those of the kinds before it."""
    moments = zip(*(memory["curve"][kind] for kind in _COLOURS))
    return zip(_COLOURS, _COLOURS.values(), zip(*map(itertools.accumulate, moments)))


def _phases(memory: dict[str, Any]) -> Iterator[tuple[str, int, int]]:
    """Each phase of the step, with its first and last point on the curve."""
    for phase, run in itertools.groupby(range(len(memory["phases"])), memory["phases"].__getitem__):
        points = list(run)
        yield phase, points[0], points[-1]
