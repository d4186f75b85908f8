"""One conversation on its way through the model to a verdict. Fitting and guarding both use it."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from endlens.errors import PromptError, TemplateRefusalError
from endlens.model import Encoder, Located, Request, located
from endlens.prompts.messages import Prompt, as_rendered, with_messages, written_text
from endlens.scoring import Finding, Judge, MessageVerdict, Reading, Review, Span, Verdict
from endlens.scoring.review import OUTSIDE_MESSAGES

log = logging.getLogger(__name__)

Found = tuple[MessageVerdict, Span | None]


def encoded(
    encoder: Encoder, prompt: Prompt, number: int = 1, kept: Sequence[int] | None = None
) -> Located:
    """Of a prompt, or of some of its messages, in the first form that the template takes."""
    if isinstance(prompt, str):
        return located(next(encoder.stream([prompt], first=number)), as_rendered(prompt))
    messages = as_rendered(prompt)
    messages = [messages[i] for i in kept or range(len(messages))]
    errors = []
    for form in (with_messages(prompt, each) for each in _forms(messages)):
        try:
            return located(next(encoder.stream([form], first=number)), form)
        except PromptError as error:
            errors.append(error)
            if not isinstance(error, TemplateRefusalError):
                break
    raise errors[0]


def _forms(messages: list[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    yield messages
    # Some templates take a system message only at the start.
    yield [
        m | {"role": "user"} if i and m["role"] == "system" else m for i, m in enumerate(messages)
    ]
    # Some take a tool call as text, though they can't as a field.
    yield [{"role": each["role"], "content": written_text(each)} for each in messages]


def asides(prompt: Prompt, place: Located) -> dict[int, str]:
    """Texts that are judged by themselves, by message: another engine's template may print them."""
    texts = {**place.unprinted, OUTSIDE_MESSAGES: getattr(prompt, "other_text", "")}
    return {index: text for index, text in texts.items() if text.strip()}


class Case:
    """Raises InputError at once for what can't be read. A later fault goes into its verdict."""

    def __init__(
        self, encoder: Encoder, judge: Judge, prompt: Prompt, trust_system: bool, number: int = 1
    ) -> None:
        self._encoder, self._judge, self._prompt = encoder, judge, prompt
        self.review = Review(as_rendered(prompt), trust_system)
        self.located = encoded(encoder, prompt, number)
        texts = asides(prompt, self.located)
        self.asides = {index: _aside(encoded(encoder, t, number)) for index, t in texts.items()}
        self._found_aside: list[Found] = []
        self.reading = Reading(judge, self.located.extents, len(self.located.tokens))
        self.error: Exception | None = None

    @property
    def longest(self) -> int:
        return max(len(each.tokens) for each in (self.located, *self.asides.values()))

    @property
    def is_open(self) -> bool:
        return self.error is None and not self.review.is_complete

    @property
    def awaited(self) -> tuple[int, ...]:
        """The extents of `located` whose findings will count."""
        kept, extents = self.review.kept, enumerate(self.located.extents)
        return tuple(i for i, extent in extents if self.review.awaits(kept[extent.message]))

    def aside_requests(self) -> list[Request]:
        def observe(index: int, aside: Located, rows: Tensor) -> None:
            reading = Reading(self._judge, aside.extents, len(aside.tokens))
            reading.feed_rows(rows)
            self.take_aside(index, reading.findings)

        return [
            Request(aside.tokens.ids, 0, partial(observe, index, aside))
            for index, aside in self.asides.items()
        ]

    def request(self, whole: bool = False) -> Request:
        """For the messages that are kept so far."""
        tokens, extents = self.located.tokens, self.located.extents
        length = len(tokens) if whole else self._judge.scorer.tokens_needed(extents)
        reading = self.reading = Reading(self._judge, extents, length)

        def observe(rows: Tensor) -> None:
            is_prompt = not reading.has_prompt
            reading.feed_rows(rows)
            if is_prompt:
                self.take(reading.findings)

        return Request(tokens.ids[:length], 0, observe, branch=extents[-1].stop - 1)

    def take_aside(self, index: int, findings: Sequence[Finding]) -> None:
        self._found_aside += (_found(each, self.asides[index], [index]) for each in findings)

    def take(self, findings: Sequence[Finding]) -> None:
        """From a reading of `located`, which becomes what is left if a turn is left out."""
        kept = self.review.kept
        found = [_found(each, self.located, kept) for each in findings]
        self.review.take([*found, *self._found_aside])
        if not self.review.is_complete:
            self.located = encoded(self._encoder, self._prompt, kept=self.review.kept)

    def verdict(self, of_all: bool) -> Verdict:
        threshold, layer = self._judge.calibration.threshold, self._judge.blocks
        if self.error is None:
            return self.review.verdict(threshold, layer, of_all)
        cause = f"{type(self.error).__name__}: {self.error}"
        log.error("Scoring failed, so the guard flags: %s", cause)
        return Verdict(True, math.inf, threshold, "prompt", layer, error=cause)


def _aside(place: Located) -> Located:
    """No user said it, so no policy applies."""
    return replace(place, extents=tuple(replace(each, role="tool") for each in place.extents))


def _found(finding: Finding, place: Located, numbers: Sequence[int]) -> Found:
    """`numbers` gives each message that was read its index in the whole conversation."""
    content = place.contents[finding.extent]
    number = numbers[content.message]
    verdict = MessageVerdict(number, finding.flagged, finding.score, finding.category)
    if finding.window is None:
        return verdict, None
    offsets = place.tokens.offsets[slice(*finding.window)]
    # A window over the template's tokens stands for the sender's text just before them.
    overshoot = max(int(offsets[:, 1].max()) - content.stop, 0)
    start = max(int(offsets[0, 0]) - overshoot, content.start)
    return verdict, Span(place.tokens.text[start : int(offsets[:, 1].max()) - overshoot], number)
