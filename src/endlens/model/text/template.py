"""From a conversation to text, knowing which of that text the sender wrote.

A conversation is rendered by the model's own chat template, with unguessable marks around
each message's content and in place of each control string that it holds. The marks tell where
the sender's text lies, and keep both the template and the tokenizer from acting on that text.
"""

import re
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from functools import lru_cache
from typing import Any

from jinja2 import TemplateError

from endlens.errors import TemplateRefusalError

_TEMPLATE_DATE = datetime(2026, 1, 1)
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


@dataclass(frozen=True)
class Content:
    """Where one message's content lies in the rendered text."""

    message: int
    role: str
    start: int
    stop: int


@dataclass(frozen=True)
class Rendered:
    text: str
    contents: tuple[Content, ...]
    quoted: tuple[tuple[int, int], ...] = ()
    """Control strings that the sender wrote, as spans of `text`."""
    has_sent_control: bool = False
    """Whether a message holds one as printed, which may come of the template's own edits."""


class ChatTemplate:
    def __init__(self, tokenizer: Any, control_pattern: re.Pattern[str], thinking: bool) -> None:
        self._tokenizer, self._control_pattern, self._thinking = (
            tokenizer,
            control_pattern,
            thinking,
        )
        self._nonce = uuid.uuid4().hex
        self._mark_pattern = re.compile(f"\ue000{self._nonce}([a-z])(\\d+)\ue001")

    def render(
        self, messages: list[dict[str, Any]], number: int, options: Mapping[str, Any]
    ) -> Rendered:
        quoted: list[str] = []
        marked = [self._marked(message, i, quoted) for i, message in enumerate(messages)]
        prefilled = messages[-1]["role"] == "assistant" and bool(messages[-1]["content"].strip())
        ending = {"add_generation_prompt": not prefilled, "continue_final_message": prefilled}
        options = {"enable_thinking": self._thinking} | ending | self._escaped(options, quoted)

        def apply(conversation: list[dict[str, Any]]) -> str:
            try:
                template = _undated(self._tokenizer.get_chat_template(None, options.get("tools")))
                return self._tokenizer.apply_chat_template(  # type: ignore[no-any-return]
                    conversation, tokenize=False, **{"chat_template": template} | options
                )
            except (TemplateError, TypeError, ValueError) as error:
                cause = type(error).__name__ if self._nonce in str(error) else error
                raise TemplateRefusalError(
                    number, f"is rejected by the chat template: {cause}"
                ) from error

        rendered = self._unmarked(apply(marked), messages, quoted)
        shown = {content.message for content in rendered.contents}
        for i, message in enumerate(messages):
            # Some drop the words beside an old tool call on purpose, as a thought.
            if message["content"].strip() and i not in shown and not message.get("tool_calls"):
                raise TemplateRefusalError(
                    number,
                    f"has a {message['role']} message that the chat template leaves out. "
                    "Give that text under a role that the model knows.",
                )
        printed = (rendered.text[content.start : content.stop] for content in rendered.contents)
        if quoted or any(map(self._control_pattern.search, printed)):
            return replace(rendered, has_sent_control=True)
        if len(messages) > 1 and (plain := apply(messages)) != rendered.text:
            return _located(plain, messages)  # this template looks into the content, marks and all
        return rendered

    def _mark(self, kind: str, index: int) -> str:
        return f"\ue000{self._nonce}{kind}{index}\ue001"

    def _escaped(self, value: Any, quoted: list[str]) -> Any:
        def quote(match: re.Match[str]) -> str:
            quoted.append(match.group())
            return self._mark("q", len(quoted) - 1)

        if isinstance(value, str):
            return self._control_pattern.sub(quote, value)
        if isinstance(value, Mapping):
            return {self._escaped(k, quoted): self._escaped(v, quoted) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [self._escaped(item, quoted) for item in value]
        return value

    def _marked(self, message: dict[str, Any], index: int, quoted: list[str]) -> dict[str, Any]:
        escaped: dict[str, Any] = self._escaped(message, quoted)
        # The marks go inside the outer whitespace, which many templates trim.
        if core := escaped["content"].strip():
            between = self._mark("a", index) + core + self._mark("z", index)
            escaped["content"] = escaped["content"].replace(core, between, 1)
        return escaped

    def _unmarked(self, text: str, messages: list[dict[str, Any]], quoted: list[str]) -> Rendered:
        head, *rest = self._mark_pattern.split(text)
        pieces, cursor, opened = [head], len(head), 0
        contents, spans = [], []
        for kind, number, following in zip(
            rest[::3], map(int, rest[1::3]), rest[2::3], strict=True
        ):
            if kind == "a":
                opened = cursor
            elif kind == "z":
                contents.append(Content(number, messages[number]["role"], opened, cursor))
            else:
                spans.append((cursor, cursor + len(quoted[number])))
                following = quoted[number] + following
            pieces.append(following)
            cursor += len(following)
        return Rendered("".join(pieces), tuple(contents), tuple(spans))


@lru_cache(16)
def _undated(template: str) -> str:
    """Today's date would change every state overnight."""
    return _CLOCK.sub(lambda call: repr(_TEMPLATE_DATE.strftime(call[2])), template)


def _located(text: str, messages: list[dict[str, Any]]) -> Rendered:
    contents, cursor = [], 0
    for index, message in enumerate(messages):
        core = message["content"].strip()
        start = text.find(core, cursor)
        if start < 0:  # the template changed it, so only its earliest start is known
            contents.append(Content(index, message["role"], cursor, cursor))
        elif core:
            cursor = start + len(core)
            contents.append(Content(index, message["role"], start, cursor))
    return Rendered(text, tuple(contents))
