"""The five attention backends in the quick translation preset, English to French, for the same number of steps."""

import tempfile
from pathlib import Path

from common import parser, side_by_side, table, transept

# Sentences here have about 16 tokens, so these settings are tight enough to differ from dense.
BACKENDS = [
    "dense",
    "blocksparse -layout local -window 8 -blockSize 8",
    "lsh -maxLength 64 -bucketSize 16 -hashRounds 2",
    "lsh -maxLength 64 -bucketSize 32 -hashRounds 2",
    "adaptive -spanLimit 8 -spanRamp 4",
    "relative -attnType 0 -clampLen 8",
]


def main() -> None:
    flags = parser(__doc__, "Multi30k's folder")
    flags.add_argument("--jobs", type=int, default=1)
    flags.add_argument("--steps", type=int, default=1200)
    args = flags.parse_args()
    with tempfile.TemporaryDirectory() as scratch:

        def row(backend: str) -> list[str]:
            options = [
                "-datapath",
                args.data,
                "-maxSteps",
                args.steps,
                "-validEvery",
                10**6,
                "-outDir",
                Path(scratch) / backend,
            ]
            summary = transept("train", "-config", "multi30k-quick", *options, "-attention", *backend.split())
            bleu = transept("evaluate", "-trainedModel", summary["folder"], "-split", "test")["bleu"]
            return [f"`{backend}`", f"{summary['validation']['bleu']:.1f}", f"{bleu:.1f}"]

        table(["`-attention`", "validation BLEU", "test BLEU"], side_by_side(row, BACKENDS, args.jobs))


if __name__ == "__main__":
    main()
