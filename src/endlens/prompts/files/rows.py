"""A checked row, whatever format it came from."""

import base64
import datetime
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from endlens.errors import InputError
from endlens.prompts.files.columns import shortened
from endlens.prompts.files.limits import MAX_NESTING, MAX_PROMPT_CHARACTERS, too_deep
from endlens.prompts.messages import Prompt, as_messages, as_text
from endlens.prompts.requests import chat_of

SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Row:
    prompt: Prompt
    columns: Mapping[str, Any]
    """The row's other columns, in file order, as values that JSON can hold."""
    place: str
    """Where the row starts, for messages: "prompts.csv, line 7"."""


def checked_row(prompt: Any, columns: Mapping[str, Any], place: str) -> Row:
    plain_columns = _plain(columns, place) if columns else {}
    checked = _checked_prompt(prompt, place)
    if not isinstance(checked, str):  # the row may be a logged request, with tools and switches
        fields = {
            k: v
            for k, v in plain_columns.items()
            if isinstance(v, list | dict | bool) or "model" in plain_columns
        }
        checked = chat_of(fields | {"messages": checked})
    return Row(checked, plain_columns, place)


def _checked_prompt(value: Any, place: str) -> Prompt:
    prompt: Prompt
    if value is None or isinstance(value, str):
        prompt = text = _plain(value or "", place)
    elif isinstance(value, list):
        messages = _plain(value, place)
        try:
            prompt = as_messages(messages)
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        text = as_text(prompt)
    else:
        raise InputError(
            f"{place}: the prompt is {shortened(value)}, not text or a list of messages. "
            "Store it as a string, or choose another column with --column."
        )
    if not text.strip():
        raise InputError(f"{place}: the prompt is empty. Fill it in or delete the row.")
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise InputError(
            f"{place}: the prompt has {len(text):,} characters, over the limit of "
            f"{MAX_PROMPT_CHARACTERS:,}. Shorten it or delete the row."
        )
    return prompt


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
