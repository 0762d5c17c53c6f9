"""Pairs from the rows of a table, whatever its format: finds the header and the two columns of text."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from transept.core.errors import UserError
from transept.core.text.config import DataConfig
from transept.core.text.reading import File
from transept.mt.formats.corpora import format_of
from transept.mt.formats.notes import Notes
from transept.mt.formats.pairs import Pair
from transept.mt.formats.tables.columns import (
    Columns,
    is_header,
    may_be_header,
    named_columns,
    numbered_columns,
    unclear_labels,
)

Row = tuple[int, list[str]]  # a line's number and its cells

LOOKAHEAD, TITLE_ROWS = 200, 10
NO_TEXT = "\0"  # starts a cell that shows no usable text. The reason follows it
_ERROR = re.compile(r"#(N/A|NAME\?|(DIV/0|NULL|NUM|REF|VALUE|SPILL|CALC|FIELD|BLOCKED|BUSY|CONNECT|ERROR)!)")
_FAULT_STARTS = ("#", NO_TEXT)
_CREDIT = re.compile(r"\bCC[- ]?(BY|0)|attribution|https?://|©", re.IGNORECASE)
_NUMBER = re.compile(r"[\d.,#-]*")
_NAME_COLUMNS = "Add a header that names the languages, or give -columns, as in -columns 1 2."


def row_pairs(
    path: File, table: Iterable[Row], config: DataConfig, notes: Notes, remarks: bool = False, every_row: bool = False
) -> Iterator[Pair]:
    """A table's pairs. Each row is a pair, or is counted in `notes`, or is an error.

    With `remarks`, any text may follow the pair in its row. With `every_row`, a spreadsheet's error counts as text.
    """
    rows = _stripped(table, notes)
    head = list(itertools.islice(rows, LOOKAHEAD))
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
    source, target = columns or _text_columns(path, [cells for cells in body if len(cells) == width], remarks)
    any_extra = bool(header) and format_of(path) == "xlsx"  # a sheet's cells cannot shift, so these are margin notes
    for number, cells in itertools.chain(head[start:], rows):
        if len(cells) > width and not (remarks or any_extra or all(map(_CREDIT.search, cells[width:]))):
            raise UserError(
                f"{path}, line {number}: {len(cells)} columns, where the table has {width}. "
                "Remove the separator from that text, or quote the cell in a CSV. "
                "If the last cell is a note, name its column in a header."
            )
        padded = cells + [""] * (width - len(cells))
        pair = padded[source], padded[target]
        if cells == header:  # joined files repeat it
            notes.passed_over("repeated header", number)
        elif every_row:
            yield pair[0].removeprefix(NO_TEXT), pair[1].removeprefix(NO_TEXT)
        elif (pair[0][:1] in _FAULT_STARTS or pair[1][:1] in _FAULT_STARTS) and (
            fault := _fault(pair[0]) or _fault(pair[1])
        ):
            notes.passed_over(fault, number)
        else:
            yield pair


def _fault(cell: str) -> str | None:
    """Why a cell holds no text of the user's, if it does not."""
    if cell.startswith(NO_TEXT):
        return cell.removeprefix(NO_TEXT)
    return "spreadsheet error" if _ERROR.fullmatch(cell) else None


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


def _find_header(path: File, head: list[Row], config: DataConfig) -> tuple[int, list[str], Columns | None]:
    """Where the data starts, the header if there is one, and the two columns that it names."""
    wide = [index for index, (_, cells) in enumerate(head) if len(cells) > 1]
    if not wide and format_of(path) == "xlsx":
        raise UserError(f"{path} has one column, but a table of pairs needs one for each language.")
    if not wide:
        raise UserError(
            f"{path} has one column, but a table of pairs needs two, separated by tabs. "
            "If it has commas or semicolons, name it .csv. "
            "For one file a language, give -datapath the folder that holds train.<language> files."
        )
    for index in wide[:TITLE_ROWS]:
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


def _text_columns(path: File, rows: list[list[str]], remarks: bool) -> Columns:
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
    if len(kept) < 2 or (len(kept) > 2 and not remarks):
        raise UserError(f"{path} has {len(columns)} columns, and it is unclear which two are the pair. {_NAME_COLUMNS}")
    return kept[0], kept[1]
