"""Tables as text: TSV, CSV and OmegaT's glossaries."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from transept.core.errors import UserError
from transept.core.text.config import DataConfig
from transept.core.text.reading import File, line_groups, plain_name, read_lines
from transept.mt.formats.charsets import declared_text
from transept.mt.formats.notes import Notes
from transept.mt.formats.pairs import Pair
from transept.mt.formats.tables.columns import is_header, named_columns
from transept.mt.formats.tables.quoting import is_quoted
from transept.mt.formats.tables.rows import LOOKAHEAD, TITLE_ROWS, Row, row_pairs

_OMEGAT_START = "# Glossary in tab-separated format"


def read(path: File, config: DataConfig, notes: Notes, every_row: bool = False) -> Iterator[Pair]:
    lines = read_lines(path, config.encoding)
    head = list(itertools.islice(lines, LOOKAHEAD))
    lines = itertools.chain(head, lines)
    rows: Iterable[Row]
    if head and head[0].startswith(_OMEGAT_START):
        return read_omegat(path, config, notes)
    if plain_name(path).endswith(".csv"):
        rows = _csv_rows(path, lines, _separator(path, head, config))
    elif is_quoted(path, config.encoding, head):
        rows = _csv_rows(path, lines, "\t")
    else:
        rows = ((number, line.split("\t")) for number, line in enumerate(lines, 1))
    return row_pairs(path, rows, config, notes, every_row=every_row)


def read_omegat(path: File, config: DataConfig, notes: Notes) -> Iterator[Pair]:
    """OmegaT's glossary: a term, its translation and perhaps a remark on each line, and comments after #."""
    lines = [*itertools.chain(*line_groups(declared_text(path, "omegat", config.encoding), str(path)))]
    is_own = bool(lines) and lines[0].startswith(_OMEGAT_START)
    # Excel saves tables as .txt too.
    quoted = not is_own and is_quoted(path, config.encoding, lines[:LOOKAHEAD])
    rows = []
    for number, cells in _csv_rows(path, lines, "\t") if quoted else enumerate((x.split("\t") for x in lines), 1):
        if cells and cells[0].startswith("#") and (is_own or len(cells) == 1):
            notes.passed_over("comment", number)
        else:
            rows.append((number, cells[:2] if is_own else cells))
    return row_pairs(path, rows, config, notes, remarks=True)


def _separator(path: File, head: list[str], config: DataConfig) -> str:
    if head and (stated := re.fullmatch(r"sep=(.)", head[0])):
        return stated[1]

    def regularity(separator: str) -> tuple[bool, int, int]:
        """Whether it makes a header, how many rows it splits alike, and how few stray quotes it leaves."""
        try:
            rows = list(csv.reader((line.replace("\r", " ") + "\n" for line in head), delimiter=separator))
        except csv.Error:
            return False, 0, 0
        header = any(is_header(row) or named_columns(row, config) for row in rows[:TITLE_ROWS])
        alike = max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)
        return header, alike, -sum(cell.count('"') for row in rows for cell in row)

    best, second, *_ = sorted(",;\t|", key=regularity, reverse=True)
    if regularity(best) == regularity(second) and regularity(best)[1]:
        raise UserError(
            f"{path}: both {best!r} and {second!r} could separate its columns. Make the first line sep={best}"
        )
    return best


def _csv_rows(path: File, lines: Iterable[str], separator: str) -> Iterator[Row]:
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
