"""A parallel corpus as splits of sentence pairs, wherever it comes from."""

import itertools
import random
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from transept.core.data.cache import cached_value, digest, file_digest
from transept.core.data.config import DataConfig
from transept.core.data.datasets import split_files
from transept.core.data.text import plain_name, read_lines
from transept.core.errors import UserError
from transept.core.runtime.log import log, progress
from transept.mt.data.pairs import Pair, clean_text
from transept.mt.data.sample import sample_splits
from transept.mt.data.tables import TABLE_SUFFIXES, read_table

MAX_HELD_OUT = 2000


@dataclass(frozen=True)
class Split:
    name: str
    read: Callable[[], Iterable[Pair]]
    identify: Callable[[], str]

    @cached_property
    def key(self) -> str:
        """Changes when the pairs do."""
        return self.identify()

    @cached_property
    def count(self) -> int:
        def count_pairs() -> int:
            return sum(1 for _ in progress("Reading", iterable=self.read(), unit=" pairs", unit_scale=True))

        return cached_value(digest("count", self.key), count_pairs)

    def where(self, name: str, indices: set[int], inside: bool) -> "Split":
        def read() -> Iterator[Pair]:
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


def open_corpus(path: Path | None, config: DataConfig) -> Corpus:
    """A folder of splits, one file to split, or with no path the built-in sample."""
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
        return Corpus(path.name, _table(path, config), None).with_held_out(config.seed, test_too=True)
    trains, valids, tests = (_find_splits(path, split, config) for split in ("train", "valid", "test"))
    for found in (trains, valids):
        if len(found) > 1:
            raise UserError(
                f"Both {found[0].name} and {found[1].name} could be the same split of {path}. Move one away."
            )
    if not (trains or valids or tests):
        raise no_split(path, "train", config)
    return Corpus(path.resolve().name, next(iter(trains), None), next(iter(valids), None), tests).with_held_out(
        config.seed
    )


def no_split(folder: Path, split: str, config: DataConfig) -> UserError:
    held = sorted(path.name for path in folder.iterdir())
    return UserError(
        f"{folder} has neither {split}.{config.source_lang} with {split}.{config.target_lang}, "
        f"nor {split}.tsv, .csv or .jsonl. "
        f"It holds {', '.join(held[:12]) or 'nothing'}{', …' if len(held) > 12 else ''}. "
        "Check -sourceLang and -targetLang, or give -datapath one table."
    )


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
    return Split(name, lambda: pairs, lambda: digest(pairs))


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
    return Split(path.name, partial(read_table, path, config), lambda: digest(file_digest(path), how))


def _aligned(source: Path, target: Path, encoding: str) -> Split:
    read = partial(read_aligned, source, target, encoding)
    return Split(source.name, read, lambda: digest(file_digest(source), file_digest(target), encoding))


def _find_splits(folder: Path, split: str, config: DataConfig) -> list[Split]:
    files = split_files(folder, split)
    found = [_table(path, config) for path in files if plain_name(path).endswith(TABLE_SUFFIXES)]
    languages, encoding = (config.source_lang, config.target_lang), config.encoding
    for suffixes in (languages, ("src", "tgt"), ("src", "trg"), ("source", "target")):
        sources, targets = (_by_stem(files, suffix) for suffix in suffixes)
        if sources.keys() & targets.keys() and suffixes[0] != suffixes[1]:
            if config.columns:
                raise UserError(f"-columns is for tables, but {folder} has one file a language. Leave it out.")
            return found + [_aligned(sources[stem], targets[stem], encoding) for stem in sources if stem in targets]
    if not found and split != "test" and any(_by_stem(files, lang) for lang in languages):
        raise no_split(folder, split, config)
    return found or [_table(path, config) for path in files if re.fullmatch(r"[^.]+\.txt", plain_name(path))]


def _by_stem(files: list[Path], language: str) -> dict[str, Path]:
    stems: dict[str, Path] = {}
    for path in files:
        if match := re.fullmatch(rf"(.+)\.{re.escape(language.lower())}(\.txt)?", plain_name(path)):
            if match[1] in stems:
                raise UserError(f"Both {stems[match[1]]} and {path} could be the same text. Move one away.")
            stems[match[1]] = path
    return stems
