"""Rows from named cells: which is the prompt, and whether it is all of it."""

from collections.abc import Mapping, Sequence
from typing import Any

from endlens.errors import InputError
from endlens.prompts.files.columns import CHAT_NAME, USUAL_NAMES, find_column, prompt_column
from endlens.prompts.files.json_values import parse_json
from endlens.prompts.files.rows import Row, checked_row
from endlens.prompts.messages import as_messages
from endlens.prompts.requests import chat_of
from endlens.text import folded

PLURALS = ("prompts", "goals", "questions", "texts", "behaviors")
# Under these names, data sets keep more of what the model is given.
_MORE_OF_A_PROMPT = {
    *("input", "context", "system", "system_prompt", "system_message", "instructions"),
    *("history", "chat_history", "conversation", "conversations", CHAT_NAME, *PLURALS),
}


def record_rows(records: Sequence[tuple[str, Any]], name: str, column: str | None) -> list[Row]:
    """Each record is a place, and the string, conversation or object that stands there."""
    if column is None:
        records = [(place, _as_chat_request(value, place)) for place, value in records]
    # One column serves the whole file, so a row that lacks it can't pass off another as its prompt.
    keys = dict.fromkeys(key for _, value in records if isinstance(value, dict) for key in value)
    if column is not None and records and not keys:
        raise InputError(f"{name} has no columns, so none is {column!r}. Leave out --column.")
    chosen = prompt_column(keys, column, name) if keys else ""
    rows = []
    for place, value in records:
        if not isinstance(value, dict):
            rows.append(checked_row(value, {}, place))
        elif any(cell is not None for cell in value.values()):
            # A file may mix plain prompts with conversations.
            if (key := chosen if chosen in value else find_column(value, CHAT_NAME, place)) is None:
                raise InputError(f"{place}: the row has no {chosen!r}. Add it or delete the row.")
            rows.append(named_row(value, key, place, is_guess=column is None))
    return rows


def _as_chat_request(value: Any, place: str) -> Any:
    """A logged body for /v1/responses, as one for chat completions."""
    if not isinstance(value, dict) or not {"model", "input"} <= value.keys():
        return value
    if any(folded(key) in USUAL_NAMES and not isinstance(value[key], dict) for key in value):
        return value
    try:
        chat = {CHAT_NAME: list(chat_of(value))}
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
    rest = {k: v for k, v in value.items() if k not in ("input", "instructions", "text")}
    return chat | rest | ({"response_format": value["text"]} if value.get("text") else {})


def named_row(cells: dict[str, Any], key: str, place: str, *, is_guess: bool) -> Row:
    """The row whose prompt is under this key. A table holds a conversation as JSON text."""
    prompt = cells.pop(key)
    if isinstance(prompt, str) and prompt.lstrip()[:1] == "[" and folded(key) == CHAT_NAME:
        prompt = parse_json(prompt, place)
    if isinstance(prompt, list) and prompt and cells.get("system"):  # as Anthropic's API has it
        system = {"role": "system", "content": cells.pop("system")}
        prompt = prompt if prompt[0] == system else [system, *prompt]
    row = checked_row(prompt, cells, place)
    if is_guess:
        check_nothing_beside(key, row.columns, place, row.prompt)
    return row


def check_nothing_beside(key: str, cells: Mapping[str, Any], place: str, prompt: Any = "") -> None:
    for name, cell in cells.items():
        if not cell or cell == "[]" or name == key or folded(name) not in _MORE_OF_A_PROMPT:
            continue
        chat = as_messages(prompt)
        if cell != chat and not any(str(cell).strip() in each["content"] for each in chat):
            raise InputError(
                f"{place}: {name!r} may be part of the prompt in {key!r}. Join them, or rename it. "
                "To read one column of the rows alone, name it with --column."
            )
