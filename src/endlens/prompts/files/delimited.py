"""CSV and TSV. The delimiter is the one under which a header names the prompt column."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.util import find_spec, module_from_spec
from itertools import islice
from typing import Any

from endlens.errors import InputError
from endlens.prompts.files import tables
from endlens.prompts.files.limits import MAX_LINE_CHARACTERS
from endlens.prompts.files.rows import Row
from endlens.prompts.files.tables import GridRow

DELIMITERS = ",;\t|"
NO_DELIMITER = "\0"  # Decoded text never holds it, so a line stays whole and quotes still work.
_LONE_HEADER = re.compile(r"(?i)query|(input|sentence|request|message|prompt)s?|[a-z]+_[a-z]+")
_QUOTING = 'Put the whole cell in quotes, and write each quote inside it as "".'

# csv's limit on a cell is lower than a long prompt, and the whole process shares it.
# A second instance of csv's parser module has a limit of its own.
_spec: Any = find_spec("_csv")
_csv = module_from_spec(_spec)
_spec.loader.exec_module(_csv)
_csv.field_size_limit(MAX_LINE_CHARACTERS)


def looks_like_table(lines: list[str], name: str, is_txt: bool) -> bool:
    """Stricter than for a .csv file, since "Define goal, question" is a likely prompt."""
    if found := _find_header(lines, name, None):
        is_doubtful, header, _ = found
        is_first = not "".join(lines[: header.number - 1]).strip()
        if len(header.filled) == 1:
            if not is_first and not is_txt:
                raise tables.unknown_header([header], None)
            return is_first and not (is_txt and header.filled == ["text"])
        is_words = all(len(cell.split()) == 1 for cell in header.filled)
        if not is_doubtful and (is_words or not header.is_prose):
            return True
    if (sample := _unknown_table(lines, name, is_txt=is_txt)) is None:
        return bool(_LONE_HEADER.fullmatch(lines[0].strip()) and "".join(lines[1:3]))
    return len(sample) > 1 and any(not row.is_prose or row.cells[0].isdigit() for row in sample)


def delimited_rows(lines: list[str], name: str, column: str | None) -> list[Row]:
    if not any(line.strip(DELIMITERS).strip() for line in lines):
        return []
    if (found := _find_header(lines, name, column)) is None:
        if sample := _unknown_table(lines, name):
            raise tables.unknown_header(sample, column)
        grid = list(_parse(lines, name, NO_DELIMITER))
        return tables.rows_without_header(grid, column) if grid else []
    _, header, delimiter = found
    delimiter = delimiter if len(header.cells) > 1 else NO_DELIMITER
    # A title is free text, so its quotes need not be well formed.
    above = _sample(lines[: header.number - 1], name, delimiter)
    grid = list(_parse(lines, name, delimiter, header.number, skipinitialspace=header.is_prose))
    # A row of another width has a stray delimiter or line break, which would cut its prompt.
    width = len(grid[0].cells)
    named_width = max(i for i, cell in enumerate(grid[0].cells, start=1) if cell.strip())
    all_end_in_delimiter = all(row.cells[width:] == [""] for row in grid[1:])
    for row in grid[1:]:
        if not named_width <= len(row.cells) <= width + all_end_in_delimiter:
            raise InputError(
                f"{row.place}: the header has {width} cells and this row has {len(row.cells)}. "
                "Give it one for each column, and quote any that holds a delimiter or line break."
            )
        if width > 1 and _swallows_rows(row, lines, delimiter):
            raise InputError(
                f"{row.place}: a quote joins lines that each look like a row. {_QUOTING} "
                "If they are one prompt, save the file as JSON Lines or xlsx."
            )
    return tables.rows_under_header(above + grid, len(above), column)


def _swallows_rows(row: GridRow, lines: list[str], delimiter: str) -> bool:
    """Two stray quotes make one valid cell of all that lies between them."""
    if not (breaks := "".join(row.cells).count("\n")):
        return False
    own = filter(str.strip, lines[row.number - 1 : row.number + breaks])
    parts = [GridRow(0, "", line.replace('"', "").split(delimiter)) for line in own]
    at = next(i for i, cell in enumerate(row.cells) if "\n" in cell)
    if any(len(part.cells) != len(row.cells) or part.is_prose for part in parts):
        return False
    numbered = {part.cells[0 if at else -1].isdigit() for part in parts}
    return len(numbered) == 1 and all(part.cells[0] and part.cells[at] for part in parts)


def _find_header(
    lines: list[str], name: str, column: str | None
) -> tuple[bool, GridRow, str] | None:
    """Whether it could as well be a title or a prompt, the header, and its delimiter."""
    found = []
    for delimiter in DELIMITERS:
        sample = _sample(lines, name, delimiter)
        for index in tables.header_indexes(sample, column):
            header, body = sample[index], sample[index + 1 :]
            fitting = sum(len(r.cells) == len(header.cells) and not r.is_prose for r in body)
            is_doubtful = len(header.filled) == 1 or (index > 0 and 2 * fitting <= len(body))
            found.append((is_doubtful, header, delimiter))
    # The first header wins, unless it is a one-word title above a proper table.
    return min(found, key=lambda each: (each[0], each[1].number, -len(each[1].cells)), default=None)


def _unknown_table(lines: list[str], name: str, *, is_txt: bool = False) -> list[GridRow] | None:
    """The first rows, if they are a table with unusual names rather than prose."""
    for delimiter in DELIMITERS:
        sample = _sample(lines, name, delimiter)
        split = [row for row in sample if len(row.filled) > 1 and not row.is_prose]
        is_even = len({len(row.cells) for row in sample}) == 1 and len(sample[0].filled) > 1
        if 2 * len(split) > len(sample) or (is_even and sample[0].is_names):
            # A .txt file of prompts such as "Sort 3,1,2" is no table.
            top = sample[0] if is_even else split[0]
            if not is_txt or (top.is_names and not top.filled[-1].isdigit()):
                return sample
    return None


def _sample(lines: list[str], name: str, delimiter: str) -> list[GridRow]:
    rows: list[GridRow] = []
    with suppress(InputError):  # The full parse reports it, once the delimiter is known.
        parsed = _parse(lines, name, delimiter, strict=False)
        rows.extend(islice(parsed, 2 * tables.HEADER_SEARCH_ROWS))
    return rows


def _parse(
    lines: Sequence[str], name: str, delimiter: str, first: int = 1, **dialect: bool
) -> Iterator[GridRow]:
    ended_lines = (line + "\n" for line in islice(lines, first - 1, None))
    reader = _csv.reader(ended_lines, delimiter=delimiter, **{"strict": True} | dialect)
    number = first
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield GridRow(number, f"{name}, line {number}", cells)
            number = first + reader.line_num
    except _csv.Error:
        raise InputError(
            f"{name}, line {number}: a quote is not closed, or text follows it. {_QUOTING}"
        ) from None
