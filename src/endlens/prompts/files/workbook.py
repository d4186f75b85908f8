"""xlsx workbooks. Cells become text, as in the CSV that the spreadsheet would save."""

import io
import logging
import warnings
import zipfile
from contextlib import closing
from typing import Any

from endlens.errors import InputError
from endlens.prompts.files import tables
from endlens.prompts.files.limits import CELL_BYTES, ROW_BYTES, check_file_size
from endlens.prompts.files.rows import LostText, Row
from endlens.prompts.files.text import with_line_feeds
from endlens.text import listed

Cells = dict[tuple[str, int], dict[int, str]]
"""By sheet and row, then by column. Only cells with content, since any cell may be formatted."""

logger = logging.getLogger(__name__)


def workbook_rows(data: bytes, name: str, column: str | None) -> list[Row]:
    grids: dict[str, list[tables.GridRow]] = {}
    for (title, number), cells in _read(data, name).items():
        if "".join(cells.values()).strip():
            place, row = f"{name}, sheet {title!r}, row {number}", range(1, max(cells) + 1)
            found = tables.GridRow(number, place, [cells.get(index, "") for index in row])
            grids.setdefault(title, []).append(found)
    if not grids:
        return []
    headers = {title: list(tables.header_indexes(grid, column)) for title, grid in grids.items()}
    grid = grids.pop(title := max(grids, key=lambda title: bool(headers[title])))
    if grids:
        logger.warning("%s: sheet %r is read, and not %s.", name, title, listed(grids))
    if not headers[title]:
        return tables.rows_without_header(grid, column)
    # The first header wins, unless it is a one-word title above a proper table.
    index = min(headers[title], key=lambda index: len(grid[index].filled) == 1)
    return tables.rows_under_header(grid, index, column)


def _read(data: bytes, name: str) -> Cells:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            check_file_size(sum(member.file_size for member in archive.infolist()), name)
        with warnings.catch_warnings(action="ignore"):  # They concern styles, which go unused.
            rows = _load(data, name, saved_results=False)
            # openpyxl gives formulas or their results. A formula with no result stays lost.
            if any(isinstance(cell, LostText) for row in rows.values() for cell in row.values()):
                for key, results in _load(data, name, saved_results=True).items():
                    rows[key] = rows.get(key, {}) | results
    except (InputError, MemoryError):
        raise
    except Exception as error:  # openpyxl lets the errors of its zip and XML parsers through.
        raise InputError(
            f"{name} is not a readable xlsx workbook: it is truncated, locked by a password or of "
            "another format. Save it again as xlsx or CSV."
        ) from error
    return rows


def _load(data: bytes, name: str, *, saved_results: bool) -> Cells:
    from openpyxl import load_workbook

    rows, size = {}, 0
    with closing(load_workbook(io.BytesIO(data), read_only=True, data_only=saved_results)) as book:
        for sheet in sorted(book.worksheets, key=lambda sheet: sheet.sheet_state != "visible"):
            sheet.reset_dimensions()  # Some writers state too small a range.
            for number, row in enumerate(sheet.iter_rows(), start=1):
                filled = (c for c in row if c.value is not None or c.data_type == "str")
                if cells := {cell.column: _text(cell) for cell in filled}:
                    size += ROW_BYTES + CELL_BYTES * max(cells) + sum(map(len, cells.values()))
                    check_file_size(size, name)
                    rows[sheet.title, number] = cells
    return rows


def _text(cell: Any) -> str:
    if cell.data_type in ("d", "e", "f"):
        return LostText(getattr(cell.value, "text", cell.value))
    if cell.data_type == "b":
        return str(cell.value).upper()
    if cell.data_type == "n" and set(cell.number_format) == {"0"}:
        return str(cell.value).zfill(len(cell.number_format))  # 7 shown as 007
    return "" if cell.value is None else with_line_feeds(str(cell.value).replace("_x000D_", "\r"))
