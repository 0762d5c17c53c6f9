"""Greedy decoding beside CTranslate2 on the `small` shape: the same weights, threads, batches and output lengths.

The weights have had one step of training. Both are held to outputs as long as their sources, so that does not matter.
Each contender has a process of its own, so that no two share a thread pool.
"""

import functools
import multiprocessing
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from common import in_turns, parser, table, transept

from transept import mt
from transept.core.checkpoint.format import Checkpoint
from transept.core.data.config import DataConfig
from transept.core.data.tokenizers import BLANK, EOS
from transept.core.runtime.machine import tune_process
from transept.mt.data.corpus import open_corpus
from transept.mt.decoding.constraints import Constraints
from transept.mt.decoding.search import greedy

Batches = list[list[list[int]]]


@functools.cache
def our_translator(folder: Path, mode: str) -> mt.Translator:
    tune_process()
    return mt.Translator.load(folder / "run", mode=mode, device="cpu")


@functools.cache
def their_translator(folder: Path, mode: str) -> tuple[Any, list[str]]:
    import ctranslate2

    tune_process()
    options = {"compute_type": "float32" if mode == "full" else mode, "intra_threads": torch.get_num_threads()}
    return ctranslate2.Translator(str(folder / mode), **options), Checkpoint.load(folder / "run").tokenizers[0].pieces


def ours(folder: Path, mode: str, batches: Batches) -> None:
    translator = our_translator(folder, mode)
    batched = translator.batched
    vocabulary = replace(batched.vocabulary, banned=torch.cat([batched.vocabulary.banned, torch.tensor([EOS])]))
    for batch in batches:
        length = len(batch[-1])
        source = torch.tensor([[*tokens, EOS] + [BLANK] * (length - len(tokens)) for tokens in batch])
        limits = torch.full((len(batch),), length)
        constraints = Constraints(vocabulary, limits, source[:, :0], limits[:, None].expand(-1, 2))
        with torch.inference_mode():
            assert set(map(len, greedy(batched.engine, source, source != BLANK, constraints))) == {length}


def theirs(folder: Path, mode: str, batches: Batches) -> None:
    translator, pieces = their_translator(folder, mode)
    for batch in batches:
        length, sources = len(batch[-1]), [[pieces[token] for token in tokens] for tokens in batch]
        results = translator.translate_batch(
            sources, beam_size=1, min_decoding_length=length, max_decoding_length=length
        )
        assert {len(result.hypotheses[0]) for result in results} == {length}


def call_in(process: ProcessPoolExecutor, work: Callable[..., None], *arguments: Any) -> None:
    process.submit(work, *arguments).result()


def main() -> None:
    flags = parser(__doc__, "Multi30k's folder")
    flags.add_argument("--rounds", type=int, default=5)
    args = flags.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        options = "-modelType small -maxSteps 1 -batchSize 256 -validBatches 1"
        transept("train", *options.split(), "-datapath", args.data, "-outDir", folder / "run")
        contenders = {}
        for mode, label in (("full", "fp32"), ("int8", "int8")):
            mt.export_ctranslate2(folder / "run", folder / mode, mode=mode)
            for name, work in (("Transept", ours), (f"CTranslate2 {version('ctranslate2')}", theirs)):
                process = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
                contenders[f"{name}, {label}"] = functools.partial(call_in, process, work, folder, mode)
        trained = Checkpoint.load(folder / "run")
        sources = [source for source, _ in open_corpus(args.data, trained.settings.select(DataConfig)).tests[0].read()]
        sentences = sorted(trained.tokenizers[0].encode(sources), key=len)
        batched = [sentences[start : start + 64] for start in range(96, 900, 240)]  # from all over the sorted test set
        alone = [[tokens] for tokens in sentences[62::125]]
        bulk, single = (
            in_turns({name: functools.partial(run, batches) for name, run in contenders.items()}, args.rounds)
            for batches in (batched, alone)
        )
    tokens = sum(len(batch) * len(batch[-1]) for batch in batched)
    rows = ([name, f"{tokens / bulk[name]:,.0f}", f"{1000 * single[name] / len(alone):.0f}"] for name in contenders)
    table(["", "tokens a second, batches of 64", "ms for one sentence"], rows)


if __name__ == "__main__":
    main()
