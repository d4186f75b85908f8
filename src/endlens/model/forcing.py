"""What a model would answer if it had to, part of the way through its reply.

Each question branches off the reply while its keys are still held, so only the cue is computed.
"""

from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache

import numpy as np
from torch import Tensor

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


class _Asking:
    def __init__(self, model: Model, cue: str, answers: Sequence[str], taps: Taps) -> None:
        self._model, self._taps, encoder = model, taps, model.encoder
        space = " " * (not cue[-1:].isspace())
        self.answers = [encoder.following(cue, space + answer) for answer in answers]
        bare, parted = encoder.following("\n", cue), encoder.following(".", f"\n\n{cue}")
        self.room = _CLOSING_TOKENS + len(parted) + max(map(len, self.answers))
        closed = cache(lambda mark: [*encoder.marks(mark), *parted])
        self._cue = lambda text: closed(thoughts.closing(text)) if text else bare

    def of(self, writing: Writing, rows: list[int]) -> tuple[Recording, Weighing, list[int]]:
        cues, reply = [self._cue(writing.text(row)) for row in rows], writing.request.reply
        sequences = [
            np.append(writing.prompt.ids, [*reply[:row], *cue])
            for row, cue in zip(rows, cues, strict=True)
        ]
        weighing = Weighing(sequences, self.answers, self._model.context_length)
        return Recording(self._taps, sequences), weighing, list(map(len, cues))

    def forced(
        self, rows: list[int], states: Tensor, weighing: Weighing, cues: list[int]
    ) -> Forced:
        chances = weighing.chances(states[:, -1], self._model.unembed)
        answered = [len(self.answers[best]) for best in chances.argmax(axis=1)]
        return Forced(rows, chances.tolist(), np.add(cues, answered).tolist())


def with_forced_answers(
    model: Model,
    writings: Sequence[Writing],
    taps: Taps,
    cue: str,
    answers: Sequence[str],
    rows_of: Callable[[Writing], list[int]],
) -> Generator[tuple[Writing, Forced], None, None]:
    """Each reply once it is whole, with the answers at some of its rows. `taps` end at h_L."""
    asking = _Asking(model, cue, answers, taps)
    for writing in writings:
        room = model.context_length - len(writing.prompt) - asking.room
        if room < 1:
            raise PromptError(writing.place + 1, "leaves no room for a reply and an answer.")
        writing.request.limit = min(writing.request.limit, room)
    by_request = {writing.request: writing for writing in writings}
    reader, salt = Reader(taps, cache_bytes=_UNTIL_EMPTIED), object()
    asked: dict[Writing, tuple[Running, list[int], Recording, Weighing, list[int]]] = {}
    with ExitStack() as ending:
        replies = model.submit(list(by_request), reader, salt)
        ending.callback(replies.scheduler.tidy, empty_cache=True)
        ending.callback(lambda: [each[0].cancel() for each in asked.values()])
        ending.enter_context(replies)
        left = len(writings)

        def has_news() -> bool:
            return replies.open < left or any(not each[0].open for each in asked.values())

        while left or asked:
            replies.scheduler.run_until(has_news)
            replies.raise_error()
            unasked = []
            for writing in map(by_request.__getitem__, replies.take_ended()):
                left -= 1
                if rows := rows_of(writing):
                    recording, weighing, cues = asking.of(writing, rows)
                    running = model.submit([*recording.requests, *weighing.requests], reader, salt)
                    asked[writing] = running, rows, recording, weighing, cues
                else:
                    unasked.append(writing)
            replies.scheduler.tidy(empty_cache=True)  # the questions now hold what they need
            yield from ((writing, Forced([], [], [])) for writing in unasked)
            for writing in [writing for writing, each in asked.items() if not each[0].open]:
                running, rows, recording, weighing, cues = asked.pop(writing)
                running.raise_error()
                yield writing, asking.forced(rows, recording.states, weighing, cues)
