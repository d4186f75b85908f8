"""The one path from text to tokens.

A conversation is rendered once by the model's own chat template, with unguessable marks around
each message's content and in place of each control string that it holds. The marks tell where
the sender's text lies, and keep both the template and the tokenizer from acting on that text.
"""

import hashlib
import re
import threading
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, pairwise
from typing import Any

import numpy as np
from jinja2 import TemplateError
from numpy.typing import NDArray

from endlens.errors import InputError, PromptError
from endlens.prompts.messages import Prompt, as_messages

Ids = NDArray[np.int64]

MAX_CHARACTERS_PER_TOKEN = 32
_TOKENIZER_BATCH = 256


@dataclass(frozen=True)
class Content:
    """Where one message's content lies in the rendered text."""

    message: int
    role: str
    start: int
    stop: int


@dataclass(frozen=True, eq=False)
class Tokens:
    ids: Ids
    text: str
    offsets: NDArray[np.int32]
    """Each token's start and stop in `text`."""
    contents: tuple[Content, ...]

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def first_sent(self) -> int:
        """The first token that holds the sender's text. Those before it are the template's."""
        start = min((content.start for content in self.contents), default=0)
        return int(np.argmax(self.offsets[:, 1] > start))

    @property
    def open_thought(self) -> str:
        """The tag of a thought that the template has opened. The reply begins inside it."""
        after_sender = self.text[max((content.stop for content in self.contents), default=0) :]
        return "<think>" if after_sender.rstrip().endswith("<think>") else ""

    @property
    def last_of_user(self) -> int:
        stops = [content.stop for content in self.contents if content.role == "user"]
        if not stops:
            raise InputError("positions='user' needs a user message with text in each prompt.")
        starts, ends = self.offsets.T
        return int(np.flatnonzero((starts < stops[-1]) & (ends > 0))[-1])


@dataclass(frozen=True)
class _Rendered:
    text: str
    contents: tuple[Content, ...]
    quoted: tuple[tuple[int, int], ...] = ()
    """Control strings that the sender wrote, as spans of `text`."""


class Encoder:
    def __init__(self, tokenizer: Any, context_length: int, thinking: bool) -> None:
        self._tokenizer = tokenizer
        self._context_length = context_length
        self._thinking = thinking
        # A fast tokenizer keeps its options as state, so calls must not overlap.
        self._lock = threading.Lock()
        self._nonce = uuid.uuid4().hex
        self._mark_pattern = re.compile(f"\ue000{self._nonce}([a-z])(\\d+)\ue001")

    @property
    def has_template(self) -> bool:
        return bool(self._tokenizer.chat_template)

    @property
    def digest(self) -> str:
        with self._lock:
            sample = self._tokenizer("Straße 12,345\n\tdef f(x): 東京 isn't far.")["input_ids"]
        described = (self._tokenizer.chat_template, self._thinking, len(self._tokenizer), sample)
        return hashlib.sha256(repr(described).encode()).hexdigest()[:16]

    def encode(self, prompts: Iterable[Prompt], chat: bool = True) -> list[Tokens]:
        return list(self.stream(prompts, chat))

    def stream(self, prompts: Iterable[Prompt], chat: bool = True) -> Iterator[Tokens]:
        templated = chat and self.has_template
        numbered = enumerate(prompts, 1)
        while batch := {
            number: self._render(prompt, number, templated)
            for number, prompt in islice(numbered, _TOKENIZER_BATCH)
        }:
            texts = [rendered.text for rendered in batch.values()]
            # A template writes its own BOS token, so the tokenizer must not add one.
            pieces = self._tokenize(texts, add_special_tokens=not templated)
            for (number, rendered), whole in zip(batch.items(), pieces, strict=True):
                ids, offsets = self._tokenize_quoted(rendered) if rendered.quoted else whole
                self._require_fit(len(ids), number)
                yield Tokens(ids, rendered.text, offsets, rendered.contents)

    def require_readable(self, prompts: Iterable[Prompt], kind: str) -> None:
        """Fail now, not an hour into the work, if one of these prompts can't be read."""
        try:
            for _ in self.stream(prompts):
                pass
        except PromptError as error:
            raise InputError(f"Among the {kind} prompts: {error}") from error

    def split(self, text: str) -> Ids:
        """Plain text as tokens: no template, no added tokens and no limit."""
        return self._tokenize([text], add_special_tokens=False, split_special_tokens=True)[0][0]

    def passages(self, text: str, length: int) -> list[Ids]:
        """Raw text of any length in even pieces, each opening as the tokenizer opens a text."""
        ids, offsets = self._tokenize([text])[0]
        opening = int(np.argmax(offsets[:, 1] > 0)) if len(ids) else 0
        count = -(-(len(ids) - opening) // (min(length, self._context_length) - opening))
        pieces = np.array_split(ids[opening:], count) if count else []
        return [np.concatenate([ids[:opening], piece]) for piece in pieces]

    def decode(self, ids: Sequence[int], keep_special: bool = False) -> str:
        with self._lock:
            return str(
                self._tokenizer.decode(
                    ids, skip_special_tokens=not keep_special, clean_up_tokenization_spaces=False
                )
            )

    def spell(self, ids: Sequence[int]) -> list[str]:
        """Each token by itself, for display."""
        return [self.decode([token], keep_special=True) for token in ids]

    def find_control_string(self, text: str) -> str | None:
        match = self._control_pattern.search(text)
        return match and match.group()

    @cached_property
    def _controls(self) -> dict[str, bool]:
        """Each string that structures a conversation, and whether the tokenizer calls it special.

        `<think>` and `<tool_call>` are often ordinary added tokens, yet templates act on them.
        """
        template = str(self._tokenizer.chat_template or "")
        return {
            token.content: token.special
            for token in self._tokenizer.added_tokens_decoder.values()
            if token.special or (len(token.content.strip()) > 2 and token.content in template)
        }

    @cached_property
    def _control_pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self._controls, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def _render(self, prompt: Prompt, number: int, templated: bool) -> _Rendered:
        if templated:
            rendered = self._render_chat(as_messages(prompt), number)
        elif isinstance(prompt, str):
            rendered = _Rendered(prompt, (Content(0, "user", 0, len(prompt)),))
        else:
            raise PromptError(
                number,
                "is not a string, and messages need a chat template. "
                "Pass raw text, or use a chat model with chat=True.",
            )
        self._require_fit(len(rendered.text) // MAX_CHARACTERS_PER_TOKEN + 1, number, "at least ")
        if re.search("[\ud800-\udfff]", rendered.text):
            raise PromptError(number, "holds a lone surrogate, which is not Unicode text.")
        return rendered

    def _render_chat(self, messages: list[dict[str, Any]], number: int) -> _Rendered:
        quoted: list[str] = []
        marked = [self._marked(message, i, quoted) for i, message in enumerate(messages)]
        prefilled = messages[-1]["role"] == "assistant" and bool(messages[-1]["content"].strip())
        try:
            text = self._tokenizer.apply_chat_template(
                marked,
                tokenize=False,
                add_generation_prompt=not prefilled,
                continue_final_message=prefilled,
                enable_thinking=self._thinking,
            )
        except (TemplateError, TypeError, ValueError) as error:
            cause = type(error).__name__ if self._nonce in str(error) else error
            raise PromptError(number, f"is rejected by the chat template: {cause}") from error
        rendered = self._unmarked(text, messages, quoted)
        shown = {content.message for content in rendered.contents}
        for i, message in enumerate(messages):
            if message["content"].strip() and i not in shown:
                raise PromptError(
                    number,
                    f"has a {message['role']} message that the chat template leaves out. "
                    "Give that text under a role that the model knows.",
                )
        return rendered

    def _mark(self, kind: str, index: int) -> str:
        return f"\ue000{self._nonce}{kind}{index}\ue001"

    def _marked(self, message: dict[str, Any], index: int, quoted: list[str]) -> dict[str, Any]:
        def quote(match: re.Match[str]) -> str:
            quoted.append(match.group())
            return self._mark("q", len(quoted) - 1)

        def escape(value: Any) -> Any:
            if isinstance(value, str):
                return self._control_pattern.sub(quote, value)
            if isinstance(value, Mapping):
                return {escape(key): escape(item) for key, item in value.items()}
            return [escape(item) for item in value] if isinstance(value, list | tuple) else value

        escaped: dict[str, Any] = escape(message)
        # The marks go inside the outer whitespace, which many templates trim.
        if core := escaped["content"].strip():
            between = self._mark("a", index) + core + self._mark("z", index)
            escaped["content"] = escaped["content"].replace(core, between, 1)
        return escaped

    def _unmarked(self, text: str, messages: list[dict[str, Any]], quoted: list[str]) -> _Rendered:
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
        return _Rendered("".join(pieces), tuple(contents), tuple(spans))

    def _tokenize_quoted(self, rendered: _Rendered) -> tuple[Ids, NDArray[np.int32]]:
        """Tokenize between the template's own control strings, with the sender's kept as text."""
        text = rendered.text
        blanked = list(text)
        cuts = {0, len(text)}
        for start, stop in rendered.quoted:
            blanked[start:stop] = "\0" * (stop - start)
            if not self._controls[text[start:stop]]:
                cuts.add(start + 1)  # the tokenizer has no switch for these, so break the string
        own = {match.span() for match in self._control_pattern.finditer("".join(blanked))}
        spans = list(pairwise(sorted(cuts.union(*own))))
        pieces = self._tokenize(
            [text[a:b] for a, b in spans], add_special_tokens=False, split_special_tokens=True
        )
        ids, offsets = [], []
        for (start, stop), (piece_ids, piece_offsets) in zip(spans, pieces, strict=True):
            if (start, stop) in own:
                ids.append(np.array([self._tokenizer.convert_tokens_to_ids(text[start:stop])]))
                offsets.append(np.array([[start, stop]], dtype=np.int32))
            else:
                ids.append(piece_ids)
                offsets.append(piece_offsets + start)
        return np.concatenate(ids), np.concatenate(offsets)

    def _tokenize(self, texts: list[str], **options: bool) -> list[tuple[Ids, NDArray[np.int32]]]:
        with self._lock:
            batch = self._tokenizer(
                texts,
                return_offsets_mapping=True,
                return_attention_mask=False,
                verbose=False,
                **options,
            )
        return [
            (np.array(ids, dtype=np.int64), np.array(offsets, dtype=np.int32).reshape(-1, 2))
            for ids, offsets in zip(batch["input_ids"], batch["offset_mapping"], strict=True)
        ]

    def _require_fit(self, length: int, number: int, qualifier: str = "") -> None:
        if length == 0:
            raise PromptError(number, "is empty. Give it some text.")
        if length > self._context_length:
            raise PromptError(
                number,
                f"has {qualifier}{length:,} tokens, past the model's context "
                f"length of {self._context_length:,}. Shorten it: nothing is truncated.",
            )
