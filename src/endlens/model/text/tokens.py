"""The one path from text to tokens."""

import copy
import hashlib
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers.decoders import DecodeStream

from endlens.batching import Ids
from endlens.errors import InputError, ModelError, PromptError, among
from endlens.model.text.template import ChatTemplate, Content, Rendered
from endlens.prompts import thoughts
from endlens.prompts.messages import Prompt, as_messages

Offsets = NDArray[np.int32]

MAX_CHARACTERS_PER_TOKEN = 32
_TOKENIZER_BATCH = 256
_TAIL_CHARACTERS = 64


@dataclass(frozen=True, eq=False)
class Tokens:
    ids: Ids
    text: str
    offsets: Offsets
    """Each token's start and stop in `text`."""
    contents: tuple[Content, ...]
    has_sent_control: bool
    """Whether a message holds a control string. Here it is text; an engine would obey it."""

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
        return next(filter(self._after_sender.rstrip().endswith, thoughts.OPENINGS), "")

    @property
    def is_continued(self) -> bool:
        """Whether a reply goes on from the sender's own text, as in raw text or after a prefill."""
        return not self._after_sender

    @property
    def _after_sender(self) -> str:
        return self.text[max((content.stop for content in self.contents), default=0) :]

    @property
    def last_of_user(self) -> int:
        stops = [content.stop for content in self.contents if content.role == "user"]
        if not stops:
            raise InputError("positions='user' needs a user message with text in each prompt.")
        starts, ends = self.offsets.T
        return int(np.flatnonzero((starts < stops[-1]) & (ends > 0))[-1])


def require_fast(tokenizer: Any) -> None:
    if not getattr(tokenizer, "is_fast", False):
        raise ModelError(
            "endlens needs a fast tokenizer, which tells where each token lies. For Mistral's "
            "models, load it with mistral_format=False, or in vLLM with --tokenizer-mode hf."
        )


class Encoder:
    def __init__(
        self, tokenizer: Any, vocabulary: int, context_length: int, thinking: bool
    ) -> None:
        require_fast(tokenizer)
        self._vocabulary = vocabulary
        # A copy: a fast tokenizer keeps its options as state, and the user may set it to truncate.
        self._tokenizer = tokenizer = copy.deepcopy(tokenizer)
        self._context_length = context_length
        self._thinking = thinking
        self._lock = threading.Lock()
        self._spelled: dict[int, str] = {}
        self._template = ChatTemplate(tokenizer, self.control_pattern, thinking)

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

    def stream(
        self, prompts: Iterable[Prompt], chat: bool = True, first: int = 1
    ) -> Iterator[Tokens]:
        """An error names its prompt by a number, which counts from `first`."""
        templated = chat and self.has_template
        numbered = enumerate(prompts, first)
        while batch := {
            number: self._render(prompt, number, templated)
            for number, prompt in islice(numbered, _TOKENIZER_BATCH)
        }:
            texts = [rendered.text for rendered in batch.values()]
            # A template writes its own BOS token, so the tokenizer must not add one.
            pieces = self._tokenize(texts, add_special_tokens=not templated)
            for (number, rendered), whole in zip(batch.items(), pieces, strict=True):
                ids, offsets = self._spelled_out(rendered, *whole) if templated else whole
                self._require_fit(len(ids), number)
                if ids.max() >= self._vocabulary:
                    raise PromptError(number, "has a token that the model has no embedding for.")
                yield Tokens(
                    ids, rendered.text, offsets, rendered.contents, rendered.has_sent_control
                )

    def require_readable(self, prompts: Iterable[Prompt], kind: str) -> None:
        """Fail now, not an hour into the work, if one of these prompts can't be read."""
        with among(kind):
            for _ in self.stream(prompts):
                pass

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

    def marks(self, text: str) -> list[int]:
        """Text of our own, whose control strings are meant as such."""
        return list(map(int, self._tokenize([text], add_special_tokens=False)[0][0]))

    def following(self, earlier: str, text: str) -> list[int]:
        """Plain text as the tokens that it has after other text. Alone it may have others:
        SentencePiece puts a space before a text."""
        for before in (earlier[-_TAIL_CHARACTERS:], "\n"):
            opening, whole = (
                ids.tolist()
                for ids, _ in self._tokenize([before, before + text], add_special_tokens=False)
            )
            added: list[int] = whole[len(opening) :]
            if whole[: len(opening)] == opening and self._controls.keys().isdisjoint(added):
                return added
        return list(map(int, self.split(text)))

    def decode(
        self, ids: Sequence[int], keep_special: bool = False, continued: bool = False
    ) -> str:
        """`continued` tokens follow other text, so a space that opens them is kept."""
        kept = ids if keep_special else [i for i in ids if i not in self._unspoken]
        before = self._any_word if continued else []
        with self._lock:
            opening, whole = (
                str(self._tokenizer.decode(each, clean_up_tokenization_spaces=False))
                for each in (before, [*before, *kept])
            )
        return whole.removeprefix(opening)

    def piece_decoder(self, continued: bool = False) -> Callable[[int], str]:
        """Takes a reply's tokens in turn, and gives the whole characters that each adds."""
        stream = DecodeStream(skip_special_tokens=False)

        def step(token: int) -> str:
            nonlocal stream
            if token in self._unspoken:
                return ""
            with self._lock:
                try:
                    return stream.step(self._tokenizer.backend_tokenizer, token) or ""
                except Exception:  # stray bytes have spoiled a character that is already out
                    stream = DecodeStream([token], skip_special_tokens=False)
                    return "\ufffd"

        for token in self._any_word if continued else ():
            step(token)
        return step

    def spell(self, ids: Sequence[int]) -> list[str]:
        """Each token by itself, for display."""
        for token in set(ids) - self._spelled.keys():
            self._spelled[token] = self.decode([token], keep_special=True, continued=True)
        return [self._spelled[token] for token in ids]

    @cached_property
    def _any_word(self) -> list[int]:
        return list(map(int, self.split("a")))

    @cached_property
    def _controls(self) -> dict[int, str]:
        """The tokens that structure a conversation.

        `<think>` and `<tool_call>` are often not called special, yet templates act on them.
        """
        template = str(self._tokenizer.chat_template or "")
        return {
            token_id: token.content
            for token_id, token in self._tokenizer.added_tokens_decoder.items()
            if token_id != self._unknown
            and (token.special or (len(token.content.strip()) > 2 and token.content in template))
        }

    @cached_property
    def _unknown(self) -> int | None:
        """The token of text that has no other, unless it also ends or opens a text."""
        marks = (self._tokenizer.bos_token_id, self._tokenizer.eos_token_id)
        unknown: int | None = self._tokenizer.unk_token_id
        return None if unknown in marks else unknown

    @cached_property
    def _unspoken(self) -> set[int]:
        """What a reply's text leaves out. The labeller needs to see the tags of a thought."""
        added = self._tokenizer.added_tokens_decoder.items()
        return {i for i, token in added if token.special and token.content not in thoughts.MARKS}

    @cached_property
    def control_pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self._controls.values(), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def _render(self, prompt: Prompt, number: int, templated: bool) -> Rendered:
        if templated:
            rendered = self._template.render(
                as_messages(prompt), number, getattr(prompt, "options", {})
            )
        elif isinstance(prompt, str):
            rendered = Rendered(prompt, (Content(0, "user", 0, len(prompt)),))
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

    def _spelled_out(self, rendered: Rendered, ids: Ids, offsets: Offsets) -> tuple[Ids, Offsets]:
        """The same tokens, but with each control token that the sender wrote turned into text."""
        controls = [i for i, token in enumerate(ids.tolist()) if token in self._controls]
        sent = np.zeros(len(rendered.text), dtype=bool)
        for start, stop in (*rendered.quoted, *((c.start, c.stop) for c in rendered.contents)):
            sent[start:stop] = True
        pieces, done = [], 0
        for i in (i for i in controls if sent[slice(*offsets[i])].any()):
            start, stop = offsets[i]
            pieces += [(ids[done:i], offsets[done:i]), *self._as_text(rendered.text, start, stop)]
            done = i + 1
        if not pieces:
            return ids, offsets
        all_ids, all_offsets = zip(*pieces, (ids[done:], offsets[done:]), strict=True)
        return np.concatenate(all_ids), np.concatenate(all_offsets)

    def _as_text(self, text: str, start: int, stop: int) -> list[tuple[Ids, Offsets]]:
        [(ids, offsets)] = self._tokenize(
            [text[start:stop]], add_special_tokens=False, split_special_tokens=True
        )
        if stop - start == 1 or self._controls.keys().isdisjoint(ids.tolist()):
            return [(ids, offsets + start)]
        # The tokenizer has no switch for tokens that it doesn't call special, so break the string.
        return self._as_text(text, start, start + 1) + self._as_text(text, start + 1, stop)

    def _tokenize(self, texts: list[str], **options: bool) -> list[tuple[Ids, Offsets]]:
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
