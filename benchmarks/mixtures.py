"""What mixing is worth: two directions in one model against two models, and fine-tuning alone or mixed.

All models are `multi30k-race`. Scores are greedy BLEU on the test splits.
"""

import tempfile
from pathlib import Path
from typing import Any

from common import parser, table, transept

STEPS = 540


def main() -> None:
    flags = parser(__doc__, "Multi30k's folder")
    flags.add_argument("manual", type=Path, help="the PO files of python-docs-fr")
    flags.add_argument("--out", type=Path, help="keep the runs in this folder, and reuse those that are there")
    args = flags.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.out or Path(scratch)

        def train(name: str, *options: Any) -> Path:
            if not (folder / name / "summary.json").exists():
                transept("train", "-config", "multi30k-race", "-outDir", folder / name, *options)
            return folder / name

        def bleu(model: Path, corpus: Path, language: str = "fr") -> str:
            scores = transept("evaluate", "-trainedModel", model, "-datapath", corpus, "-targetLang", language)
            return f"{scores['bleu']:.1f}"

        single = {lang: train(lang, "-datapath", args.data, "-targetLang", lang) for lang in ("fr", "de")}
        steps = "-maxSteps", 2 * STEPS, "-validEvery", 2 * STEPS
        both = train("both", "-datapath", args.data, "-directions", "en-fr", "en-de", *steps)
        rows = [[lang, bleu(model, args.data, lang), bleu(both, args.data, lang)] for lang, model in single.items()]
        table(["English to", f"a model each, {STEPS} steps", f"one model, {2 * STEPS} steps"], rows)

        def tuned(name: str, steps: int, *data: Any) -> Path:
            limit = "-maxSteps", steps, "-validEvery", steps
            return train(name, "-initFrom", single["fr"], "-growVocab", 1500, *limit, "-datapath", *data)

        models = {
            "before": single["fr"],
            "the manual alone, 600 steps": tuned("alone", 600, args.manual),
            "`-weights 1 1`, 600 steps": tuned("mixed", 600, args.manual, args.data, "-weights", 1, 1),
            "`-weights 1 2`, 900 steps": tuned("mixed-more", 900, args.manual, args.data, "-weights", 1, 2),
        }
        rows = [[name, bleu(model, args.data), bleu(model, args.manual)] for name, model in models.items()]
        table(["fine-tuned on", "Multi30k", "the manual"], rows)


if __name__ == "__main__":
    main()
