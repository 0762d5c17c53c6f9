"""Training time to 48 greedy BLEU on test2016, English to French: `multi30k-race`, then Eole in several settings.

All get the same text, subwords and threads, in turn. A time runs from the first step to a checkpoint.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

from common import metrics, parser, table, transept
from eole_peer import NAME, Eole, network

from transept import mt
from transept.core.checkpoint.format import Checkpoint
from transept.core.data.config import DataConfig
from transept.core.settings.loading import load_settings
from transept.mt.data.corpus import open_corpus
from transept.mt.scoring import corpus_bleu

GOAL, PRESET, CHECKPOINTS = 48, "multi30k-race", 10
OURS = load_settings(PRESET)
LAYERS = OURS.encoder_layers, OURS.decoder_layers
OUR_SHAPE = network(LAYERS, OURS.d_model, OURS.heads, OURS.d_ff, rotary=True, tied=OURS.tie_embeddings)
WIDER = network(LAYERS, 128, 4, 256, rotary=True, tied=False)
# What served Eole best on the validation split, with the untied and scaled embeddings of the shapes above.
TUNED = {
    "optim": "adamw",
    "weight_decay": 0.1,
    "decay_method": "cosine",
    "learning_rate": 0.004,
    "warmup_steps": 150,
    "max_grad_norm": 1,
    "batch_size": 1024,
    "dropout": [0.0],
    "attention_dropout": [0.0],
}
SETTINGS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "d=128, 2,200 steps": (WIDER, TUNED | {"train_steps": 2200}),
    "d=128, 3,000 steps": (WIDER, TUNED | {"train_steps": 3000}),
    "d=128, 1,500 double batches": (WIDER, TUNED | {"train_steps": 1500, "batch_size": 2048, "learning_rate": 0.005}),
    "our shape, 3,500 steps": (OUR_SHAPE, TUNED | {"train_steps": 3500}),
}
Curve = list[tuple[float, float]]  # seconds and BLEU


def plot(curves: dict[str, Curve], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axis = figure.subplots()
    for name, curve in curves.items():
        axis.plot(*zip(*curve), "o-", label=name, markersize=4, linewidth=1 if name.startswith(NAME) else 2.5)
    axis.axhline(GOAL, color="grey", linestyle=":")
    axis.set(xlabel="seconds of training", ylabel="greedy BLEU, test2016", xlim=(0, None))
    axis.set_title("Multi30k, English to French")
    axis.grid(alpha=0.3)
    axis.legend(loc="lower right")
    figure.savefig(path, dpi=110)


def main() -> None:
    flags = parser(__doc__, "Multi30k's folder")
    flags.add_argument("--output", type=Path, default=Path("build/race"), help="for race.png and race.json")
    flags.add_argument("--resume", action="store_true", help="keep the contenders that race.json already has")
    args = flags.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    corpus = open_corpus(args.data, DataConfig())
    assert corpus.train
    sources, references = zip(*corpus.tests[0].read())
    kept = args.output / "race.json"
    curves: dict[str, Curve] = json.loads(kept.read_text()) if args.resume and kept.exists() else {}

    def note(name: str, outputs: list[tuple[float, list[str]]]) -> None:
        curves[name] = [(seconds, corpus_bleu(outputs, references, "fr")) for seconds, outputs in outputs]
        kept.write_text(json.dumps(curves))

    with tempfile.TemporaryDirectory() as scratch:
        ours = Path(scratch) / "ours"
        options = f"-config {PRESET} -devices cpu -validEvery {OURS.max_steps // CHECKPOINTS}"
        options += " -validBatches 1 -keepLast 99"
        options += " -maxSteps 1" * ("Transept" in curves)  # then only its subwords are needed
        transept("train", *options.split(), "-datapath", args.data, "-outDir", ours)
        if "Transept" not in curves:
            saved = (mt.Translator.load(path, device="cpu") for path in sorted(ours.glob("step*.chkpt")))
            note("Transept", [(r["seconds"], t.translate(sources)) for r, t in zip(metrics(ours, "valid"), saved)])
        for name in (name for name in SETTINGS if f"{NAME}, {name}" not in curves):
            (model, training), eole = SETTINGS[name], Eole(Path(scratch) / name, Checkpoint.load(ours).tokenizers[0])
            every = training["train_steps"] // CHECKPOINTS
            reports, _ = eole.train(list(corpus.train.read()), model, every, save_checkpoint_steps=every, **training)
            note(f"{NAME}, {name}", [(r.seconds, eole.translate(r.step, sources)) for r in reports[1:]])
    plot(curves, args.output / "race.png")
    reached = {name: next((f"{s:.0f}" for s, bleu in c if bleu >= GOAL), "not reached") for name, c in curves.items()}
    rows = ([name, reached[name], f"{curve[-1][0]:.0f}", f"{curve[-1][1]:.1f}"] for name, curve in curves.items())
    table(["", f"seconds to {GOAL} BLEU", "seconds in all", "last BLEU"], rows)


if __name__ == "__main__":
    main()
