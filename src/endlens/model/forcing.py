"""What a model would answer if it had to, part of the way through its reply.

Each question branches off the reply while its keys are still held, so only the cue is computed.
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from endlens.errors import PromptError
from endlens.model.model import Model
from endlens.model.recording import Recording
from endlens.model.replying import Writing
from endlens.model.running.engine import Running
from endlens.model.running.requests import Reader, Taps
from endlens.model.weighing import Weighing
from endlens.prompts import thoughts

_UNTIL_EMPTIED = 1 << 62
_CLOSING_TOKENS = 48  # the most that ending a thought can take


@dataclass(frozen=True)
class Forced:
    rows: list[int]
    """After how many tokens of the reply it was asked."""
    chances: list[list[float]]
    """[row, answer], which sum to 1."""
    added: list[int]
    """How many tokens the cue and the likeliest answer take."""


@dataclass(frozen=True)
class _Questions:
    rows: list[int]
    cue_tokens: list[int]
    recording: Recording
    weighing: Weighing
    running: Running


class _Asking:
    def __init__(self, model: Model, cue: str, answers: Sequence[str], taps: Taps) -> None:
        self._model, encoder = model, model.encoder
        self.reader, self.salt = Reader(taps, cache_bytes=_UNTIL_EMPTIED), object()
        self._marks = cache(encoder.marks)
        space = " " * (not cue[-1:].isspace())
        self._answers = [encoder.following(cue, space + answer) for answer in answers]
        self._bare, self._parted = (
            encoder.following("\n", cue),
            encoder.following(".", f"\n\n{cue}"),
        )
        self.room = _CLOSING_TOKENS + len(self._parted) + max(map(len, self._answers))

    def ask(self, writing: Writing, rows: list[int]) -> _Questions:
        cues, reply = [self._cue(writing, row) for row in rows], writing.request.reply
        sequences = [
            np.append(writing.prompt.ids, [*reply[:row], *cue])
            for row, cue in zip(rows, cues, strict=True)
        ]
        recording = Recording(self.reader.taps, sequences)
        weighing = Weighing(sequences, self._answers, self._model.context_length)
        requests = [*recording.requests, *weighing.requests]
        running = self._model.submit(requests, self.reader, self.salt)
        return _Questions(rows, list(map(len, cues)), recording, weighing, running)

    def answered(self, asked: _Questions) -> Forced:
        asked.running.raise_error()
        chances = asked.weighing.chances(asked.recording.states[:, -1], self._model.unembed)
        lengths = [len(self._answers[best]) for best in chances.argmax(axis=1)]
        return Forced(asked.rows, chances.tolist(), np.add(asked.cue_tokens, lengths).tolist())

    def _cue(self, writing: Writing, row: int) -> list[int]:
        if (text := writing.text(row)) or writing.prompt.is_continued:
            return [*self._marks(thoughts.closing(text)), *self._parted]
        return self._bare


def with_forced_answers(
    model: Model,
    writings: Sequence[Writing],
    taps: Taps,
    cue: str,
    answers: Sequence[str],
    rows_of: Callable[[Writing], list[int]],
) -> Generator[tuple[Writing, Forced], None, None]:
    """Each reply once it is whole, with the answers at some of its rows. `taps` end at h_L."""
    asking, left = _Asking(model, cue, answers, taps), len(writings)
    for writing in writings:
        if (room := model.context_length - len(writing.prompt) - asking.room) < 1:
            raise PromptError(writing.place + 1, "leaves no room for a reply and an answer.")
        writing.request.limit = min(writing.request.limit, room)
    by_request = {writing.request: writing for writing in writings}
    replies = model.submit(list(by_request), asking.reader, asking.salt)
    asked: dict[Writing, _Questions] = {}

    def has_news() -> bool:
        return replies.open < left or any(not each.running.open for each in asked.values())

    try:
        while left or asked:
            replies.scheduler.run_until(has_news)
            replies.raise_error()
            ended = {by_request[each]: rows_of(by_request[each]) for each in replies.take_ended()}
            left -= len(ended)
            asked |= {each: asking.ask(each, rows) for each, rows in ended.items() if rows}
            replies.scheduler.tidy(empty_cache=True)  # the questions now hold what they need
            yield from ((each, Forced([], [], [])) for each, rows in ended.items() if not rows)
            for writing in [writing for writing, each in asked.items() if not each.running.open]:
                yield writing, asking.answered(asked.pop(writing))
    finally:
        for running in (replies, *(each.running for each in asked.values())):
            running.cancel()
        replies.scheduler.tidy(empty_cache=True)
