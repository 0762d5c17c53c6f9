"""A report as titled tables of text, which the terminal and the page both show."""

from collections.abc import Iterator
from typing import Any

from transept.profiling.display import Table, duration, size

SHOWN_ROWS = 40


def tables(report: dict[str, Any]) -> Iterator[Table]:
    if facts := list(_facts(report)):
        yield Table("Summary", [], facts)
    for rank, tree in enumerate(report.get("trees", [])):
        title = "Time" + (f", rank {rank}" if len(report["trees"]) > 1 else "")
        yield _tree(title + ("" if report["synchronized"] else " (on the host; -profile waits for the GPU)"), tree)
    for process in report.get("processes", []):
        yield _ranges(f"Ranges of process {process['process']}", process["ranges"], bool(report["kernelCount"]))
    if memory := report.get("memory"):
        rows = [[kind, size(memory["atPeak"][kind]), size(most)] for kind, most in memory["largest"].items()]
        shares = [held / memory["peakBytes"] for held in memory["atPeak"].values()]
        yield Table("Tensor memory", ["kind", "at the peak", "at most"], rows, shares)
    if operators := report.get("operators"):
        yield _totals("Operators of one step", operators, operators[0]["seconds"] / (operators[0]["share"] or 1))
    for device in report.get("devices", []):
        where = f"{device['name']} (device {device['device']}, process {device['process']})"
        title = f"Kernels on {where}, idle {device['idleShare']:.1%} of the time"
        yield _totals(title, device["kernels"][:15], device["kernelSeconds"])
        if device["copies"]:
            rows = [[c["name"], f"{c['calls']:,}", duration(c["seconds"]), size(c["bytes"])] for c in device["copies"]]
            yield Table(f"Copies on {where}", ["direction", "calls", "total", "size"], rows)


def _facts(r: dict[str, Any]) -> Iterator[list[str]]:
    if "parameters" in r:
        yield ["Model", f"{r['parameters']:,} parameters, on {r['data']}"]
        yield ["Precision", r["precision"].replace("storage", "fp32, with activations stored in bf16")]
        yield ["Device", r["device"]]
    if "stepSeconds" in r:
        yield ["Step", duration(r["stepSeconds"])]
    if "tokensPerSecond" in r:
        yield ["Tokens a second", f"{r['tokensPerSecond']:,.0f}"]
        yield ["Padding", f"{r['paddingShare']:.1%}"]
    if "flopsPerSecond" in r:
        achieved, rate = r["flopsPerSecond"], r["productRate"]
        yield ["Arithmetic", f"{achieved / 1e9:,.0f} GFLOP/s, {achieved / rate:.0%} of the measured {rate / 1e9:,.0f}"]
    if "memory" in r:
        yield ["Peak tensor memory", size(r["memory"]["peakBytes"])]
    if r["kernelCount"]:
        yield ["Kernels", f"{r['kernelCount']:,} in {duration(r['kernelSeconds'])}"]


def walk(nodes: list[dict[str, Any]], depth: int = 0) -> Iterator[tuple[int, dict[str, Any]]]:
    for node in nodes:
        yield depth, node
        yield from walk(node["children"], depth + 1)


def self_seconds(node: dict[str, Any]) -> float:
    return node["seconds"] - sum(child["seconds"] for child in node["children"])


def _tree(title: str, tree: list[dict[str, Any]]) -> Table:
    whole = sum(node["seconds"] for node in tree) or 1
    table = Table(title, ["range", "calls", "total", "self", "mean", "maximum"], [])
    for depth, node in walk(tree):
        times = node["seconds"], self_seconds(node), node["seconds"] / node["calls"], node["maxSeconds"]
        table.rows.append(["  " * depth + node["name"], f"{node['calls']:,}", *map(duration, times)])
        table.bars.append(node["seconds"] / whole)
    return table


def _ranges(title: str, ranges: list[dict[str, Any]], gpu: bool) -> Table:
    keys = ("seconds", "selfSeconds", "meanSeconds", "maxSeconds", "kernelSeconds")[: 4 + gpu]
    shown = ranges[:SHOWN_ROWS]
    title += f" (the longest {len(shown)} of {len(ranges):,}; -json has all)" if len(shown) < len(ranges) else ""
    rows = [[r["name"][:80], f"{r['calls']:,}", *(duration(r[key]) for key in keys)] for r in shown]
    header = ["range", "calls", "total", "self", "mean", "maximum", "kernels"][: 6 + gpu]
    return Table(title, header, rows, [r["seconds"] / (shown[0]["seconds"] or 1) for r in shown])


def _totals(title: str, items: list[dict[str, Any]], whole: float) -> Table:
    shares = [item["seconds"] / (whole or 1) for item in items]
    rows = [[r["name"][:80], f"{r['calls']:,}", duration(r["seconds"]), f"{s:.1%}"] for r, s in zip(items, shares)]
    return Table(title, ["name", "calls", "total", "share"], rows, shares)
