"""Translate text: one line out for each line in."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transept.cli.flags import Parser, add_inference, add_search, inference_options, search_options
from transept.cli.streams import input_groups, output_writer, refuse_overwrite
from transept.core.data.text import read_lines
from transept.core.errors import UserError
from transept.core.runtime.log import log, progress


def parser() -> Parser:
    flags = Parser("translate", __doc__, "-trainedModel M [flags]")
    add_inference(flags)
    flags.flag("input", "source text (default: standard input)")
    flags.flag("output", "where the translations go (default: standard output)")
    flags.flag("encoding", "encoding of input that does not announce its own", default="utf-8", metavar="NAME")
    add_search(flags)
    flags.flag("n_best", "write this many hypotheses a line instead, as: line number, score, text", type=int)
    flags.flag("prefixes", "a file with the start of each line's translation")
    flags.flag("score", "score this file's translations instead, as: log-probability, tokens")
    return flags


def run(arguments: list[str]) -> None:
    args = parser().read(arguments)
    search = search_options(args)
    if args.score and (args.n_best or args.prefixes or search.keys() - {"batch_size"}):
        raise UserError("-score does no search. Leave out -beam, -lengthPenalty, -nBest and -prefixes.")

    from transept.core.checkpoint.format import checkpoint_path
    from transept.core.runtime.machine import tune_process
    from transept.mt.decoding.translator import LineError, Translator

    refuse_overwrite(args.output, args.input, args.prefixes, args.score, checkpoint_path(args.trained_model))
    tune_process()
    translator = Translator.load(args.trained_model, **inference_options(args))
    if translator.description != "fp32":
        log.info(f"Running as {translator.description}.")
    beside = args.score or args.prefixes
    partners = read_lines(Path(beside), args.encoding) if beside else iter(())
    done = 0
    with output_writer(args.output) as write, progress("Translating", bool(args.output), unit=" lines") as bar:
        for lines in input_groups(args.input, args.encoding):
            given = list(itertools.islice(partners, len(lines))) if beside else None
            if given is not None and len(given) < len(lines):
                raise UserError(f"{beside} ends at line {done + len(given)}, before the input does.")
            try:
                write("".join(f"{answer}\n" for answer in _answers(translator, args, search, lines, given, done)))
            except LineError as error:
                raise LineError(done + error.number, error.fault) from None
            done += len(lines)
            bar.update(len(lines))
        if any(line.strip() for line in partners):
            raise UserError(f"{beside} has more lines than the input's {done}.")


def _answers(
    translator: Any, args: Any, search: dict[str, Any], lines: list[str], given: list[str] | None, done: int
) -> Iterator[str]:
    if args.score:
        yield from (f"{score:.4f}\t{tokens}" for score, tokens in translator.score(lines, given, **search))
    elif args.n_best is not None:
        for number, found in enumerate(translator.n_best(lines, args.n_best, prefixes=given, **search), done + 1):
            yield from (f"{number}\t{hypothesis.score:.4f}\t{hypothesis.text}" for hypothesis in found)
    else:
        yield from translator.translate(lines, prefixes=given, **search)
