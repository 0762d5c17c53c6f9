"""The GPU tests, then each train mode, compiled and not, against a plain nn.Transformer loop. It downloads nothing."""

import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from common import parser, table
from steps import stepper
from torch import nn

from transept.core.attention.kernels import steady_kernels
from transept.core.embeddings import sinusoids
from transept.core.step import Stepper
from transept.core.task import Work
from transept.core.tokenizers import BLANK

VOCABULARY, STEPS = 32_000, 40


def write_corpus(path: Path) -> None:
    chance = random.Random(0)
    with path.open("w") as file:
        for _ in range(40_000):
            length = chance.randint(8, 50)
            sides = (
                " ".join(f"w{chance.randrange(VOCABULARY)}" for _ in range(length + chance.randint(-4, 4)))
                for _ in range(2)
            )
            file.write("\t".join(sides) + "\n")


def plain_loop(ours: Stepper, autocast: bool) -> Callable[[int], Work]:
    """Our shape and batches in a plain loop, with fused Adam and our choice of attention kernels."""
    s = ours.settings
    network = nn.Transformer(
        s.d_model,
        s.heads,
        s.encoder_layers,
        s.decoder_layers,
        s.d_ff,
        s.dropout,
        batch_first=True,
        norm_first=True,
    ).cuda()
    embedding = nn.Embedding(VOCABULARY, s.d_model).cuda()
    nn.init.normal_(embedding.weight, std=s.d_model**-0.5)
    waves, parameters = (
        sinusoids(torch.arange(256), s.d_model).float().cuda(),
        [*network.parameters(), embedding.weight],
    )
    optimizer = torch.optim.Adam(parameters, 1e-4, (0.9, 0.98), 1e-9, fused=True)

    def step(number: int) -> Work:
        work = ours.loader.load(*divmod(number, ours.task.steps_per_epoch), 1)
        batch: Any = work.batches[0]
        source, _, target = batch.inputs
        x, y = (
            nn.functional.dropout(embedding(t) * s.d_model**0.5 + waves[: t.shape[1]], s.dropout)
            for t in (source, target)
        )
        future = nn.Transformer.generate_square_subsequent_mask(y.shape[1], y.device)
        with torch.autocast("cuda", torch.bfloat16, autocast), steady_kernels():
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


def measure(name: str, step: Callable[[int], Work]) -> list[str]:
    """The second pass over the same batches, so that compiling is not in the time."""
    start, marks, tokens = time.perf_counter(), [], 0
    for _ in range(2):
        torch.cuda.reset_peak_memory_stats()
        tokens = sum(step(number).tokens for number in range(STEPS))
        torch.cuda.synchronize()
        marks.append(time.perf_counter())
    return [
        name,
        f"{tokens / (marks[1] - marks[0]):,.0f}",
        f"{torch.cuda.max_memory_allocated() / 2**20:,.0f}",
        f"{marks[0] - start:.0f}",
    ]


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--batch-size", type=int, default=10_000)
    flags.add_argument("--no-tests", action="store_true")
    args = flags.parse_args()
    if not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU here.")
    if not args.no_tests:
        subprocess.run(
            [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-n", "4"],
            cwd=Path(__file__).parent.parent,
            check=True,
        )
    with tempfile.TemporaryDirectory() as scratch:
        write_corpus(Path(scratch) / "corpus.tsv")
        shape: dict[str, Any] = {
            "device": "cuda:0",
            "datapath": f"{scratch}/corpus.tsv",
            "tokenizer": "space",
            "vocab_size": VOCABULARY,
        }
        shape |= {"model_type": "small", "batch_size": args.batch_size}

        def plain(autocast: bool) -> Callable[[int], Work]:
            ours = stepper(**shape)
            ours.model.cpu()  # only its batches are used
            return plain_loop(ours, autocast)

        def transept(**options: Any) -> Callable[[int], Work]:
            ours = stepper(**shape, **options)
            return lambda number: ours.step(number, 0.1)[0]

        rows = [measure(f"`nn.Transformer`, {name}", plain(name == "bf16")) for name in ("fp32", "bf16")]
        for mode in ("none", "automp", "manmp"):
            for compiled in (False, True):
                torch.compiler.reset()
                rows.append(
                    measure(
                        f"`-trainMode {mode}{' -compile' * compiled}`",
                        transept(train_mode=mode, compile=compiled),
                    )
                )
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, batches of {args.batch_size} tokens\n")
        table(["`small`", "tokens a second", "peak MiB", "seconds of the first pass"], rows)


if __name__ == "__main__":
    main()
