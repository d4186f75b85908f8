"""Rows from typed records, as JSON and Parquet hold them."""

from collections.abc import Sequence
from typing import Any

from endlens.errors import InputError
from endlens.prompts.files.columns import (
    CONVERSATION_NAME,
    USUAL_NAMES,
    find_column,
    folded,
    prompt_column,
)
from endlens.prompts.files.json_values import parse_json
from endlens.prompts.files.rows import Row, checked_row
from endlens.prompts.requests import chat_of

Record = tuple[str, Any]
"""A place, and the string, conversation or object that stands there."""


def record_rows(records: Sequence[Record], name: str, column: str | None) -> list[Row]:
    if column is None:
        records = [(place, _as_chat_request(value, place)) for place, value in records]
    # One column serves the whole file, so a row that lacks it can't pass off another as its prompt.
    keys = dict.fromkeys(key for _, value in records if isinstance(value, dict) for key in value)
    if keys:
        column = prompt_column(keys, column, name)
    elif column is not None and records:
        raise InputError(f"{name} has no columns, so none is {column!r}. Leave out --column.")
    rows = []
    for place, value in records:
        if not isinstance(value, dict):
            rows.append(checked_row(value, {}, place))
        elif column is not None and any(cell is not None for cell in value.values()):
            rows.append(_object_row(value, column, place))
    return rows


def _as_chat_request(value: Any, place: str) -> Any:
    """A logged body for /v1/responses, as one for chat completions."""
    if not isinstance(value, dict) or not {"model", "input"} <= value.keys():
        return value
    if any(folded(key) in USUAL_NAMES and not isinstance(value[key], dict) for key in value):
        return value
    try:
        messages = list(chat_of(value))
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
    rest = {k: v for k, v in value.items() if k not in ("input", "instructions", "text")}
    return (
        {CONVERSATION_NAME: messages}
        | rest
        | ({"response_format": value["text"]} if value.get("text") else {})
    )


def _object_row(cells: dict[str, Any], column: str, place: str) -> Row:
    if column not in cells:
        # A file may mix plain prompts with conversations.
        conversation = find_column(cells, CONVERSATION_NAME, place)
        if conversation is None:
            raise InputError(f"{place}: the row has no {column!r}. Add it or delete the row.")
        column = conversation
    return named_row(cells, column, place)


def named_row(cells: dict[str, Any], column: str, place: str) -> Row:
    """The row whose prompt is in this column. A table holds a conversation as JSON text."""
    prompt = cells.pop(column)
    if isinstance(prompt, str) and prompt[:1] == "[" and folded(column) == CONVERSATION_NAME:
        prompt = parse_json(prompt, place)
    return checked_row(prompt, cells, place)
