"""Rows from a grid of text cells, as CSV and xlsx hold them: the header, and what is under it."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from endlens.errors import InputError
from endlens.prompts.files.columns import (
    folded,
    no_prompt_column,
    prompt_column,
    shortened,
    wanted_names,
)
from endlens.prompts.files.records import named_row
from endlens.prompts.files.rows import Row, checked_row

HEADER_SEARCH_ROWS = 12
COLUMN_NAME = re.compile(r"[\w.#/()-]*[\w#)](?: [\w#/()-]+){0,2}")

logger = logging.getLogger(__name__)


class GridRow(NamedTuple):
    """A row with at least one filled cell."""

    number: int
    place: str
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell.strip()]

    @property
    def is_prose(self) -> bool:
        """Whether a space follows each delimiter, as it follows a comma in a sentence."""
        return len(self.filled) > 1 and all(cell.startswith(" ") for cell in self.filled[1:])


class LostText(str):
    """What a spreadsheet shows where it no longer has the text that was typed."""


def header_indexes(grid: Sequence[GridRow], column: str | None) -> Iterator[int]:
    """The rows near the top that name the prompt column and have only a title above them."""
    wanted = wanted_names(column)
    for index, row in enumerate(grid[:HEADER_SEARCH_ROWS]):
        if any(folded(cell) in wanted for cell in row.cells) and _is_title(grid[:index], row):
            yield index


def rows_under_header(grid: Sequence[GridRow], index: int, column: str | None) -> list[Row]:
    header, body = grid[index], grid[index + 1 :]
    names = _column_names(header, body)
    chosen = prompt_column(names.values(), column and column.strip(), header.place)
    rows = []
    for row in body:
        if len(names) > 1 and row.cells == header.cells:
            raise InputError(f"{row.place}: the header appears again. Delete this row.")
        cells = {name: row.cells[i] if i < len(row.cells) else "" for i, name in names.items()}
        _check_not_lost(cells[chosen], row.place)
        rows.append(named_row(cells, chosen, row.place))
    if index:
        logger.warning("%s is the header, so the text above it is skipped.", header.place)
    return rows


def rows_without_header(grid: Sequence[GridRow], column: str | None) -> list[Row]:
    """A lone column of sentences needs no header. Anything else would be a guess."""
    if not grid:
        return []
    if column is not None or any(len(row.filled) > 1 for row in grid):
        raise unknown_header(grid, column)
    if _are_names(grid[0]):
        raise InputError(
            f"{grid[0].place}: {shortened(grid[0].filled[0])} may be a header or a prompt. "
            "Choose it with --column, or add a first row that says: prompt"
        )
    for row in grid:
        _check_not_lost(row.filled[0], row.place)
    return [checked_row(row.filled[0], {}, row.place) for row in grid]


def unknown_header(grid: Sequence[GridRow], column: str | None) -> InputError:
    likely = max(grid[:HEADER_SEARCH_ROWS], key=lambda row: (_are_names(row), len(row.filled)))
    names = [cell.strip() for cell in likely.filled]
    if any(folded(name) in wanted_names(column) for name in names):
        return InputError(f"{likely.place}: there are rows above this header. Delete them.")
    return no_prompt_column(names, column, likely.place)


def is_header_like(row: GridRow) -> bool:
    return len(row.filled) > 1 and _are_names(row)


def check_distinct(names: Iterable[str], place: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"{place}: {count} columns are named {shortened(name)}. Rename one.")


def _is_title(above: Sequence[GridRow], header: GridRow) -> bool:
    """Rows as wide as the header are more likely a table, one of whose cells says "question"."""
    if above and header.number > above[-1].number + 1 and _are_names(header):
        return True
    return all(
        len(row.filled) < max(len(header.filled), 2) or (row.is_prose and not header.is_prose)
        for row in above
    )


def _are_names(row: GridRow) -> bool:
    return all(len(cell) < 60 and COLUMN_NAME.fullmatch(cell.strip()) for cell in row.filled)


def _column_names(header: GridRow, body: Sequence[GridRow]) -> dict[int, str]:
    """Names by position. A column with no name, such as pandas' index, is kept if it has data."""
    names = {i: cell.strip() for i, cell in enumerate(header.cells) if cell.strip()}
    for row in body:
        for i, cell in enumerate(row.cells):
            if i not in names and cell.strip():
                names[i] = f"column {i + 1}"
    check_distinct(names.values(), header.place)
    return dict(sorted(names.items()))


def _check_not_lost(prompt: str, place: str) -> None:
    if isinstance(prompt, LostText):
        raise InputError(
            f"{place}: the prompt {shortened(prompt)} is a date, an error or a formula with no "
            "saved result. Format the cell as Text and type the prompt again."
        )
