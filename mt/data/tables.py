"""Sentence pairs from a table: TSV, CSV or JSON Lines."""

import csv
import functools
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from transept.core.data.config import DataConfig
from transept.core.data.languages import parse_language
from transept.core.data.text import plain_name, read_lines
from transept.core.errors import UserError
from transept.core.runtime.log import log
from transept.mt.data.pairs import Pair, clean_text

Row = tuple[int, list[str]]  # a line's number and its cells

TABLE_SUFFIXES = (".tsv", ".csv", ".jsonl", ".ndjson")
_LOOKAHEAD, _TITLE_ROWS = 200, 10
_CREDIT = re.compile(r"\bCC[- ]?(BY|0)|attribution|https?://|©", re.IGNORECASE)
_CSV_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)+"')
SOURCE, TARGET = "source src input original", "target tgt trg output translation reference"
_NAME_COLUMNS = "Add a header that names the languages, or give -columns, as in -columns 1 2."


def read_table(path: Path, config: DataConfig) -> Iterator[Pair]:
    if len(config.columns) not in (0, 2) or len(set(config.columns)) == 1:
        raise UserError("-columns takes two different columns: the source's, then the target's.")
    lines = read_lines(path, config.encoding)
    if plain_name(path).endswith((".jsonl", ".ndjson", ".json")):
        return _json_pairs(path, lines, config)
    head = list(itertools.islice(lines, _LOOKAHEAD))
    lines = itertools.chain(head, lines)
    rows: Iterable[Row]
    if plain_name(path).endswith(".csv"):
        rows = _csv_rows(path, lines, _separator(path, head))
    elif _has_quoted_header(head):
        rows = _csv_rows(path, lines, "\t")
    else:
        if any(_CSV_QUOTED.fullmatch(cell) for line in head for cell in line.split("\t")):
            _warn_of_quotes(path)
        rows = ((number, line.split("\t")) for number, line in enumerate(lines, 1))
    return _row_pairs(path, _filled(rows), config)


def _names_languages(cells: list[str]) -> bool:
    """Whether a row reads as a header: two of its cells name a language or a side."""
    codes = [parse_language(cell).code for cell in cells if cell.replace("_", "").isalpha()]
    return sum(len(code) == 2 or code in f"{SOURCE} {TARGET}".split() for code in codes) > 1


def _find_column(labels: list[str], language: str, side: str) -> int | None:
    """The one label that names the language, or else its side."""
    names = [re.sub(r"^(text|sentence)[ _-]|[ _-](text|sentence)$", "", label.casefold()) for label in labels]
    found = (
        [i for i, label in enumerate(labels) if label.casefold() == language.casefold()]
        or [i for i, name in enumerate(names) if parse_language(name) == parse_language(language)]
        or [i for i, name in enumerate(names) if name in side.split()]
    )
    return found[0] if len(found) == 1 else None


def _has_quoted_header(head: list[str]) -> bool:
    """Quotes in a TSV are text, unless its header shows that the program which wrote it quotes every cell."""
    rows = (re.findall(r'(?:^|\t)"([^"\t]*)"(?=\t|$)', line) for line in head[:_TITLE_ROWS])
    return any(map(_names_languages, rows))


@functools.cache  # a table is read several times
def _warn_of_quotes(path: Path) -> None:
    log.warning(
        f"{path} has cells quoted as a spreadsheet does, but in a TSV quotes are text. To drop them, name it .csv."
    )


def _filled(rows: Iterable[Row]) -> Iterator[Row]:
    """Rows without their padding and empty last cells; empty rows are dropped."""
    for number, cells in rows:
        cells = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield number, cells


def _separator(path: Path, head: list[str]) -> str:
    if head and (stated := re.fullmatch(r"sep=(.)", head[0])):
        return stated[1]

    def regularity(separator: str) -> tuple[bool, int, int]:
        """Whether it makes a header, how many rows it splits alike, and how few stray quotes it leaves."""
        try:
            rows = list(csv.reader((line.replace("\r", " ") + "\n" for line in head), delimiter=separator))
        except csv.Error:
            return False, 0, 0
        header = any(map(_names_languages, rows[:_TITLE_ROWS]))
        alike = max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)
        return header, alike, -sum(cell.count('"') for row in rows for cell in row)

    best, second, *_ = sorted(",;\t|", key=regularity, reverse=True)
    if regularity(best) == regularity(second) and regularity(best)[1]:
        raise UserError(
            f"{path}: both {best!r} and {second!r} could separate its columns. Make the first line sep={best}"
        )
    return best


def _csv_rows(path: Path, lines: Iterable[str], separator: str) -> Iterator[Row]:
    feed = (line.replace("\r", " ") + "\n" for line in lines)
    reader = csv.reader(feed, delimiter=separator, strict=True, skipinitialspace=True)
    start = 1
    try:
        for cells in reader:
            if start > 1 or not (cells and cells[0].startswith("sep=")):
                yield start, [cell.replace("\n", " ") for cell in cells]
            start = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise UserError(
                f"{path}, line {start}: a cell runs on for over {csv.field_size_limit():,} characters. "
                "Close its quote, or shorten it."
            ) from None
        raise UserError(
            f"{path}, line {start}: broken CSV quoting ({error}). A quote inside a cell is written twice."
        ) from None


def _row_pairs(path: Path, rows: Iterator[Row], config: DataConfig) -> Iterator[Pair]:
    head = list(itertools.islice(rows, _LOOKAHEAD))
    if not head:
        return
    start, header, columns = _find_header(path, head, config)
    body = [cells for _, cells in head[start:] if len(cells) > 1]
    width = len(header) or min(Counter(map(len, body)).items(), key=lambda item: (-item[1], item[0]))[0]
    if config.columns and all(column.isdecimal() for column in config.columns):
        columns = int(config.columns[0]) - 1, int(config.columns[1]) - 1
        if not (0 <= min(columns) <= max(columns) < width):
            raise UserError(f"{path} has columns 1 to {width}, so -columns {' '.join(config.columns)} does not fit.")
    source, target = columns or _text_columns(path, [cells for cells in body if len(cells) == width])
    for number, cells in itertools.chain(head[start:], rows):
        if len(cells) > width and not all(map(_CREDIT.search, cells[width:])):
            raise UserError(
                f"{path}, line {number}: {len(cells)} columns, where the table has {width}. "
                "Remove the separator from that text, or quote the cell in a CSV."
            )
        if cells != header:  # joined files repeat it
            cells += [""] * (width - len(cells))
            yield cells[source], cells[target]


def _find_header(path: Path, head: list[Row], config: DataConfig) -> tuple[int, list[str], tuple[int, int] | None]:
    """Where the data starts, the header if there is one, and the two columns that it names."""
    wide = [index for index, (_, cells) in enumerate(head) if len(cells) > 1]
    if not wide:
        raise UserError(
            f"{path} has one column, but a table of pairs needs two, separated by tabs (or commas, in a .csv). "
            "For one file a language, give -datapath the folder that holds train.<language> files."
        )
    for index in wide[:_TITLE_ROWS]:
        if columns := _named_columns(head[index][1], config):
            return index + 1, head[index][1], columns
    number, first = head[wide[0]]
    numbered = config.columns and all(column.isdecimal() for column in config.columns)
    names_languages = _names_languages(first)
    if (names_languages or config.columns) and not numbered:
        raise _not_named(f"{path}, line {number}: the header", first, config)
    return (wide[0] + 1, first, None) if names_languages else (wide[0], [], None)


def _named_columns(labels: list[str], config: DataConfig) -> tuple[int, int] | None:
    named = config.columns and not all(column.isdecimal() for column in config.columns)
    names, sides = (config.columns, ("", "")) if named else ((config.source_lang, config.target_lang), (SOURCE, TARGET))
    source, target = (_find_column(labels, name, side) for name, side in zip(names, sides))
    return None if source is None or target is None or source == target else (source, target)


def _not_named(what: str, labels: list[str], config: DataConfig) -> UserError:
    wanted = " and ".join(config.columns or (config.source_lang, config.target_lang))
    return UserError(
        f"{what} has {', '.join(labels)[:200]}, which does not name {wanted} once each. "
        "Set -sourceLang and -targetLang, or -columns."
    )


def _text_columns(path: Path, rows: list[list[str]]) -> tuple[int, int]:
    """With no header: the two columns that are neither numbers, credits nor one repeated tag."""
    columns = list(zip(*rows))
    kept = list(range(len(columns)))
    for is_other in (
        lambda cells: not any(cells),
        lambda cells: sum(bool(_CREDIT.search(cell)) for cell in cells) > len(cells) / 2,
        lambda cells: all(re.fullmatch(r"[\d.,#-]*", cell) for cell in cells[1:] or cells),
        lambda cells: len(cells) > 2 and len(set(cells)) == 1,
    ):
        if len(kept) > 2:
            kept = [index for index in kept if not is_other(columns[index])]
    if len(kept) != 2:
        raise UserError(f"{path} has {len(columns)} columns, and it is unclear which two are the pair. {_NAME_COLUMNS}")
    return kept[0], kept[1]


def _json_pairs(path: Path, lines: Iterable[str], config: DataConfig) -> Iterator[Pair]:
    keys: dict[tuple[str, ...], tuple[int, int] | None] = {}
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path}, line {number}: not JSON ({error}). JSON Lines has one object a line.") from None
        if isinstance(record, dict) and isinstance(record.get("translation"), dict):
            record = record["translation"]
        if isinstance(record, dict):
            labels = tuple(record)
            columns = keys.get(labels) or keys.setdefault(labels, _named_columns(list(labels), config))
            if columns is None:
                raise _not_named(f"{path}, line {number}: the object", list(labels), config)
            record = [record[labels[column]] for column in columns]
        if not (isinstance(record, list) and len(record) == 2 and all(isinstance(x, str | None) for x in record)):
            raise UserError(f"{path}, line {number}: expected a source text and a target text.")
        yield (
            clean_text(record[0] or "", f"{path}, line {number}"),
            clean_text(record[1] or "", f"{path}, line {number}"),
        )
