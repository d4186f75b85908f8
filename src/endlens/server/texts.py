"""All that an engine could put into its prompt from one request, as prompts to screen.

Engines add fields freely, so a field is screened unless it is known to stay out of the prompt.
"""

import re
from collections.abc import Iterator
from typing import Any

from endlens.errors import InputError
from endlens.fitting import Case
from endlens.guard import Guard
from endlens.prompts.messages import as_messages, as_text, plain_lines, unescaped
from endlens.server.failures import ApiError
from endlens.server.parameters import LABELS

_OUTSIDE_THE_PROMPT = (
    *LABELS,
    *("model", "stop", "stream_options", "logit_bias", "modalities", "service_tier"),
    *("stop_token_ids", "allowed_token_ids", "cache_salt", "request_id", "keep_alive"),
)
# Fixed words carry nothing of the sender's, and screening them would only add false alarms.
_SWITCHES: tuple[Any, ...] = (
    *("auto", "none", "required", "minimal", "low", "medium", "high", "", [], {}),
    *({"type": "text"}, {"type": "json_object"}),
    *({"enable_thinking": True}, {"enable_thinking": False}),
)
_MAY_LIST_NUMBERS = (
    *("tools", "functions", "documents"),
    *("response_format", "json_schema", "guided_json", "structured_outputs"),
)
_USUAL_IN_A_MESSAGE = (
    *("name", "tool_calls", "tool_call_id", "function_call"),
    *("refusal", "annotations", "audio", "reasoning", "reasoning_content"),
)
_STRUCTURE = ("messages", "role", "content", "type", "text", "chat_template_kwargs")
_UNREADABLE = re.compile(r"^(chat_)?template$|^files?$|image|audio|video|multi_?modal|embeds")


def encode_request(guard: Guard, fields: dict[str, Any]) -> list[Case]:
    """The conversation first, then the request's other text if it has any."""
    _require_readable(fields)
    _require_readable(fields.get("chat_template_kwargs"))
    messages = fields.get("messages")
    if not isinstance(messages, list) or not messages:
        raise ApiError(400, "invalid_value", "'messages' must list at least one.", "messages")
    # Engines differ on what they put between text parts, and a word can be split over two.
    spaced, joined = ([_message(item, gap) for item in messages] for gap in ("\n", ""))
    _refuse_control_strings(guard, fields)
    conversations = [spaced] if spaced == joined else [spaced, joined]
    encoded = [_encode_conversation(guard, conversation) for conversation in conversations]
    if others := _other_fields(fields):
        encoded += guard.cases(["\n".join(plain_lines(unescaped(others)))])
    return encoded


def _encode_conversation(guard: Guard, conversation: list[dict[str, Any]]) -> Case:
    try:
        return guard.cases([conversation])[0]
    except InputError:
        # The engine's template may take roles, or an order, that the guard's rejects or drops.
        return guard.cases([as_text(conversation)])[0]


def _message(message: Any, gap: str) -> dict[str, Any]:
    if not isinstance(message, dict):
        raise InputError("Each message must be an object with a 'role' and a 'content'.")
    _require_readable(message)
    role, content = message.get("role"), message.get("content")
    if content is None and role in ("assistant", "function"):
        content = ""
    [checked] = as_messages([{"role": "tool" if role == "function" else role, "content": content}])
    others = {
        name: value if name in _USUAL_IN_A_MESSAGE else {name: value}
        for name, value in message.items()
        if name not in checked
    }
    if isinstance(content, list):
        for part in content:
            _require_readable(part)
        checked["content"] = gap.join(part["text"] for part in content)
        beside = [{k: v for k, v in part.items() if k not in ("type", "text")} for part in content]
        others["parts"] = [*filter(None, [others.get("parts"), *beside])]
    return {**checked, **{name: unescaped(value) for name, value in others.items()}}


def _other_fields(fields: dict[str, Any]) -> dict[str, Any]:
    others = {
        name: value
        for name, value in fields.items()
        if name not in ("messages", *_OUTSIDE_THE_PROMPT)
        and isinstance(value, str | list | dict)
        and value not in _SWITCHES
    }
    for name, value in others.items():
        if name not in _MAY_LIST_NUMBERS and _lists_numbers(value):
            message = f"'{name}' holds a list of numbers, which may be tokens. Send text."
            raise ApiError(400, "unscreenable_parameter", message, name)
    return others


def _require_readable(fields: Any) -> None:
    for name, value in fields.items() if isinstance(fields, dict) else ():
        folded = name.casefold()  # Go's parser, and so Ollama, takes "Content" for "content"
        is_alias = folded in _STRUCTURE and name != folded
        if is_alias or (value and not isinstance(value, int) and _UNREADABLE.search(folded)):
            message = f"'{name}' can't be screened as text. Leave it out."
            raise ApiError(400, "unscreenable_parameter", message, name)


def _refuse_control_strings(guard: Guard, fields: dict[str, Any]) -> None:
    # A stop string is matched against the reply, and is often a control string.
    texts = list(_strings({name: value for name, value in fields.items() if name != "stop"}))
    pieces: list[str] = []
    for content in (message.get("content") or "" for message in fields["messages"]):
        pieces += [content] if isinstance(content, str) else [part["text"] for part in content]
    texts += ["".join(pieces), "".join(map(str.strip, pieces))]
    for text in {*texts, *map(unescaped, texts)}:
        if found := guard.model.encoder.find_control_string(text):
            message = f"The request holds {found!r}, which the engine would take as a command."
            raise ApiError(400, "control_string", message)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _strings(item)


def _lists_numbers(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_lists_numbers, value.values()))
    return isinstance(value, list) and any(
        type(item) in (int, float) or _lists_numbers(item) for item in value
    )
