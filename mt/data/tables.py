"""Sentence pairs from a table: TSV, CSV or JSON Lines."""

import csv
import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from transept.core.data.config import DataConfig
from transept.core.data.text import parse_record, plain_name, read_lines
from transept.core.errors import UserError
from transept.mt.data.columns import Columns, is_header, may_be_header, named_columns, numbered_columns, unclear_labels
from transept.mt.data.notes import Notes
from transept.mt.data.pairs import Pair, clean_text

Row = tuple[int, list[str]]  # a line's number and its cells

TABLE_SUFFIXES = (".tsv", ".csv", ".jsonl", ".ndjson")
_LOOKAHEAD, _TITLE_ROWS = 200, 10
_CREDIT = re.compile(r"\bCC[- ]?(BY|0)|attribution|https?://|©", re.IGNORECASE)
_CSV_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)+"')
_NUMBER = re.compile(r"[\d.,#-]*")
_QUOTES_WARNING = "has cells quoted as a spreadsheet does, but in a TSV quotes are text. To drop them, name it .csv."
_NAME_COLUMNS = "Add a header that names the languages, or give -columns, as in -columns 1 2."


def read_table(path: Path, config: DataConfig, notes: Notes | None = None) -> Iterator[Pair]:
    """A table's pairs. Each row is a pair, or is counted in `notes`, or is an error."""
    notes = notes or Notes()
    if len(config.columns) not in (0, 2) or len(set(config.columns)) == 1:
        raise UserError("-columns takes two different columns: the source's, then the target's.")
    lines = read_lines(path, config.encoding)
    if plain_name(path).endswith((".jsonl", ".ndjson", ".json")):
        return _json_pairs(path, lines, config, notes)
    head = list(itertools.islice(lines, _LOOKAHEAD))
    lines = itertools.chain(head, lines)
    rows: Iterable[Row]
    if plain_name(path).endswith(".csv"):
        rows = _csv_rows(path, lines, _separator(path, head, config))
    elif _has_quoted_header(head):
        rows = _csv_rows(path, lines, "\t")
    else:
        if _looks_quoted(head):
            notes.warnings.append(_QUOTES_WARNING)
        rows = ((number, line.split("\t")) for number, line in enumerate(lines, 1))
    return _row_pairs(path, _stripped(rows, notes), config, notes)


def _has_quoted_header(head: list[str]) -> bool:
    """Quotes in a TSV are text, unless its header shows that the program which wrote it quotes every cell."""
    rows = (re.findall(r'(?:^|\t)"([^"\t]*)"(?=\t|$)', line) for line in head[:_TITLE_ROWS])
    return any(map(is_header, rows))


def _looks_quoted(head: list[str]) -> bool:
    """Whether a TSV seems to follow CSV's quoting: a cell has doubled quotes, or every cell is in quotes."""
    cells = [cell for line in head for cell in line.split("\t") if cell]
    return any(map(_CSV_QUOTED.fullmatch, cells)) or (len(cells) > 2 and all(c[0] == c[-1] == '"' for c in cells))


def _stripped(rows: Iterable[Row], notes: Notes) -> Iterator[Row]:
    """Rows without their padding and empty last cells; empty rows are dropped."""
    for number, cells in rows:
        cells = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield number, cells
        else:
            notes.passed_over("empty row", number)


def _separator(path: Path, head: list[str], config: DataConfig) -> str:
    if head and (stated := re.fullmatch(r"sep=(.)", head[0])):
        return stated[1]

    def regularity(separator: str) -> tuple[bool, int, int]:
        """Whether it makes a header, how many rows it splits alike, and how few stray quotes it leaves."""
        try:
            rows = list(csv.reader((line.replace("\r", " ") + "\n" for line in head), delimiter=separator))
        except csv.Error:
            return False, 0, 0
        header = any(is_header(row) or named_columns(row, config) for row in rows[:_TITLE_ROWS])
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


def _row_pairs(path: Path, rows: Iterator[Row], config: DataConfig, notes: Notes) -> Iterator[Pair]:
    head = list(itertools.islice(rows, _LOOKAHEAD))
    if not head:
        return
    start, header, columns = _find_header(path, head, config)
    for number, cells in head[:start]:
        notes.passed_over("header" if cells is header else "title row", number)
    body = [cells for _, cells in head[start:] if len(cells) > 1]
    width = len(header) or min(Counter(map(len, body)).items(), key=lambda item: (-item[1], item[0]))[0]
    columns = numbered_columns(config) or columns
    if columns and not (0 <= min(columns) <= max(columns) < width):
        raise UserError(f"{path} has columns 1 to {width}, so -columns {' '.join(config.columns)} does not fit.")
    source, target = columns or _text_columns(path, [cells for cells in body if len(cells) == width])
    for number, cells in itertools.chain(head[start:], rows):
        if len(cells) > width and not all(map(_CREDIT.search, cells[width:])):
            raise UserError(
                f"{path}, line {number}: {len(cells)} columns, where the table has {width}. "
                "Remove the separator from that text, or quote the cell in a CSV."
            )
        if cells == header:  # joined files repeat it
            notes.passed_over("repeated header", number)
        else:
            cells = cells + [""] * (width - len(cells))
            yield cells[source], cells[target]


def _find_header(path: Path, head: list[Row], config: DataConfig) -> tuple[int, list[str], Columns | None]:
    """Where the data starts, the header if there is one, and the two columns that it names."""
    wide = [index for index, (_, cells) in enumerate(head) if len(cells) > 1]
    if not wide:
        raise UserError(
            f"{path} has one column, but a table of pairs needs two, separated by tabs. "
            "If it has commas or semicolons, name it .csv. "
            "For one file a language, give -datapath the folder that holds train.<language> files."
        )
    for index in wide[:_TITLE_ROWS]:
        if columns := named_columns(head[index][1], config):
            return index + 1, head[index][1], columns
    number, first = head[wide[0]]
    surely = is_header(first) or _heads_numbers(first, [head[index][1] for index in wide[1:]])
    if not numbered_columns(config):
        if surely or config.columns:
            raise unclear_labels(f"{path}, line {number}: the header", first, config)
        if may_be_header(first, config):
            remedy = " If the row is a pair, give -columns by number, as in -columns 1 2."
            raise unclear_labels(f"{path}, line {number} may be a header. It", first, config, remedy)
    return (wide[0] + 1, first, None) if surely else (wide[0], [], None)


def _heads_numbers(first: list[str], rows: list[list[str]]) -> bool:
    """Whether the first row has a word over a column of numbers, as only a header does."""
    columns = zip(first, zip(*rows))
    return (
        len(rows) > 2
        and any(
            label[:1].isalpha() and all(cell and _NUMBER.fullmatch(cell) for cell in cells) for label, cells in columns
        )
        and len(first) > 2
    )


def _text_columns(path: Path, rows: list[list[str]]) -> Columns:
    """With no header: the two columns that are neither numbers, credits nor one repeated tag."""
    columns = list(zip(*rows))
    kept = list(range(len(columns)))
    for is_other in (
        lambda cells: not any(cells),
        lambda cells: sum(bool(_CREDIT.search(cell)) for cell in cells) > len(cells) / 2,
        lambda cells: all(_NUMBER.fullmatch(cell) for cell in cells[1:] or cells),
        lambda cells: len(cells) > 2 and len(set(cells)) == 1,
    ):
        if len(kept) > 2:
            kept = [index for index in kept if not is_other(columns[index])]
    if len(kept) != 2:
        raise UserError(f"{path} has {len(columns)} columns, and it is unclear which two are the pair. {_NAME_COLUMNS}")
    return kept[0], kept[1]


def _json_pairs(path: Path, lines: Iterable[str], config: DataConfig, notes: Notes) -> Iterator[Pair]:
    numbered = numbered_columns(config)
    columns_of = functools.lru_cache(64)(lambda labels: named_columns(labels, config))
    for number, line in enumerate(lines, 1):
        if not line.strip():
            notes.passed_over("empty row", number)
            continue
        record = parse_record(line, f"{path}, line {number}")
        if isinstance(record, dict) and isinstance(record.get("translation"), dict):
            record = record["translation"]
        if numbered and isinstance(record, dict | list):
            cells = list(record.values()) if isinstance(record, dict) else record
            record = [cells[column] for column in numbered if 0 <= column < len(cells)]
        elif isinstance(record, dict):
            labels = tuple(record)
            if not (columns := columns_of(labels)):
                raise unclear_labels(f"{path}, line {number}: the object", labels, config)
            record = [record[labels[column]] for column in columns]
        if not (isinstance(record, list) and len(record) == 2 and all(isinstance(x, str | None) for x in record)):
            raise UserError(f"{path}, line {number}: expected a source text and a target text.")
        yield (
            clean_text(record[0] or "", f"{path}, line {number}"),
            clean_text(record[1] or "", f"{path}, line {number}"),
        )
