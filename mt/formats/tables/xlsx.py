"""Excel workbooks. The sheets that have a header naming the two columns are read, or else the first with any text."""

import functools
import itertools
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from transept.core.text.config import DataConfig
from transept.core.text.reading import File, refuse_bomb
from transept.mt.formats.notes import Notes
from transept.mt.formats.pairs import Pair, clean_text
from transept.mt.formats.tables.columns import named_columns
from transept.mt.formats.tables.extras import reading_with
from transept.mt.formats.tables.number_formats import UnknownFormat, shown
from transept.mt.formats.tables.rows import LOOKAHEAD, NO_TEXT, TITLE_ROWS, Row, row_pairs
from transept.mt.formats.xml.tree import refuse_entities

_UNCOMPUTED = "uncomputed formula"


def read(path: File, config: DataConfig, notes: Notes, every_row: bool = False) -> Iterator[Pair]:
    notes.unit = "row"
    with reading_with("openpyxl", "xlsx", path) as openpyxl, ExitStack() as stack:

        @functools.cache
        def book(results: bool) -> Any:
            """openpyxl gives either the results of the formulas, or the formulas themselves."""
            file = stack.enter_context(Path(path).open("rb"))
            with warnings.catch_warnings(action="ignore"):  # of extensions, which are not read
                loaded = openpyxl.load_workbook(file, read_only=True, data_only=results, keep_links=False)
            for sheet in loaded.worksheets:
                sheet.reset_dimensions()  # which some programs state wrongly
            return stack.enter_context(closing(loaded))

        _refuse_unsafe(path, stack.enter_context(zipfile.ZipFile(path)))
        heads = {sheet.title: head for sheet in book(True).worksheets if (head := _head(_rows(book, sheet.title)))}
        named = [title for title, head in heads.items() if any(named_columns(cells, config) for cells in head)]
        chosen = named or list(heads)[:1]
        if left := [repr(title) for title in heads if title not in chosen]:
            notes.warnings.append(f"has sheets that are left out, as no header names their columns: {', '.join(left)}.")
        for title in chosen:
            yield from row_pairs(path, _rows(book, title), config, notes, every_row=every_row)
    if _UNCOMPUTED in notes.rows:
        notes.warnings.append("has formulas with no stored result. Recalculate it in a spreadsheet, and save it.")


def _head(rows: Iterator[Row]) -> list[list[str]]:
    """The rows among which a header may be."""
    return [cells for _, cells in itertools.islice(rows, LOOKAHEAD) if any(cells)][:TITLE_ROWS]


def _rows(book: Callable[[bool], Any], title: str) -> Iterator[Row]:
    def formula_rows() -> Iterator[tuple[int, Any]]:  # read only as far as they are needed
        yield from enumerate(book(False)[title].iter_rows(), 1)

    formulas = formula_rows()
    for number, cells in enumerate(book(True)[title].iter_rows(), 1):
        texts = [_text(cell, f"Row {number} of the sheet {title!r}") for cell in cells]
        # Libraries store no result for a formula, or a 0, and take any text that starts with = for one.
        if doubtful := [i for i, cell in enumerate(cells) if hasattr(cell, "column") and cell.value in (None, 0)]:
            sources = next(row for at, row in formulas if at == number)
            for index in doubtful:
                if sources[index].data_type == "f" and cells[index].data_type in "nb":
                    texts[index] = NO_TEXT + _UNCOMPUTED
        yield number, texts


def _text(cell: Any, where: str) -> str:
    from openpyxl.utils.escape import unescape  # type: ignore[import-untyped, unused-ignore]

    if cell.value is None:
        return ""
    if cell.data_type == "e":
        return NO_TEXT + "spreadsheet error"
    try:
        return clean_text(unescape(shown(cell.value, cell.number_format)).replace("\0", ""), where)
    except UnknownFormat:
        return NO_TEXT + "unknown number format"


def _refuse_unsafe(path: File, archive: zipfile.ZipFile) -> None:
    """openpyxl would unpack a workbook of any size, and expand the entities in its XML."""
    refuse_bomb(path, sum(part.file_size for part in archive.infolist()))
    for part in archive.infolist():
        with archive.open(part) as content:
            refuse_entities(content, f"{path}/{part.filename}")
