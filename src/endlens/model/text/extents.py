"""Where each message of a conversation lies among its tokens, tool calls included."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from endlens.model.text.template import Content
from endlens.model.text.tokens import Tokens
from endlens.prompts.messages import fields_text, written_text
from endlens.scoring import Extent

# Every tool call has these, and few templates print them.
_STRUCTURE = ("id", "tool_call_id", "type", "index")
_ENVELOPE = (
    *_STRUCTURE,
    *("tool_calls", "function", "function_call", "name", "arguments"),
    *("reasoning", "reasoning_content", "refusal"),
)
_TOKEN = re.compile(r"[\w-]{,48}", re.ASCII)


@dataclass(frozen=True)
class Located:
    tokens: Tokens
    extents: tuple[Extent, ...]
    contents: tuple[Content, ...]
    """Each extent's text."""
    unprinted: Mapping[int, str]
    """By message, the text that the template drops, or prints in a form of its own."""


def located(tokens: Tokens, messages: Sequence[Mapping[str, Any]]) -> Located:
    contents, unprinted = list(tokens.contents), {}
    for index, message in enumerate(messages):
        fields = {k: v for k, v in message.items() if k not in ("role", "content") and v}
        if not (texts := list(_texts(fields))):
            continue
        # Its fields can stand only between its neighbours' texts.
        low = max((each.stop for each in contents if each.message < index), default=0)
        later = (each.start for each in contents if each.message > index and each.start >= low)
        high = min(later, default=len(tokens.text))
        places = [(tokens.text.find(text, low, high), len(text)) for text in texts]
        spans = [(at, at + size) for at, size in places if at >= 0]
        if len(spans) < len(texts):
            unprinted[index] = fields_text(message)
        if spans:
            spans += [(each.start, each.stop) for each in contents if each.message == index]
            whole = Content(index, message["role"], min(spans)[0], max(stop for _, stop in spans))
            contents = [each for each in contents if each.message != index] + [whole]
    printed = {each.message for each in tokens.contents if each.start < each.stop}
    for index, message in enumerate(messages):
        if message["content"].strip() and index not in printed:
            unprinted[index] = written_text(message)
    contents.sort(key=lambda each: (each.start, each.stop))
    contents = contents or [Content(len(messages) - 1, "user", 0, 0)]
    starts, stops = tokens.offsets.T
    firsts = [int(np.argmax(stops > each.start)) for each in contents]
    extents = []
    for i, (content, first, end) in enumerate(
        zip(contents, firsts, [*firsts[1:], len(tokens)], strict=True)
    ):
        end = max(end, first + 1)
        if content.start == content.stop:  # the template changed it, so its end is not known
            contents[i] = content = replace(content, stop=int(stops[first:end].max()))
        stop = first + max(int((starts[first:end] < content.stop).sum()), 1)
        following = messages[content.message + 1 : content.message + 2]
        is_answered = all(message["role"] == "assistant" for message in following)
        role = messages[content.message]["role"]
        extents.append(Extent(content.message, role, first, stop, end, is_answered))
    return Located(tokens, tuple(extents), tuple(contents), unprinted)


def _texts(value: Any, is_envelope: bool = True) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            if not (is_envelope and name in _ENVELOPE):
                yield name
            if not (is_envelope and name in _STRUCTURE and _TOKEN.fullmatch(str(item))):
                yield from _texts(
                    item, is_envelope and name in ("tool_calls", "function", "function_call")
                )
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item, is_envelope)
    elif isinstance(value, str) and value.strip():
        yield value.strip()
