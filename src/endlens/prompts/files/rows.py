"""A checked row, whatever format it came from."""

import base64
import datetime
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from endlens.errors import InputError
from endlens.prompts.files.limits import MAX_NESTING, MAX_PROMPT_CHARACTERS, too_deep
from endlens.prompts.messages import Prompt, as_text
from endlens.prompts.requests import chat_of
from endlens.text import shortened

SURROGATE = re.compile("[\ud800-\udfff]")


class LostText(str):
    """What a spreadsheet shows where it no longer has the text that was typed."""


@dataclass(frozen=True)
class Row:
    prompt: Prompt
    columns: Mapping[str, Any]
    """The row's other columns, in file order, as values that JSON can hold."""
    place: str
    """Where the row starts, for messages: "prompts.csv, line 7"."""


def checked_row(value: Any, columns: Mapping[str, Any], place: str) -> Row:
    if isinstance(value, LostText):
        raise InputError(
            f"{place}: the prompt {shortened(value)} is a date, an error or a formula with no "
            "saved result. Format the cell as Text and type the prompt again."
        )
    if not isinstance(value, str | list | None):
        raise InputError(
            f"{place}: the prompt is {shortened(value)}, not text or a list of messages. "
            "Store it as a string, or choose another column with --column."
        )
    prompt, cells = _plain(value, place) or "", _plain(columns, place)
    if isinstance(prompt, list):  # the row may be a logged request, with tools and switches
        is_request = "model" in cells
        body = {k: v for k, v in cells.items() if is_request or isinstance(v, list | dict | bool)}
        try:
            prompt = chat_of(body | {"messages": prompt})
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
    if not (text := prompt if isinstance(prompt, str) else as_text(prompt)).strip():
        raise InputError(f"{place}: the prompt is empty. Fill it in or delete the row.")
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise InputError(
            f"{place}: the prompt has {len(text):,} characters, over the limit of "
            f"{MAX_PROMPT_CHARACTERS:,}. Shorten it or delete the row."
        )
    return Row(prompt, cells, place)


def _plain(value: Any, place: str, depth: int = 0) -> Any:
    """The value as strict JSON in UTF-8 can hold it."""
    if isinstance(value, str):
        if not value.isascii() and (surrogate := SURROGATE.search(value)):
            raise InputError(
                f"{place}: the text holds the lone surrogate {surrogate[0]!a}, which is half "
                "of a character. Complete it or delete it."
            )
        return str(value)
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if depth >= MAX_NESTING:
        raise too_deep(place)
    if isinstance(value, dict):
        return {_plain(key, place): _plain(item, place, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, place, depth + 1) for item in value]
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return str(value)
