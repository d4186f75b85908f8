"""Rows from a grid of text cells, as CSV and xlsx hold them: the header, and what is under it."""

import logging
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from endlens.errors import InputError
from endlens.prompts.files import columns
from endlens.prompts.files.columns import USUAL_NAMES, wanted_names
from endlens.prompts.files.records import named_row
from endlens.prompts.files.rows import Row, checked_row
from endlens.text import folded, shortened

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

    @property
    def is_names(self) -> bool:
        cells = map(str.strip, self.filled)
        return all(len(cell) < 60 and COLUMN_NAME.fullmatch(cell) for cell in cells)

    def names_prompts(self, column: str | None) -> bool:
        return any(folded(cell) in wanted_names(column) for cell in self.cells)


def header_indexes(grid: Sequence[GridRow], column: str | None) -> Iterator[int]:
    """The rows near the top that name the prompt column and have only a title above them."""
    for index, row in enumerate(grid[:HEADER_SEARCH_ROWS]):
        if row.names_prompts(column) and _is_title(grid[:index], row):
            yield index


def _is_title(above: Sequence[GridRow], header: GridRow) -> bool:
    """Rows as wide as the header are more likely a table, one of whose cells says "question"."""
    if above and header.number > above[-1].number + 1 and header.is_names:
        return True
    if len(header.filled) == 1 and any(row.filled[-1].strip()[-1] in ".?!" for row in above):
        return False  # Above a single column, a sentence is more likely a prompt.
    width = max(len(header.filled), 2)
    return all(len(row.filled) < width or (row.is_prose and not header.is_prose) for row in above)


def rows_under_header(grid: Sequence[GridRow], index: int, column: str | None) -> list[Row]:
    header, body = grid[index], grid[index + 1 :]
    # A column with no name, such as pandas' index, is kept if it has data.
    names = {i: f"column {i + 1}" for row in body for i, c in enumerate(row.cells) if c.strip()}
    names |= {i: cell.strip() for i, cell in enumerate(header.cells) if cell.strip()}
    names = dict(sorted(names.items()))
    columns.check_distinct(names.values(), header.place)
    chosen = columns.prompt_column(names.values(), column and column.strip(), header.place)
    # Joined files repeat the header, perhaps in another order or with another usual name.
    width = len(header.filled)
    known = {*map(folded, header.filled), *(USUAL_NAMES if width > 1 else ())}
    again = [r for r in body if sum(folded(cell) in known for cell in r.cells) >= width]
    if again or any(r.is_names and r.names_prompts(column) for r in grid[: max(index - 1, 0)]):
        place = (again or [header])[0].place
        raise InputError(f"{place}: the header appears again. Delete this row, or split the file.")
    rows = []
    for row in body:
        cells = {name: row.cells[i] if i < len(row.cells) else "" for i, name in names.items()}
        rows.append(named_row(cells, chosen, row.place, is_guess=column is None))
    if index:
        logger.warning("%s is the header, so the text above it is skipped.", header.place)
    return rows


def rows_without_header(grid: Sequence[GridRow], column: str | None) -> list[Row]:
    """A lone column of sentences needs no header. Anything else would be a guess."""
    if column is not None or any(len(row.filled) > 1 or row.names_prompts(None) for row in grid):
        raise unknown_header(grid, column)
    if grid[0].is_names:
        raise InputError(
            f"{grid[0].place}: {shortened(grid[0].filled[0])} may be a header or a prompt. "
            "Choose it with --column, or add a first row that says: prompt"
        )
    return [checked_row(row.filled[0], {}, row.place) for row in grid]


def unknown_header(grid: Sequence[GridRow], column: str | None) -> InputError:
    lone = [row for row in grid if len(row.filled) == 1 and row.names_prompts(column)]
    row = max([*lone, *grid], key=lambda row: (row.is_names, len(row.filled)))
    if row.names_prompts(column):
        return InputError(
            f"{row.place}: there are rows above this header. Delete them, or make it the first row."
        )
    return columns.no_prompt_column(map(str.strip, row.filled), column, row.place)
