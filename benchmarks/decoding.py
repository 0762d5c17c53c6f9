"""Greedy decoding beside CTranslate2 on the `small` shape: the same weights, threads, batches and output lengths.

The weights have had one step of training. Both are held to outputs as long as their sources, so that does not matter.
"""

import tempfile
from functools import partial
from pathlib import Path

import ctranslate2
import torch
from common import in_turns, parser, table, transept

from transept import mt
from transept.core.machine import tune_process
from transept.core.tokenizers import BLANK, BOS, EOS
from transept.mt.corpus import open_corpus
from transept.mt.search import Rules, greedy

Batches = list[list[list[int]]]


@torch.inference_mode()
def ours(translator: mt.Translator, batches: Batches) -> None:
    silent = torch.zeros(len(translator.target_tokenizer), dtype=torch.bool)
    for batch in batches:
        length = len(batch[-1])
        source = torch.tensor([[*tokens, EOS] + [BLANK] * (length - len(tokens)) for tokens in batch])
        rules = Rules(torch.full((len(batch),), length), source[:, :0], silent, torch.tensor([BLANK, BOS, EOS]))
        assert {len(said) for said in greedy(translator.model, source, source != BLANK, rules)} == {length}


def theirs(translator: ctranslate2.Translator, pieces: list[str], batches: Batches) -> None:
    for batch in batches:
        length = len(batch[-1])
        results = translator.translate_batch(
            [[pieces[token] for token in tokens] for tokens in batch],
            beam_size=1,
            min_decoding_length=length,
            max_decoding_length=length,
        )
        assert {len(result.hypotheses[0]) for result in results} == {length}


def main() -> None:
    flags = parser(__doc__, "Multi30k's folder")
    flags.add_argument("--rounds", type=int, default=5)
    args = flags.parse_args()
    tune_process()
    with tempfile.TemporaryDirectory() as scratch:
        options = (
            "-modelType",
            "small",
            "-maxSteps",
            1,
            "-batchSize",
            256,
            "-validBatches",
            1,
            "-outDir",
            Path(scratch) / "run",
        )
        model = transept("train", "-datapath", args.data, *options)["folder"]
        contenders = {}
        for mode, compute in (("full", "float32"), ("int8", "int8")):
            translator = mt.Translator.load(model, mode=mode, device="cpu")
            mt.export_ctranslate2(model, Path(scratch) / mode, mode=mode)
            peer = ctranslate2.Translator(
                str(Path(scratch) / mode), compute_type=compute, intra_threads=torch.get_num_threads()
            )
            contenders[f"Transept, {compute}"] = partial(ours, translator)
            contenders[f"CTranslate2 {ctranslate2.__version__}, {compute}"] = partial(
                theirs, peer, translator.target_tokenizer.pieces
            )
    sources = [source for source, _ in open_corpus(args.data, translator.settings).tests[0].read()]
    sentences = sorted(translator.source_tokenizer.encode(sources), key=len)
    batched = [sentences[start : start + 64] for start in range(96, 900, 240)]  # from all over the sorted test set
    alone = [[tokens] for tokens in sentences[62::125]]
    bulk, single = (
        in_turns({name: partial(run, batches) for name, run in contenders.items()}, args.rounds)
        for batches in (batched, alone)
    )
    tokens = sum(len(batch) * len(batch[-1]) for batch in batched)
    rows = ([name, f"{tokens / bulk[name]:,.0f}", f"{1000 * single[name] / len(alone):.0f}"] for name in contenders)
    table(["", "tokens a second, batches of 64", "ms for one sentence"], rows)


if __name__ == "__main__":
    main()
