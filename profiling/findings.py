"""Finds the bottlenecks in a report, and suggests a flag for each."""

from collections.abc import Iterator
from typing import Any

SHOWN = 4
GIB = 1 << 30
Finding = tuple[float, str, str]  # a rough share of the step that is at stake, what was seen, what to try


def find(report: dict[str, Any]) -> list[dict[str, str]]:
    """The findings, most at stake first."""
    found = sorted([*_phases(report), *_arithmetic(report), *_memory(report), *_devices(report)], reverse=True)
    return [{"finding": finding, "try": remedy} for _, finding, remedy in found[:SHOWN]]


def _phases(report: dict[str, Any]) -> Iterator[Finding]:
    shares = {name: seconds / report["stepSeconds"] for name, seconds in report.get("phases", {}).items()}
    smaller = "-cutoffs or -sampledSoftmax" if report.get("task") == "lm" else "a smaller -vocabSize"
    for name, usual, subject, remedy in (
        ("Data", 0.1, "Data loading", "a larger -batchSize, and TRANSEPT_CACHE on a local disk"),
        ("Loss compute", 0.3, "The output projection with its loss", smaller),
        ("Optimizer step", 0.2, "The optimizer", "a larger -batchSize, for fewer updates a token"),
        ("All-reduce", 0.15, "Exchanging gradients", "-reduceDtype bf16, or a larger -batchSize"),
    ):
        if shares.get(name, 0) > usual:
            # Waiting for data can go away entirely; the others can only shrink.
            at_stake = shares[name] / (1 if name == "Data" else 2)
            yield at_stake, f"{subject} takes {shares[name]:.0%} of a step.", remedy
    if (padding := report.get("paddingShare", 0)) > 0.15:
        remedy = "a smaller -batchSize, whose sentences are more alike"
        yield padding * (1 - shares.get("Data", 0)), f"{padding:.0%} of the input is padding.", remedy


def _arithmetic(report: dict[str, Any]) -> Iterator[Finding]:
    if "flopsPerSecond" not in report:
        return
    settings, used = report["settings"], min(1, report["flopsPerSecond"] / report["productRate"])
    computing = 1 - report["phases"].get("Data", 0) / report["stepSeconds"]
    if settings["trainMode"] == "none" and report["halfPrecisionUnits"] and used > 0.25:
        finding = f"fp32 products need {used:.0%} of a step, and this device has 16-bit units."
        yield used / 2, finding, "-trainMode automp"
    if used < 0.25 * computing:
        finding = f"The step reaches {used:.0%} of this device's matrix-product rate: small operations dominate."
        yield 0.15 * computing, finding, "a larger -batchSize" + ("" if settings["compile"] else ", or -compile")
    attention = sum(op["share"] for op in report.get("operators", []) if "attention" in op["name"])
    if attention > 0.3 and settings["attention"] == "dense" and settings.get("context", 0) >= 1024:
        finding = f"Dense attention takes {attention:.0%} of the operators' time."
        yield attention * computing / 2, finding, "-attention blocksparse, or lsh"


def _memory(report: dict[str, Any]) -> Iterator[Finding]:
    memory = report.get("memory")
    if not memory or memory["peakBytes"] < GIB:
        return
    activations, optimizer = (memory["atPeak"][kind] / memory["peakBytes"] for kind in ("activations", "optimizer"))
    settings = report["settings"]
    if activations > 0.6 and not (settings["recompute"] or settings["reversible"]):
        yield 0.05, f"Activations are {activations:.0%} of the peak memory.", "-recompute, or a higher -batchSplit"
    if optimizer > 0.4 and settings.get("momentBits") == 32:
        remedy = "-momentBits 16, or -optimizer adafactor"
        yield 0.04, f"The optimizer's state is {optimizer:.0%} of the peak memory.", remedy


def _devices(report: dict[str, Any]) -> Iterator[Finding]:
    idlest = max(report.get("devices", []), key=lambda device: device["idleShare"], default=None)
    if idlest and (idle := idlest["idleShare"]) > 0.3:
        remedy = "a larger -batchSize, or -compile" if "phases" in report else "fewer and larger launches"
        yield idle / 2, f"GPU {idlest['device']} is idle {idle:.0%} of the time.", remedy
