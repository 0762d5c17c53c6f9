"""One report, from a run's folder or from an Nsight Systems trace."""

import json
import tempfile
from pathlib import Path
from typing import Any

from transept.profiling.errors import TraceError
from transept.profiling.findings import find
from transept.profiling.nsys import export_sqlite
from transept.profiling.page import as_html
from transept.profiling.ranges import PHASES
from transept.profiling.tables import self_seconds, tables, walk
from transept.profiling.timeline import range_row
from transept.profiling.trace import read_trace

__all__ = ["as_html", "as_text", "open_report"]

PROFILE, NSYS_EXPORT = "profile.json", "nsys.sqlite"


def open_report(path: str | Path) -> dict[str, Any]:
    """The report on a run's folder, an .nsys-rep file or its SQLite export."""
    path = Path(path)
    try:
        if path.is_dir():
            return _folder_report(path)
        with path.open("rb") as file:
            head = file.read(16)
    except OSError as error:
        raise TraceError(f"Cannot read {path}: {error.strerror}.") from None
    if head.startswith(b"SQLite format 3"):
        return _completed(read_trace(path))
    if path.suffix.lower() not in (".nsys-rep", ".qdrep"):
        raise TraceError(f"{path} is not a run's folder, an .nsys-rep file or an Nsight Systems SQLite export.")
    with tempfile.TemporaryDirectory() as scratch:
        export_sqlite(path, Path(scratch) / f"{path.stem}.sqlite")
        return _completed(read_trace(Path(scratch) / f"{path.stem}.sqlite"))


def _folder_report(folder: Path) -> dict[str, Any]:
    if (folder / NSYS_EXPORT).is_file():
        return open_report(folder / NSYS_EXPORT)
    if not (folder / PROFILE).is_file():
        raise TraceError(f"{folder} holds no {PROFILE}. Record one with transept train -profile 20.")
    try:
        report = run_report(json.loads((folder / PROFILE).read_bytes()))
        as_html(report)  # rendering reads every key, so it finds a damaged file
    except (ValueError, KeyError, TypeError, IndexError, AttributeError, ZeroDivisionError) as error:
        raise TraceError(f"{folder / PROFILE} is damaged: {error!r}.") from None
    return report


def run_report(profile: dict[str, Any]) -> dict[str, Any]:
    """The report on what the trainer recorded. Its ranges are rank 0's."""
    nodes: dict[str, list[dict[str, Any]]] = {}
    for _, node in walk(profile["trees"][0]):
        nodes.setdefault(node["name"], []).append(node)
    ranges = []
    for name, same in nodes.items():
        calls, seconds = (sum(node[key] for node in same) for key in ("calls", "seconds"))
        longest = max(node["maxSeconds"] for node in same)
        ranges.append(range_row(name, calls, seconds, sum(map(self_seconds, same)), longest))
    report = profile | {"kernelCount": 0, "kernelSeconds": 0.0, "ranges": ranges}
    if profile.get("steps"):
        seconds = sum(node["seconds"] for node in nodes["Batch"])
        report["tokensPerSecond"] = profile["tokens"] / seconds
        report["paddingShare"] = profile["padding"] / profile["slots"]
        if "flopsPerSlot" in profile:
            report["flopsPerSecond"] = profile["flopsPerSlot"] * profile["slots"] / seconds
    return _completed(report)


def _completed(report: dict[str, Any]) -> dict[str, Any]:
    """Add the findings and, if the ranges are the trainer's, the mean time of a step and of its phases."""
    ranges = {row["name"]: row for row in report["ranges"]}
    if ranges.keys() >= {"Batch", *PHASES} and ranges["Batch"]["seconds"]:
        steps = ranges["Batch"]["calls"]
        report["stepSeconds"] = ranges["Batch"]["meanSeconds"]
        report["phases"] = {name: ranges[name]["seconds"] / steps for name in (*PHASES, "All-reduce") if name in ranges}
    return report | {"findings": find(report)}


def as_text(report: dict[str, Any]) -> str:
    findings = [f"  {n}. {f['finding']} Try {f['try']}." for n, f in enumerate(report["findings"], 1)]
    last = "\n".join(["Findings", *(findings or ["  Nothing stands out."])])
    return "\n\n".join([*(table.text() for table in tables(report)), last])
