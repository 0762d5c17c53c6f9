"""Rebuilds the record of a translation run of format 1, which drew its held-out pairs by their row numbers.

The draw is replayed, and trusted only if the result has the fingerprint that the run stored. So the keys below are
frozen: they are those of the cache at that time.
"""

import hashlib
import itertools
import random
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from transept.core.checkpoint.earlier_runs import EarlierRun, rebuilt
from transept.core.checkpoint.paths import checkpoint_path
from transept.core.errors import UserError
from transept.core.runtime.cache import cache_root, digest, file_digest
from transept.core.settings import Settings
from transept.core.text.config import DataConfig
from transept.core.text.datasets import IN_PYTHON, locate_data
from transept.core.text.reading import read_lines
from transept.core.text.seen import Seen, distinct, is_among
from transept.mt.corpus.checks import dropped_pairs, faults_to_drop
from transept.mt.corpus.files import Corpus, read_corpus
from transept.mt.corpus.holding_out import with_trained
from transept.mt.corpus.measures import MEASURES, first_occurrences, has_text, marked, pair_prints
from transept.mt.corpus.preparing import GivenPairs, corpus_of_pairs, sample_corpus
from transept.mt.corpus.split import Split
from transept.mt.directions import directions_of
from transept.mt.formats.corpora import format_of, root_format, suffix_of
from transept.mt.formats.notes import Notes
from transept.mt.formats.pairs import Pair
from transept.mt.formats.tables import delimited, xlsx
from transept.mt.formats.tables.quoting import has_quoted_header
from transept.mt.formats.tables.rows import TITLE_ROWS, row_pairs
from transept.mt.formats.xml import xliff


@dataclass(frozen=True)
class _Part:
    config: DataConfig
    path: Path | None
    corpus: Corpus
    kept: np.ndarray  # the mask of the training pairs that were trained on
    held: dict[str, np.ndarray]  # the measures of the validation and the test pairs
    keys: tuple[str, str]  # of the training and the validation split


def completed(seen: Seen, now: Settings, given: GivenPairs | None = None, resuming: bool = False) -> Seen:
    """The record, with that of any earlier run rebuilt. Its corpus may have moved to where the settings `now` say."""
    if not (resuming and seen.pending):
        return rebuilt(seen, lambda run: _rebuild(run, now, given))
    own: list[Seen] = []

    def rebuild(run: EarlierRun) -> Seen:
        own.append(_rebuild(run, now, given, resuming=not own))
        return own[-1]

    # The run goes on with the validation pairs that its best checkpoint was chosen by.
    return replace(rebuilt(seen, rebuild), valid=own[0].valid, test=own[0].test, reserved=own[0].reserved)


def _rebuild(run: EarlierRun, now: Settings, given: GivenPairs | None, resuming: bool = False) -> Seen:
    then = run.settings
    moved = replace(then, datapath=IN_PYTHON if given else now.datapath, dataset=now.dataset)
    places = (
        [replace(moved, mix_with=now.mix_with, teacher=now.teacher, resume=now.resume)] if resuming else [then, moved]
    )
    # The old reading comes first. Today's may have a few rows fewer, and still draw the same row numbers.
    for s, as_then in itertools.product(places if run.fingerprint else (), (True, False)):
        with suppress(UserError):
            parts = list(_parts(s, run.by_source, given, as_then))
            if _fingerprint(parts, s, run) == run.fingerprint:
                return _record(parts)
    if resuming:
        raise UserError(
            "The data is not what this run was trained on, or its rows are read differently today. "
            "Point -datapath at the original, or fine-tune on the new data with -initFrom."
        )
    try:
        parts = list(_parts(then, run.by_source, None, as_then=False))
    except UserError:
        names = (then.dataset or then.datapath, *then.mix_with)
        return Seen(unrecorded=tuple(Path(name).name for name in names))
    # The user's own splits are taken as they are now. Where pairs were drawn, any may have been trained on.
    drawn = tuple(part.corpus.label for part in parts if not part.corpus.valid)
    parts = [p if p.corpus.valid else replace(p, kept=np.ones_like(p.kept), held={}) for p in parts]
    return replace(_record(parts), unrecorded=drawn)


def _record(parts: list[_Part]) -> Seen:
    seen, readings = Seen(), {}
    for part in reversed(parts):  # a corpus was read by position in its first direction
        assert part.corpus.train
        seen, config = with_trained(seen, part.corpus.train, part.kept), part.config
        if part.path:
            readings[str(part.path.resolve())] = {
                "languages": [config.source_lang, config.target_lang],
                "columns": [*config.columns],
                "encoding": config.encoding,
                "digest": file_digest(part.path) if part.path.is_file() else "",
            }
    valid, test = (distinct(pair_prints(p.held[role]) for p in parts if role in p.held) for role in ("valid", "test"))
    sources = distinct(pairs["source_print"] for p in parts if not p.corpus.valid for pairs in p.held.values())
    return replace(seen, valid=valid, test=test, reserved=sources[~is_among(sources, seen.trained)], readings=readings)


def _parts(s: Settings, by_source: bool, given: GivenPairs | None, as_then: bool) -> Iterator[_Part]:
    """The run's parts, split as they were. They are read as today, or `as_then` where that differed."""
    config = s.select(DataConfig)
    if s.dataset and not (cache_root() / "datasets" / s.dataset.lower()).is_dir() and not s.resume:
        raise UserError("Nothing is downloaded just to be looked at.")
    if s.datapath == IN_PYTHON and given:
        corpus = corpus_of_pairs(*given)
        yield _split(corpus, corpus.splits[0].key, None, config, by_source)
    paths = [] if s.datapath == IN_PYTHON and given else [locate_data(config, of_a_model=True)]
    paths += [locate_data(replace(config, datapath=name, dataset="")) for name in s.mix_with]
    for path, (source, target) in itertools.product(paths, directions_of(s)):
        own = replace(config, source_lang=source, target_lang=target)
        try:
            corpus = read_corpus(path, own) if path else sample_corpus(own)
            key = corpus.train.key if corpus.train else ""
            if as_then and (earlier := _as_read_then(corpus, own)):
                corpus = replace(corpus, train=earlier)
            elif as_then:  # the first release read only the first of a split's shards
                train, valid = (split and split.parts[0] for split in (corpus.train, corpus.valid))
                corpus, key = replace(corpus, train=train, valid=valid), train.key if train else ""
            yield _split(corpus, key, path, own, by_source)
        except UserError:
            if not s.mix_with:  # in a mixture, a corpus need not have every direction
                raise


def _as_read_then(corpus: Corpus, config: DataConfig) -> Split | None:
    """The training split, if it is one file of a format whose rows are counted differently today.

    That is XLIFF; tables, whose errors were text; and TSV, which had a row on each line unless its header was quoted.
    """
    if not (train := corpus.train) or train.shards or not corpus.files:
        return None
    path = corpus.files[0]
    format = format_of(path) or (corpus.one_file and (root_format(path) or "delimited"))
    if format == "xliff":
        units = partial(xliff.read, path, config, every_unit=True)
        return Split(path.name, units, lambda: digest("every unit", train.key), parsed_once=True)
    if format not in ("delimited", "xlsx"):
        return None

    def read(notes: Notes) -> Iterator[Pair]:
        if format == "xlsx":
            return xlsx.read(path, config, notes, every_row=True)
        head = itertools.islice(read_lines(path, config.encoding), TITLE_ROWS)
        if suffix_of(path) == "csv" or has_quoted_header([*head]):
            return delimited.read(path, config, notes, every_row=True)
        lines = enumerate(read_lines(path, config.encoding), 1)
        return row_pairs(path, ((number, line.split("\t")) for number, line in lines), config, notes, every_row=True)

    return Split(path.name, read, lambda: digest("every row", train.key), parsed_once=format == "xlsx")


def _split(corpus: Corpus, key: str, path: Path | None, config: DataConfig, by_source: bool) -> _Part:
    if not (train := corpus.train) or (train.count < 3 and not corpus.valid):
        raise UserError(f"{corpus.label} has no training split.")
    held, tests = {}, []
    for split in corpus.tests:
        with suppress(UserError):  # training did without a broken test split
            tests.append(_measures(split))
    held["test"], left_out = np.concatenate([np.zeros(0, MEASURES), *tests]), np.zeros(train.count, bool)
    if corpus.valid:
        held["valid"], valid_key = _measures(corpus.valid), corpus.valid.key
    if faults := faults_to_drop(config):
        left_out = dropped_pairs(train, [], config)[0]
        if "leaks" in faults:
            left_out |= _with_sources(train, [pairs[has_text(pairs)] for pairs in held.values()])
    if not corpus.valid:
        masks, by_source = _draw(train, config.seed, 1 + corpus.one_file, by_source)
        drawn = [_measures(train, mask) for mask in masks]
        held, valid_key = held | dict(zip(("valid", "test"), drawn)), _subset_key(key, masks[0], inside=True)
        left_out |= _with_sources(train, drawn) if by_source else np.logical_or.reduce(masks)
    train_key = _subset_key(key, left_out, inside=False) if faults or not corpus.valid else key
    return _Part(config, path, corpus, ~left_out, held, (train_key, valid_key))


def _draw(train: Split, seed: int, splits: int, by_source: bool) -> tuple[list[np.ndarray], bool]:
    """Each held-out split's mask, and whether it was drawn among the first rows of each source."""
    firsts = first_occurrences(train.measures, train.count, lambda measures: measures["source"])
    by_source = by_source and bool(firsts.sum() > splits)
    rows = np.flatnonzero(firsts) if by_source else np.arange(train.count)
    chosen = random.Random(seed).sample(range(len(rows)), splits * max(1, min(2000, len(rows) // 20)))
    masks = np.zeros((splits, train.count), bool)
    np.put_along_axis(masks, rows[chosen].reshape(splits, -1), True, 1)
    return list(masks), by_source


def _measures(split: Split, mask: np.ndarray | None = None) -> np.ndarray:
    chunks, done = [np.zeros(0, MEASURES)], 0
    for chunk in split.measures():
        chunks.append(chunk if mask is None else chunk[mask[done : done + len(chunk)]])
        done += len(chunk)
    return np.concatenate(chunks)


def _with_sources(train: Split, held: list[np.ndarray]) -> np.ndarray:
    sources = distinct(pairs["source"] for pairs in held)
    return marked(train.measures(), lambda chunk: is_among(chunk["source"], sources))


def _subset_key(key: str, rows: np.ndarray, inside: bool) -> str:
    listed = rows.sum() <= 4000
    chosen = np.flatnonzero(rows).tolist() if listed else hashlib.sha256((rows == inside).tobytes()).hexdigest()
    return digest(key, chosen, inside)


def _fingerprint(parts: list[_Part], s: Settings, run: EarlierRun) -> str:
    keys = []
    for part in parts:
        (train, valid), languages = part.keys, (part.config.source_lang, part.config.target_lang)
        if s.teacher:
            teacher, longest = file_digest(checkpoint_path(s.teacher[0])), min(64 * s.max_length, 200_000)
            train = digest("distilled", teacher, s.teacher_beam, languages, longest, train)
        if s.augment:
            train = digest("augmented", 1, train, languages, s.augment, s.seed)
        states = [
            state | {"direction": languages} if state["kind"] == "imported" else state for state in run.tokenizers
        ]
        keys += [digest("pairs", key, states, s.max_length) for key in (train, valid)]
    return digest(*keys)
