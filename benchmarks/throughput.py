"""Training speed beside Eole: the same corpus, vocabulary, shape, batch, dropout, optimizer and threads."""

import json
import re
import statistics
import tempfile
from pathlib import Path

from common import parser, peer_python, run, table, transept

from transept.core.checkpoint import Checkpoint
from transept.core.defaults import MODEL_TYPES
from transept.core.settings import Settings
from transept.mt.corpus import open_corpus

BATCH, VOCABULARY = 2048, 8000
# Runs a command and prints its peak resident memory, in KiB.
PEAK = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def write_eole_run(folder: Path, data: Path, model: str, shape: str, steps: int) -> None:
    """Eole gets the corpus already cut into our subwords, so that its time holds no tokenizing."""
    tokenizer, corpus = Checkpoint.load(model).tokenizers[0], open_corpus(data, Settings())
    assert corpus.train
    for language, lines in zip(("en", "fr"), zip(*corpus.train.read())):
        rows = (" ".join(tokenizer.pieces[token] for token in row) + "\n" for row in tokenizer.encode(lines))
        (folder / f"train.{language}").write_text("".join(rows), encoding="utf-8")
    (folder / "vocab.txt").write_text("".join(f"{piece}\t1\n" for piece in tokenizer.pieces[4:]), encoding="utf-8")
    size = MODEL_TYPES[shape]
    training = {"model_path": "model", "train_steps": steps, "save_checkpoint_steps": 10**6, "valid_steps": 10**6}
    training |= {"batch_type": "tokens", "batch_size": BATCH, "bucket_size": corpus.train.count, "num_workers": 0}
    training |= {"optim": "adam", "adam_beta2": 0.98, "learning_rate": 1, "decay_method": "noam", "warmup_steps": 400}
    training |= {
        "max_grad_norm": 0,
        "label_smoothing": 0.1,
        "normalization": "tokens",
        "param_init_method": "xavier_uniform",
    }
    training |= {"dropout": [0.1], "attention_dropout": [0.1], "compute_dtype": "fp32", "self_attn_backend": "pytorch"}
    network = {
        "architecture": "transformer",
        "layers": size["layers"],
        "hidden_size": size["d_model"],
        "heads": size["heads"],
    }
    network |= {"transformer_ff": size["d_ff"], "share_embeddings": True, "share_decoder_embeddings": True}
    network["embeddings"] = {"word_vec_size": size["d_model"], "position_encoding_type": "SinusoidalInterleaved"}
    vocabularies = {
        "src_vocab": "vocab.txt",
        "tgt_vocab": "vocab.txt",
        "src_vocab_size": VOCABULARY,
        "tgt_vocab_size": VOCABULARY,
    }
    config = {"seed": 1, "report_every": steps // 3, "share_vocab": True, "overwrite": True, **vocabularies}
    config |= {
        "data": {"corpus_1": {"path_src": "train.en", "path_tgt": "train.fr"}},
        "training": training,
        "model": network,
    }
    (folder / "eole.yaml").write_text(json.dumps(config))


def main() -> None:
    flags = parser(__doc__, "Multi30k's folder")
    flags.add_argument("--shape", choices=("tiny", "small"), default="tiny")
    flags.add_argument("--steps", type=int, default=60, help="the first third warms up")
    flags.add_argument("--rounds", type=int, default=3)
    args = flags.parse_args()
    python = peer_python("eole", ["eole==0.6.4", "aiohttp"])
    results: dict[str, list[tuple[float, float]]] = {
        "Eole 0.6.4, fp32": [],
        "Transept, fp32": [],
        "Transept, automp": [],
    }
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            for name, mode in (("Transept, fp32", "none"), ("Transept, automp", "automp")):
                summary = transept(
                    *(
                        "train",
                        "-datapath",
                        args.data,
                        "-modelType",
                        args.shape,
                        "-batchSize",
                        BATCH,
                        "-vocabSize",
                        VOCABULARY,
                    ),
                    *("-trainMode", mode, "-maxSteps", args.steps, "-logEvery", args.steps // 3, "-validBatches", 1),
                    *("-devices", "cpu", "-outDir", folder / mode),
                )
                records = [json.loads(line) for line in (folder / mode / "metrics.jsonl").read_text().splitlines()]
                results[name].append(
                    (statistics.mean(r["tokensPerSecond"] for r in records[1:3]), summary["peakMemoryBytes"])
                )
            write_eole_run(folder, args.data, summary["folder"], args.shape, args.steps)
            done = run(python, "-c", PEAK, python.with_name("eole"), "train", "-config", "eole.yaml", cwd=folder)
            speeds = [float(target) for target in re.findall(r"/\s*(\d+) tok/s", done.stderr + done.stdout)]
            results["Eole 0.6.4, fp32"].append((statistics.mean(speeds[1:3]), 1024 * int(done.stdout.split()[-1])))
    medians = {name: [statistics.median(column) for column in zip(*rounds)] for name, rounds in results.items()}
    base = medians["Eole 0.6.4, fp32"][0]
    rows = (
        [name, f"{speed:,.0f}", f"{speed / base:.2f}", f"{peak / 2**20:,.0f}"]
        for name, (speed, peak) in medians.items()
    )
    table([args.shape, "target tokens a second", "times Eole", "peak MiB"], rows)


if __name__ == "__main__":
    main()
