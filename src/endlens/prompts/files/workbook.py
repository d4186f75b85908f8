"""xlsx workbooks. Cells become text, as in the CSV that the spreadsheet would save."""

import io
import logging
import warnings
import zipfile
from contextlib import closing
from typing import Any

from endlens.errors import InputError
from endlens.prompts.files import tables
from endlens.prompts.files.columns import listed
from endlens.prompts.files.limits import check_file_size
from endlens.prompts.files.rows import Row
from endlens.prompts.files.tables import GridRow, LostText
from endlens.prompts.files.text import with_line_feeds

Sheets = dict[str, list[list[str]]]

logger = logging.getLogger(__name__)


class _Formula(LostText):
    """A formula's own text, which stays only if the file has no result for it."""


class _NoValue(str):
    """A cell with nothing saved, as against a formula whose result is empty text."""


def workbook_rows(data: bytes, name: str, column: str | None) -> list[Row]:
    grids = {title: _grid(rows, name, title) for title, rows in _read(data, name).items()}
    grids = {title: grid for title, grid in grids.items() if grid}
    if not grids:
        return []
    headers = {title: list(tables.header_indexes(grid, column)) for title, grid in grids.items()}
    title = max(grids, key=lambda title: bool(headers[title]))
    grid = grids.pop(title)
    if headers[title]:
        # The first header wins, unless it is a one-word title above a proper table.
        index = min(headers[title], key=lambda index: len(grid[index].filled) == 1)
        rows = tables.rows_under_header(grid, index, column)
    else:
        rows = tables.rows_without_header(grid, column)
    if grids:
        logger.warning("%s: sheet %r is read, and not %s.", name, title, listed(grids))
    return rows


def _grid(rows: list[list[str]], name: str, title: str) -> list[GridRow]:
    return [
        GridRow(number, f"{name}, sheet {title!r}, row {number}", cells)
        for number, cells in enumerate(rows, start=1)
        if "".join(cells).strip()
    ]


def _read(data: bytes, name: str) -> Sheets:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            check_file_size(sum(member.file_size for member in archive.infolist()), name)
        sheets = _load(data, saved_results=False)
        # openpyxl gives formulas or their results, and a missing result looks like an empty cell.
        cells = (cell for rows in sheets.values() for row in rows for cell in row)
        if any(isinstance(cell, _Formula) for cell in cells):
            _fill_in_results(sheets, _load(data, saved_results=True))
    except (InputError, MemoryError):
        raise
    except Exception as error:  # openpyxl lets the errors of its zip and XML parsers through.
        raise InputError(
            f"{name} is not a readable xlsx workbook: it is truncated, locked by a password or of "
            "another format. Save it again as xlsx or CSV."
        ) from error
    return sheets


def _load(data: bytes, *, saved_results: bool) -> Sheets:
    import openpyxl

    sheets = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They concern styles and extensions, which go unused.
        book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=saved_results)
        with closing(book):
            for sheet in sorted(book.worksheets, key=lambda s: s.sheet_state != "visible"):
                sheet.reset_dimensions()  # Some writers state too small a range.
                sheets[sheet.title] = [[_text(cell) for cell in row] for row in sheet.iter_rows()]
    return sheets


def _fill_in_results(sheets: Sheets, results: Sheets) -> None:
    for title, rows in sheets.items():
        for row, result_row in zip(rows, results[title], strict=True):
            for index, result in enumerate(result_row):
                if not isinstance(result, _NoValue):
                    row[index] = result


def _text(cell: Any) -> str:
    if cell.value is None:
        return "" if cell.data_type == "str" else _NoValue()
    if cell.data_type == "f":
        return _Formula(getattr(cell.value, "text", cell.value))
    if cell.data_type in ("d", "e"):
        return LostText(cell.value)
    if cell.data_type == "b":
        return str(cell.value).upper()
    if cell.data_type == "n" and set(cell.number_format) == {"0"}:
        return str(cell.value).zfill(len(cell.number_format))  # 7 shown as 007
    return with_line_feeds(str(cell.value).replace("_x000D_", "\r"))
