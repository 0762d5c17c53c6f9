"""Plots a run's losses, scores, learning rate and any learned attention spans as curves.png."""

from pathlib import Path
from typing import Any

from transept.core.runtime.files import replacing
from transept.core.training.reporting import by_corpus
from transept.profiling.display import printable

_PANELS = {
    "loss": "loss (nats a token)",
    "bleu": "greedy BLEU",
    "bpc": "bits a character",
    "rate": "learning rate",
    "meanSpan": "mean span (tokens)",
}


def plot_curves(records: list[dict[str, Any]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure  # not pyplot, which would choose a backend for the whole process

    panels = [key for key in _PANELS if any(record.get(key) is not None for record in records)]
    corpora = dict.fromkeys(corpus for record in records for corpus in by_corpus(record))
    spans = next((record["spans"] for record in reversed(records) if "spans" in record), None)
    figure = Figure(figsize=(4 * max(1, len(panels) + bool(spans)), 3.4), layout="constrained")
    figure.suptitle(printable(title), parse_math=False)
    axes = figure.subplots(1, max(1, len(panels) + bool(spans)), squeeze=False)[0]
    for axis, key in zip(axes, panels):
        for split, style in (("train", "C0-"), ("valid", "C1o-")):
            if points := [(r["step"], r[key]) for r in records if r["split"] == split and r.get(key) is not None]:
                axis.plot(*zip(*points), style if len(points) > 1 else style[:2] + "o", label=split, markersize=3)
        for colour, corpus in enumerate(corpora, 2):
            if points := [(r["step"], r[corpus][key]) for r in records if key in r.get(corpus, ())]:
                axis.plot(*zip(*points), f"C{colour}o--", label=f" {printable(corpus)}", markersize=3)
        axis.set(xlabel="step", ylabel=_PANELS[key])
        axis.grid(alpha=0.3)
        for label in axis.legend().get_texts():
            label.set_parse_math(False)
    if spans:
        for layer, heads in enumerate(spans, 1):
            axes[-1].plot([layer] * len(heads), heads, "C2o", alpha=0.6)
        axes[-1].set(xlabel="layer", ylabel="each head's span (tokens)", xticks=range(1, len(spans) + 1))
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=100)
