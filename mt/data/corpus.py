"""A parallel corpus as splits of sentence pairs, wherever it comes from."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from transept.core.data.cache import cached_value, digest, file_digest
from transept.core.data.config import DataConfig
from transept.core.data.folders import Source, excerpt, log_files
from transept.core.data.text import plain_name, read_lines
from transept.core.errors import UserError
from transept.core.runtime.log import log, progress
from transept.mt.data.layout import find_sources
from transept.mt.data.layout import no_split as no_split
from transept.mt.data.notes import Notes
from transept.mt.data.pairs import Pair, clean_text
from transept.mt.data.sample import sample_splits
from transept.mt.data.tables import read_table
from transept.profiling.display import printable

MAX_HELD_OUT = 2000


@dataclass(frozen=True)
class Split:
    """Pairs that can be read any number of times, and are never all in memory."""

    name: str
    reader: Callable[[Notes], Iterable[Pair]]
    identify: Callable[[], str]
    shards: tuple["Split", ...] = ()

    def read(self) -> Iterable[Pair]:
        return self.reader(Notes())

    @cached_property
    def key(self) -> str:
        """A digest of the files and of how they are read, which the cache and a run's fingerprint go by."""
        return self.identify()

    @property
    def count(self) -> int:
        return sum(shard.count for shard in self.shards) if self.shards else self._survey["pairs"]

    def report_rows(self) -> None:
        """Log the rows that are not pairs."""
        for shard in self.shards or (self,):
            Notes(**shard._survey["notes"]).report(shard.name)

    @cached_property
    def _survey(self) -> dict[str, Any]:
        def survey() -> dict[str, Any]:
            notes = Notes()
            pairs = sum(1 for _ in progress("Reading", iterable=self.reader(notes), unit=" pairs", unit_scale=True))
            return {"pairs": pairs, "notes": asdict(notes)}

        return cached_value(digest("survey", self.key), survey)

    def where(self, name: str, indices: set[int], inside: bool) -> "Split":
        """The pairs whose indices are `inside` the set, or else outside it."""

        def read(_: Notes) -> Iterator[Pair]:
            return (pair for index, pair in enumerate(self.read()) if (index in indices) == inside)

        return Split(name, read, lambda: digest(self.key, sorted(indices), inside))


@dataclass(frozen=True)
class Corpus:
    label: str
    train: Split | None
    valid: Split | None
    tests: list[Split] = field(default_factory=list)

    def with_held_out(self, seed: int, test_too: bool = False) -> "Corpus":
        """With a seeded part of the training pairs set aside, if there is no validation split."""
        if self.valid or not self.train:
            return self
        count = self.train.count
        if count < 3:
            raise UserError(f"{self.train.name} holds {count} pairs, too few to train and validate on.")
        size = max(1, min(MAX_HELD_OUT, count // 20))
        chosen = random.Random(seed).sample(range(count), 2 * size if test_too else size)
        also = f", and {size:,} for testing," if test_too else ""
        log.info(f"No validation split: {size:,} of {count:,} pairs are held out for validation{also} by -seed {seed}.")
        tests = [self.train.where("test", set(chosen[size:]), True)] if test_too else self.tests
        train, valid = (
            self.train.where(self.train.name, set(chosen), False),
            self.train.where("valid", set(chosen[:size]), True),
        )
        return replace(self, train=train, valid=valid, tests=tests)


def open_corpus(path: Path | None, config: DataConfig, training: bool = True) -> Corpus:
    """A folder of splits, one file to split, or with no path the built-in sample.

    For `training`, the log says which files and rows are used, and shows the first pair.
    """
    if path is None:
        languages = (config.source_lang, config.target_lang)
        if set(languages) != {"en", "fr"}:
            raise UserError(f"No data was given for {' to '.join(languages)}. Name it with -datapath.")
        order = 1 if languages[0] == "en" else -1
        train, valid, test = (
            in_memory((pair[::order] for pair in pairs), name) for name, pairs in sample_splits().items()
        )
        return Corpus("the built-in synthetic sample", train, valid, [test])
    if path.is_file():
        corpus = Corpus(printable(path.name), _table(path, config), None)
    else:
        sources = find_sources(path, config)
        if training:
            log_files(path, sources)
        trains, valids, tests = ([_open(source, config) for source in found] for found in sources.values())
        corpus = Corpus(printable(path.resolve().name), _joined(trains), _joined(valids), tests)
    for split in (corpus.train, corpus.valid) if training else ():
        if split:
            describe(split, config)
    return corpus.with_held_out(config.seed, test_too=path.is_file())


def describe(split: Split, config: DataConfig) -> None:
    """Log the rows passed over, and the first pair under its languages, so that a wrong direction shows at once."""
    split.report_rows()
    languages = (config.source_lang, config.target_lang)
    for pair in itertools.islice(filter(all, split.read()), 1):
        sides = (f"\n  {language}: {excerpt(text)}" for language, text in zip(languages, pair))
        log.info(f"The first pair of {split.name}:{''.join(sides)}")


def in_memory(examples: Iterable[Any], name: str) -> Split:
    """Pairs of strings; or a torchtext dataset, whose examples have `src` and `trg` as strings or tokens."""
    pairs = []
    for number, example in enumerate(examples, 1):
        where = f"{name}, pair {number}"
        sides = (example.src, example.trg) if hasattr(example, "trg") else example
        if not isinstance(sides, tuple | list) or len(sides) != 2:
            raise UserError(f"{where}: expected (source, target), not {str(example)[:80]!r}.")
        source, target = (clean_text(" ".join(s) if isinstance(s, list) else s, where) for s in sides)
        pairs.append((source, target))
    return Split(name, lambda _: pairs, lambda: digest(pairs))


def read_aligned(source: Path, target: Path, encoding: str) -> Iterator[Pair]:
    """The pairs of two files with one sentence a line."""
    counts, unmatched = [0, 0], False
    for pair in itertools.zip_longest(read_lines(source, encoding), read_lines(target, encoding)):
        if pair[0] is not None and pair[1] is not None:
            counts[0] = counts[1] = counts[0] + 1
            yield pair[0].strip(), pair[1].strip()
        else:
            counts[pair[0] is None] += 1
            unmatched = unmatched or bool((pair[0] or pair[1] or "").strip())  # blank lines at the end are harmless
    if unmatched:
        raise UserError(f"{source} has {counts[0]} lines but {target} has {counts[1]}. They must match line for line.")


def _table(path: Path, config: DataConfig) -> Split:
    how = (plain_name(path).rpartition(".")[2], config.encoding, config.source_lang, config.target_lang, config.columns)
    return Split(printable(path.name), partial(read_table, path, config), lambda: digest(file_digest(path), how))


def _open(source: Source, config: DataConfig) -> Split:
    if len(source.files) == 1:
        return _table(source.files[0], config)
    first, second = source.files
    return Split(
        printable(first.name),
        lambda _: read_aligned(first, second, config.encoding),
        lambda: digest(file_digest(first), file_digest(second), config.encoding),
    )


def _joined(shards: list[Split]) -> Split | None:
    if len(shards) < 2:
        return shards[0] if shards else None
    return Split(
        f"{shards[0].name} and {len(shards) - 1} more",
        lambda _: itertools.chain.from_iterable(shard.read() for shard in shards),
        lambda: digest([shard.key for shard in shards]),
        tuple(shards),
    )
