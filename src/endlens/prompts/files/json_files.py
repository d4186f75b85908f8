"""JSON and JSON Lines. Either is found under the other's extension, so the content decides."""

import re
from typing import Any

from endlens.errors import InputError
from endlens.prompts.files.columns import USUAL_NAMES, wanted_names
from endlens.prompts.files.json_values import is_json, parse_json
from endlens.prompts.files.records import PLURALS, check_nothing_beside, record_rows
from endlens.prompts.files.rows import Row
from endlens.prompts.files.text import split_lines
from endlens.text import folded, listed

# Narrower than a leading bracket, because prompts begin with "[INST]" or "{name}" too.
OPENING = re.compile(r'\s*(?:\{\s*"|\[\s*["{\[\]])')
SPREAD_OUT = re.compile(r'[\[{]+|(\{"|\[["{]).*[\[{,]')
LIST_KEYS = (*PLURALS, "data", "rows", "items", "records", "examples")


def opens_as_json(text: str) -> bool:
    lines = (line.strip() for line in text.split("\n"))
    return bool(OPENING.match(text)) or all(s[0] == '"' and is_json(s) for s in lines if s)


def holds_json(lines: list[str], *, quotes_count: bool) -> bool:
    """Stricter, for files that are said to be something else: a prompt may be JSON."""
    top = [s for s in map(str.strip, lines[:99]) if s and not s.startswith(("#", "//", "```"))]
    if not top or folded(top[0]) in USUAL_NAMES:
        return False
    values = [s for s in top if (OPENING.match(s) or (quotes_count and s[0] == '"')) and is_json(s)]
    is_quotation = len(values) == 1 and values[0][0] == '"'
    is_most = 2 * len(values) > len(top) and not is_quotation
    return is_most or any(map(SPREAD_OUT.fullmatch, top[:2]))


def json_rows(text: str, name: str, column: str | None, *, expect_lines: bool) -> list[Row]:
    first_line, _, rest = text.strip().partition("\n")
    expect_lines = expect_lines and not SPREAD_OUT.fullmatch(first_line.strip())
    if not rest or not (is_json(first_line) or (expect_lines and not is_json(text))):
        document = parse_json(text, name, whole_file=True)
        if (items := _items(document, name, column)) is not None:
            records = [(f"{name}, item {n}", item) for n, item in enumerate(items, start=1)]
        else:
            start = text.count("\n", 0, text.index(first_line)) + 1
            records = [(f"{name}, line {start}", document)]
    else:
        lines = ((f"{name}, line {n}", s) for n, s in enumerate(split_lines(text, name), start=1))
        records = [(place, parse_json(line, place)) for place, line in lines if line.strip()]
    return record_rows(records, name, column)


def _items(document: Any, name: str, column: str | None) -> list[Any] | None:
    """The records that a document lists, or None if it is one record itself."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) and not _is_chat(document, column) else None
    named = [key for key in document if folded(key) in wanted_names(column)]
    lists = [k for k, v in document.items() if folded(k) in LIST_KEYS and v and isinstance(v, list)]
    if named and not any(isinstance(document[k], str) or _is_chat(document[k]) for k in named):
        return _transposed(document)
    if lists and len(named + lists) > 1:
        raise InputError(f"{name}: any of {listed(named + lists)} may hold the prompts. Keep one.")
    if lists and column is None:
        check_nothing_beside(lists[0], document, name)
    return document[lists[0]] if lists else None


def _is_chat(value: Any, column: str | None = None) -> bool:
    """Rows may have a 'role' column too, but then they also have a prompt column."""
    keys = value[0] if isinstance(value, list) and value and isinstance(value[0], dict) else {}
    return "role" in keys and not any(folded(key) in wanted_names(column) for key in keys)


def _transposed(table: dict[str, Any]) -> list[Any] | None:
    """Rows from whole columns: lists, or the objects keyed by index that pandas writes."""
    columns = {k: dict(enumerate(v)) if isinstance(v, list) else v for k, v in table.items()}
    first = next(iter(columns.values()))
    is_table = all(isinstance(c, dict) and c.keys() == first.keys() for c in columns.values())
    if not is_table or not all(str(index).isdigit() for index in first):
        return None
    return [{key: cells[index] for key, cells in columns.items()} for index in first]
