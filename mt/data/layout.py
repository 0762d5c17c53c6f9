"""The tables and aligned files in a parallel corpus's folder, and the split that each belongs to."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from transept.core.data.config import DataConfig
from transept.core.data.folders import SPLITS, Source, sources_of, split_named, visible_files
from transept.core.data.languages import best_matches
from transept.core.data.text import plain_name
from transept.core.errors import UserError
from transept.mt.data.tables import TABLE_SUFFIXES

_SIDE_SUFFIXES = (("src", "tgt"), ("src", "trg"), ("source", "target"))


def find_sources(folder: Path, config: DataConfig) -> dict[str, list[Source]]:
    """For each split, what to read."""
    files, languages = visible_files(folder), (config.source_lang, config.target_lang)
    tables = [_table(path) for path in files if plain_name(path).endswith(TABLE_SUFFIXES)]
    texts = [path for path in files if not plain_name(path).endswith(TABLE_SUFFIXES)]
    aligned: list[Source] = []
    for suffixes in (languages, *_SIDE_SUFFIXES):
        covered = {split_named(source.stem)[1] for source in aligned}
        aligned += [source for source in _aligned(texts, *suffixes) if split_named(source.stem)[1] not in covered]
    chosen = {split: sources_of(split, tables + aligned) for split in SPLITS}
    chosen["train"] = chosen["train"] or _unnamed(aligned or tables)
    for split in SPLITS:
        if chosen[split]:
            continue
        named = [path for path in texts if split_named(plain_name(path)) in ((0, split), (1, split))]
        if split != "test" and any(_by_stem(named, language) for language in languages):  # its other side is missing
            raise no_split(folder, split, config)
        chosen[split] = sources_of(split, (_table(p) for p in named if re.fullmatch(r"[^.]+\.txt", plain_name(p))))
    if config.columns and any(len(source.files) == 2 for sources in chosen.values() for source in sources):
        raise UserError(f"-columns is for tables, but {folder} has one file a language. Leave it out.")
    if not any(chosen.values()):
        raise no_split(folder, "train", config)
    return chosen


def no_split(folder: Path, split: str, config: DataConfig) -> UserError:
    held = sorted(path.name for path in folder.iterdir())
    return UserError(
        f"{folder} has neither {split}.{config.source_lang} with {split}.{config.target_lang}, "
        f"nor {split}.tsv, .csv or .jsonl. "
        f"It holds {', '.join(held[:12]) or 'nothing'}{', …' if len(held) > 12 else ''}. "
        "Check -sourceLang and -targetLang, or give -datapath one table."
    )


def _table(path: Path) -> Source:
    stem, _, suffix = plain_name(path).rpartition(".")
    return Source(stem, (path,), suffix)


def _unnamed(sources: list[Source]) -> list[Source]:
    """The sources whose names state no split, as europarl-v7.fr-en. They are the training data if nothing else is."""
    unnamed = sorted((source for source in sources if not split_named(source.stem)[1]), key=lambda s: f"{s.stem}.")
    for first, second in itertools.pairwise(unnamed):
        if f"{second.stem}.".startswith(f"{first.stem}."):  # as corpus and corpus.tok
            raise UserError(
                f"{first.files[0]} and {second.files[0]} could be two versions of one corpus. "
                "Move one away, or start the name of the one to learn from with train."
            )
    return unnamed


def _aligned(files: list[Path], source_lang: str, target_lang: str) -> list[Source]:
    sources, targets = _by_stem(files, source_lang), _by_stem(files, target_lang)
    pairs = []
    for stem in sources:
        if stem in targets and sources[stem] != targets[stem]:
            for rivals in (sources[stem], targets[stem]):
                if len(rivals) > 1:
                    raise UserError(f"Both {rivals[0]} and {rivals[1]} could be the same text. Move one away.")
            pairs.append(Source(stem, (sources[stem][0], targets[stem][0])))
    return pairs


def _by_stem(files: list[Path], language: str) -> dict[str, list[Path]]:
    """The files in a language, by the rest of their names. Of those with one stem, only the best matches are kept."""
    found: dict[str, list[tuple[int, str, Path]]] = {}
    for path in files:
        readings = _readings(plain_name(path).removesuffix(".txt"))
        for rank, stem, label in itertools.islice((r for r in readings if best_matches(language, [r[2]])), 1):
            found.setdefault(stem, []).append((rank, label, path))
    best = {}
    for stem, matches in found.items():
        usual = [match for match in matches if match[0] == min(matches)[0]]
        best[stem] = [usual[index][2] for index in best_matches(language, [label for _, label, _ in usual])]
    return best


def _readings(name: str) -> Iterator[tuple[int, str, str]]:
    """The ways to read a name as a stem and a language, each after its rank: train.en, train_en, en.train, english."""
    stem, _, label = name.rpartition(".")
    yield 0, stem, label
    for separator in re.finditer("[_-]", name):
        yield 1, name[: separator.start()], name[separator.end() :]
    if split_named(label)[1]:
        yield 2, label, stem
