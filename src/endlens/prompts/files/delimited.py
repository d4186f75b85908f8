"""CSV and TSV. The delimiter is the one under which a header names the prompt column."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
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
SAMPLE_ROWS = 2 * tables.HEADER_SEARCH_ROWS

# csv's limit on a cell is lower than a long prompt, and the whole process shares it.
# A second instance of csv's parser module has a limit of its own.
_spec: Any = find_spec("_csv")
_csv = module_from_spec(_spec)
_spec.loader.exec_module(_csv)
_csv.field_size_limit(MAX_LINE_CHARACTERS)


@dataclass(frozen=True)
class TableGuess:
    """A delimiter, and the row that is the header under it."""

    delimiter: str
    header: GridRow
    is_doubtful: bool
    """Whether the header could as well be a title, or a prompt that holds a delimiter."""

    @property
    def is_one_column(self) -> bool:
        return len(self.header.cells) == 1


def looks_like_table(lines: Sequence[str], name: str, *, tabs_only: bool) -> bool:
    """Stricter than for a .csv file, since "Define goal, question" is a likely prompt."""
    guess = _guess_table(lines, name, None)
    if guess is None or guess.header.is_prose:
        return False
    if len(guess.header.filled) == 1:
        is_first = not any(line.strip() for line in lines[: guess.header.number - 1])
        return is_first and not tabs_only
    return not guess.is_doubtful and (guess.delimiter == "\t" or not tabs_only)


def may_be_table(lines: Sequence[str], name: str) -> bool:
    return _guess_table(lines, name, None) is not None or _unknown_table(lines, name) is not None


def delimited_rows(lines: Sequence[str], name: str, column: str | None) -> list[Row]:
    if not any(line.strip(DELIMITERS).strip() for line in lines):
        return []
    guess = _guess_table(lines, name, column)
    if guess is None:
        if sample := _unknown_table(lines, name):
            raise tables.unknown_header(sample, column)
        return tables.rows_without_header(list(_parse(lines, name, NO_DELIMITER)), column)
    delimiter = NO_DELIMITER if guess.is_one_column else guess.delimiter
    # A title is free text, so its quotes need not be well formed.
    above = _sample(lines[: guess.header.number - 1], name, delimiter)
    is_padded = guess.header.is_prose
    grid = list(_parse(lines, name, delimiter, guess.header.number, padded=is_padded))
    _check_widths(grid[0], grid[1:])
    return tables.rows_under_header(above + grid, len(above), column)


def _guess_table(lines: Sequence[str], name: str, column: str | None) -> TableGuess | None:
    guesses = []
    for delimiter in DELIMITERS:
        sample = _sample(lines, name, delimiter)
        for index in tables.header_indexes(sample, column):
            header, body = sample[index], sample[index + 1 :]
            fitting = sum(len(r.cells) == len(header.cells) and not r.is_prose for r in body)
            is_doubtful = len(header.filled) == 1 or (index > 0 and 2 * fitting <= len(body))
            guesses.append(TableGuess(delimiter, header, is_doubtful))
    return min(guesses, key=_rank, default=None)


def _rank(guess: TableGuess) -> tuple[bool, int, int]:
    """The first header wins, unless it is a one-word title above a proper table."""
    return guess.is_doubtful, guess.header.number, -len(guess.header.cells)


def _unknown_table(lines: Sequence[str], name: str) -> list[GridRow] | None:
    """The first rows, if they are a table with unusual names rather than prose."""
    for delimiter in DELIMITERS:
        sample = _sample(lines, name, delimiter)
        split = [row for row in sample if len(row.filled) > 1 and not row.is_prose]
        is_rectangular = len({len(row.cells) for row in sample}) == 1
        if 2 * len(split) > len(sample) or (is_rectangular and tables.is_header_like(sample[0])):
            return sample
    return None


def _sample(lines: Sequence[str], name: str, delimiter: str) -> list[GridRow]:
    rows: list[GridRow] = []
    with suppress(InputError):  # The full parse reports it, once the delimiter is known.
        rows.extend(islice(_parse(lines, name, delimiter, strict=False), SAMPLE_ROWS))
    return rows


def _parse(
    lines: Sequence[str],
    name: str,
    delimiter: str,
    first_line: int = 1,
    *,
    padded: bool = False,
    strict: bool = True,
) -> Iterator[GridRow]:
    ended_lines = (line + "\n" for line in islice(lines, first_line - 1, None))
    reader = _csv.reader(ended_lines, delimiter=delimiter, skipinitialspace=padded, strict=strict)
    number = first_line
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield GridRow(number, f"{name}, line {number}", cells)
            number = first_line + reader.line_num
    except _csv.Error:
        raise InputError(
            f"{name}, line {number}: a quote is not closed, or text follows the closing quote. "
            'Put the whole cell in quotes, and write each quote inside it as "".'
        ) from None


def _check_widths(header: GridRow, body: Sequence[GridRow]) -> None:
    """A row of another width has a stray delimiter or line break, which would cut its prompt."""
    width = len(header.cells)
    named_width = max(i for i, cell in enumerate(header.cells, start=1) if cell.strip())
    all_end_in_delimiter = all(row.cells[width:] == [""] for row in body)
    for row in body:
        if not named_width <= len(row.cells) <= width + all_end_in_delimiter:
            raise InputError(
                f"{row.place}: the header has {width} cells and this row has {len(row.cells)}. "
                "Give it one for each column, and quote any that holds a delimiter or line break."
            )
