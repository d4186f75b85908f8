"""JSON and JSON Lines. Either is found under the other's extension, so the content decides."""

import re
from typing import Any

from endlens.prompts.files.columns import folded, wanted_names
from endlens.prompts.files.json_values import is_json, parse_json
from endlens.prompts.files.records import Record, record_rows
from endlens.prompts.files.rows import Row
from endlens.prompts.files.text import split_lines

# Narrower than a leading bracket, because prompts begin with "[INST]" or "{name}" too.
JSON_OPENING = re.compile(r'\s*(?:\{\s*"|\[\s*["{\[\]])')
LIST_KEYS = ("prompts", "data", "rows", "items", "records", "examples")


def looks_like_json(text: str) -> bool:
    if JSON_OPENING.match(text):
        return True
    lines = (line.strip() for line in text.split("\n"))
    return all(line[0] == '"' and is_json(line) for line in lines if line)


def may_be_json(lines: list[str]) -> bool:
    """Whether JSON opens just below the top, as it does under a comment or a Markdown fence."""
    return any(JSON_OPENING.match("\n".join(lines[n : n + 2])) for n in range(5))


def json_rows(text: str, name: str, column: str | None, *, expect_lines: bool) -> list[Row]:
    first_line, _, rest = text.strip().partition("\n")
    is_spread_out = first_line.strip() in ("[", "{")
    if rest and (is_json(first_line) or (expect_lines and not is_spread_out and not is_json(text))):
        records = _line_records(text, name)
    else:
        document = parse_json(text, name, whole_file=True)
        items = _items(document, column)
        if items is None:
            line = text.count("\n", 0, len(text) - len(text.lstrip())) + 1
            records = [(f"{name}, line {line}", document)]
        else:
            records = [(f"{name}, item {n}", item) for n, item in enumerate(items, start=1)]
    return record_rows(records, name, column)


def _line_records(text: str, name: str) -> list[Record]:
    lines = enumerate(split_lines(text, name), start=1)
    placed = ((f"{name}, line {number}", line) for number, line in lines if line.strip())
    return [(place, parse_json(line, place)) for place, line in placed]


def _items(document: Any, column: str | None) -> list[Any] | None:
    """The records that a document lists, or None if it is one record itself."""
    if isinstance(document, list):
        return None if _is_conversation(document, column) else document
    if not isinstance(document, dict):
        return None
    lists = [v for key, v in document.items() if folded(key) in LIST_KEYS and isinstance(v, list)]
    prompts = [value for key, value in document.items() if folded(key) in wanted_names(column)]
    if not prompts:
        return lists[0] if len(lists) == 1 else None
    if any(isinstance(value, str) or _is_conversation(value, None) for value in prompts):
        return None
    return _transposed(document)


def _is_conversation(value: Any, column: str | None) -> bool:
    """Rows may have a 'role' column too, but then they also have a prompt column."""
    first = value[0] if isinstance(value, list) and value else None
    if not isinstance(first, dict) or "role" not in first:
        return False
    return not any(folded(key) in wanted_names(column) for key in first)


def _transposed(table: dict[str, Any]) -> list[Any] | None:
    """Rows from whole columns: lists, or the objects keyed by index that pandas writes."""
    columns = [dict(enumerate(v)) if isinstance(v, list) else v for v in table.values()]
    if not all(isinstance(cells, dict) and cells.keys() == columns[0].keys() for cells in columns):
        return None
    if not all(str(index).isdigit() for index in columns[0]):
        return None
    return [
        {key: cells[index] for key, cells in zip(table, columns, strict=True)}
        for index in columns[0]
    ]
