"""The GPU tests, then each train mode, compiled and not, against a plain nn.Transformer loop. It downloads nothing."""

import multiprocessing
import random
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from threading import Barrier, Lock
from typing import Any

import torch
from common import parser, table
from steps import stepper
from torch import nn

from transept.core.attention.kernels import without_cudnn_attention
from transept.core.data.tokenizers import BLANK
from transept.core.nn.embeddings import sinusoids
from transept.core.training.step import Stepper
from transept.core.training.task import Work

VOCABULARY, STEPS = 32_000, 40
MODES = ["nn.Transformer, fp32", "nn.Transformer, bf16"]
MODES += [f"-trainMode {mode}{compiled}" for mode in ("none", "automp", "manmp") for compiled in ("", " -compile")]


def write_corpus(path: Path) -> None:
    rng = random.Random(0)
    with path.open("w") as file:
        for _ in range(40_000):
            length = rng.randint(8, 50)
            sides = (
                " ".join(f"w{rng.randrange(VOCABULARY)}" for _ in range(length + rng.randint(-4, 4))) for _ in range(2)
            )
            file.write("\t".join(sides) + "\n")


def plain_loop(ours: Stepper, autocast: bool) -> Callable[[int], Work]:
    """Our shape and batches in a plain loop, with fused Adam and our choice of attention kernels."""
    s = ours.task.settings
    network = nn.Transformer(
        s.d_model, s.heads, s.encoder_layers, s.decoder_layers, s.d_ff, s.dropout, batch_first=True, norm_first=True
    ).cuda()
    embedding = nn.Embedding(VOCABULARY, s.d_model).cuda()
    nn.init.normal_(embedding.weight, std=s.d_model**-0.5)
    waves, parameters = (
        sinusoids(torch.arange(256), s.d_model).float().cuda(),
        [*network.parameters(), embedding.weight],
    )
    optimizer = torch.optim.Adam(parameters, 1e-4, (0.9, 0.98), 1e-9, fused=True)

    def step(number: int) -> Work:
        work, ours.loader.state = ours.loader.load(1)
        batch: Any = work.batches[0]
        source, _, target = batch.inputs
        x, y = (
            nn.functional.dropout(embedding(t) * s.d_model**0.5 + waves[: t.shape[1]], s.dropout)
            for t in (source, target)
        )
        future = nn.Transformer.generate_square_subsequent_mask(y.shape[1], y.device)
        with torch.autocast("cuda", torch.bfloat16, autocast), without_cudnn_attention():
            hidden = network(
                x,
                y,
                tgt_mask=future,
                tgt_is_causal=True,
                src_key_padding_mask=source == BLANK,
                memory_key_padding_mask=source == BLANK,
            )
            loss = nn.functional.cross_entropy(
                batch.pick(hidden) @ embedding.weight.T, batch.targets, label_smoothing=0.1
            )
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        return work

    return step


def contender(mode: str, corpus: Path, batch_size: int) -> Callable[[int], Work]:
    shape: dict[str, Any] = {"datapath": corpus, "tokenizer": "space", "vocab_size": VOCABULARY}
    shape |= {"device": "cuda:0", "model_type": "small", "batch_size": batch_size}
    if mode.startswith("nn.Transformer"):
        ours = stepper(**shape)
        ours.model.cpu()  # only its batches are used
        return plain_loop(ours, autocast=mode.endswith("bf16"))
    ours = stepper(**shape, train_mode=mode.split()[1], compile=mode.endswith("-compile"))
    return lambda number: ours.step(number, 0.1)[0]


def measure(mode: str, corpus: Path, batch_size: int, warm: Barrier, turn: Lock) -> list[str]:
    """All contenders warm up and compile at once. Then each goes over the same batches again, alone."""
    try:
        step, start = contender(mode, corpus, batch_size), time.perf_counter()
        for number in range(STEPS):
            step(number)
        torch.cuda.synchronize()
    except Exception:
        warm.abort()
        traceback.print_exc()
        raise RuntimeError(f"{mode} failed") from None  # the compiler's errors cannot be sent to the parent
    warming = time.perf_counter() - start
    warm.wait()
    with turn:
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        tokens = sum(step(number).tokens for number in range(STEPS))
        torch.cuda.synchronize()
        speed = tokens / (time.perf_counter() - start)
    return [f"`{mode}`", f"{speed:,.0f}", f"{torch.cuda.max_memory_allocated() / 2**20:,.0f}", f"{warming:.0f}"]


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--batch-size", type=int, default=10_000)
    flags.add_argument("--jobs", type=int, default=len(MODES), help="contenders that share the GPU's memory at a time")
    flags.add_argument("--no-tests", action="store_true")
    args = flags.parse_args()
    if not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU here.")
    if not args.no_tests:
        tests = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-n", "4"]
        subprocess.run(tests, cwd=Path(__file__).parent.parent, check=True)
    context, rows = multiprocessing.get_context("spawn"), []
    with tempfile.TemporaryDirectory() as scratch, context.Manager() as shared:
        corpus = Path(scratch) / "corpus.tsv"
        write_corpus(corpus)
        for first in range(0, len(MODES), args.jobs):
            modes = MODES[first : first + args.jobs]
            common = corpus, args.batch_size, shared.Barrier(len(modes)), shared.Lock()
            with context.Pool(len(modes)) as pool:
                rows += pool.starmap(measure, [(mode, *common) for mode in modes], chunksize=1)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, batches of {args.batch_size} tokens\n")
    table(["`small`", "tokens a second", "peak MiB", "seconds of the first pass"], rows)


if __name__ == "__main__":
    main()
