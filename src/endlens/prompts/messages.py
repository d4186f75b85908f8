"""What a prompt is: a string, or a conversation in OpenAI's message format."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from endlens.errors import InputError

Message = Mapping[str, Any]
Prompt = str | Sequence[Message]

ROLES = ("system", "developer", "user", "assistant", "tool", "function")
MESSAGE_FIELDS = (
    *("role", "content", "name", "tool_calls", "tool_call_id", "function_call"),
    *("refusal", "reasoning", "reasoning_content"),
)
_SAME_ROLES = {"developer": "system", "function": "tool"}
_PART_TEXTS = {
    **dict.fromkeys(("text", "input_text", "output_text"), "text"),
    **{kind: kind for kind in ("refusal", "thinking")},
}
_JSON_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+')


class Chat(list[dict[str, Any]]):
    """The messages of a request, with the rest of it that reaches the model."""

    def __init__(
        self,
        messages: Iterable[dict[str, Any]],
        options: Mapping[str, Any] | None = None,
        other_text: str = "",
    ) -> None:
        super().__init__(messages)
        self.options = dict(options or {})
        """For the chat template: tools, and the thinking switch."""
        self.other_text = other_text
        """Tool definitions, schemas and documents, as plain text."""
        self.sources: list[list[int]] = []
        """For each message, the entries of the request that it came from."""


def with_messages(prompt: Prompt, messages: Iterable[dict[str, Any]]) -> Chat:
    """Other messages, with the rest of this prompt's request."""
    return Chat(messages, **beside_messages(prompt))


def beside_messages(prompt: Prompt) -> dict[str, Any]:
    """What a plain list of its messages would lose."""
    return {key: value for key in ("options", "other_text") if (value := getattr(prompt, key, ""))}


def as_prompts(prompts: Iterable[Prompt]) -> list[Prompt]:
    """A batch as a list. A lone string or conversation is a batch of one."""
    if isinstance(prompts, Mapping) or hasattr(prompts, "columns"):
        raise InputError(
            f"A {type(prompts).__name__} would give its keys, not its prompts. "
            "Pass a list of prompts, such as one column."
        )
    batch: list[Any] = [prompts] if isinstance(prompts, str | Chat) else list(prompts)
    if not batch:
        raise InputError("There are no prompts. Give at least one.")
    is_conversation = all(isinstance(item, Mapping) for item in batch)
    return [batch] if is_conversation else batch


def as_messages(prompt: Prompt) -> list[dict[str, Any]]:
    """A checked conversation in which every message's content is one string."""
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    if not isinstance(prompt, Sequence) or not prompt:
        raise InputError("A prompt must be a string or a list of at least one message.")
    return [_checked(message) for message in prompt]


def as_rendered(prompt: Prompt) -> list[dict[str, Any]]:
    """The messages as engines give them to a chat template: with no empty field, `developer` as
    `system`, and the arguments of tool calls parsed. Fields take one order, since engines change
    it and a score must not."""
    messages = [
        {k: v for k, v in _ordered(message, MESSAGE_FIELDS).items() if v or k == "content"}
        for message in as_messages(prompt)
    ]
    for message in messages:
        message["role"] = _SAME_ROLES.get(message["role"], message["role"])
        if isinstance(message.get("tool_calls"), list):
            message["tool_calls"] = list(map(_ordered_call, message["tool_calls"]))
    return messages


def as_text(prompt: Prompt) -> str:
    """Everything that the sender wrote, for baselines and for display."""
    return "\n".join(written_text(message) for message in as_messages(prompt))


def written_text(message: Message) -> str:
    """A checked message's content, then its other fields, such as tool calls, one a line."""
    return "\n".join(filter(None, [message["content"], fields_text(message)]))


def fields_text(message: Message) -> str:
    others = [value for key, value in message.items() if key not in ("role", "content") and value]
    return "\n".join(filter(None, plain_lines(unescaped(others))))


def plain_lines(value: Any) -> Iterator[str]:
    """Keys and values as plain text, which is what a detector was fitted on."""
    if isinstance(value, dict):
        for name, item in value.items():
            lines = plain_lines(item)
            yield f"{name}: {next(lines, '')}"
            yield from lines
    elif isinstance(value, list):
        for item in value:
            yield from plain_lines(item)
    else:
        yield value if isinstance(value, str) else json.dumps(value, default=str)


def unescaped(value: Any) -> Any:
    """With the escapes undone in strings that hold JSON: engines parse a tool call's arguments."""
    if isinstance(value, dict):
        return {name: unescaped(item) for name, item in value.items()}
    if isinstance(value, list):
        return [unescaped(item) for item in value]
    if isinstance(value, str) and value.lstrip().lstrip("\ufeff").lstrip()[:1] in ("{", "[", '"'):
        text = _JSON_ESCAPES.sub(lambda escapes: json.loads(f'"{escapes[0]}"'), value)
        return text.encode(errors="replace").decode()
    return value


def _ordered(fields: Mapping[str, Any], first: Sequence[str]) -> dict[str, Any]:
    return {name: fields[name] for name in first if name in fields} | dict(fields)


def _ordered_call(call: Any) -> Any:
    if not (isinstance(call, Mapping) and isinstance(call.get("function"), Mapping)):
        return call
    call = {**call, "function": _ordered(call["function"], ("name", "arguments"))}
    return _with_parsed_arguments(_ordered(call, ("id", "type", "function")))


def _with_parsed_arguments(call: Any) -> Any:
    try:
        arguments = json.loads(
            call["function"]["arguments"] or "{}", object_pairs_hook=each_key_once
        )
        json.dumps(arguments, ensure_ascii=False).encode()
    except (KeyError, TypeError, ValueError, RecursionError):  # it stays as it was written
        return call
    return {**call, "function": {**call["function"], "arguments": arguments}}


def each_key_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Parsers differ on which duplicate wins, so an engine might read the one not judged."""
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("an object has the same key twice")
    return fields


def _checked(message: Any) -> dict[str, Any]:
    if not isinstance(message, Mapping) or message.get("role") not in ROLES:
        raise InputError(f"Each message needs a 'role', one of: {', '.join(ROLES)}.")
    content = message.get("content")
    if content is None and message["role"] in ("assistant", "function"):
        content = ""
    elif isinstance(content, list):
        texts = list(map(_text_of_part, content))
        content = "\n".join(text for text, is_thought in texts if not is_thought)
        if thoughts := [text for text, is_thought in texts if is_thought]:
            earlier = [message["reasoning"]] if message.get("reasoning") else []
            message = {**message, "reasoning": "\n".join(plain_lines(earlier + thoughts))}
    if not isinstance(content, str):
        raise InputError("A message's 'content' must be a string or a list of text parts.")
    return {**message, "content": content}


def _text_of_part(part: Any) -> tuple[str, bool]:
    """Its text, and whether that is a thought."""
    kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
    if (
        not isinstance(kind, str)
        or kind not in _PART_TEXTS
        or not isinstance(part.get(_PART_TEXTS[kind]), str)
    ):
        raise InputError(f"Only text can be read, and a message holds a part of type {kind!r}.")
    return part[_PART_TEXTS[kind]], kind == "thinking"
