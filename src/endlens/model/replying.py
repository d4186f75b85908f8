"""Replies as they are written, each with the states that were read on the way."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from endlens.errors import InputError
from endlens.model.running.requests import Request, Sampling
from endlens.model.text.tokens import Encoder, Tokens
from endlens.prompts import thoughts
from endlens.trace import Written


@dataclass(frozen=True)
class Decoding:
    limit: int
    temperature: float = 0.0
    seed: int = 0
    until: Callable[[str], bool] | None = None
    every_token: bool = False
    """Whether the reply's states are kept too, and not only that of the prompt's last token."""
    is_sure: Callable[[int, Tensor], bool] | None = None
    """Given a count of reply tokens and the last one's states, whether to stop there."""

    def __post_init__(self) -> None:
        if self.limit < 1:
            raise InputError(f"max_new_tokens must be at least 1, not {self.limit}.")
        if not 0 <= self.temperature < math.inf or self.seed < 0:
            raise InputError("The temperature and the seed must be 0 or more.")

    def sampling(self, place: int) -> Sampling:
        """Each place in a list of prompts has its own draws, so equal prompts get other replies."""
        if not self.temperature:
            return Sampling()
        [seed] = np.random.SeedSequence([self.seed, place]).generate_state(1)
        return Sampling(self.temperature, seed=int(seed))


class Writing:
    """Row 0 is the prompt's last token, and row n the reply's n-th."""

    def __init__(self, encoder: Encoder, prompt: Tokens, decoding: Decoding, place: int) -> None:
        self.prompt, self.place, self._encoder = prompt, place, encoder
        self.rows: list[Tensor] = []
        self._stops: list[int] = []
        # Not methods: a cycle would keep the states alive until the collector runs.
        self.request = Request(
            prompt.ids,
            len(prompt) - 1,
            partial(_observe, self.rows, self._stops, decoding.is_sure),
            decoding.limit,
            decoding.sampling(place),
            observes_reply=decoding.every_token,
        )
        if until := decoding.until:
            self.request.is_settled = lambda reply: until(_text(encoder, prompt, reply))

    @property
    def length(self) -> int:
        return len(self.request.reply)

    @property
    def was_stopped(self) -> bool:
        return bool(self._stops)

    @property
    def is_cut(self) -> bool:
        return self.length >= self.request.limit

    def text(self, tokens: int | None = None) -> str:
        return _text(self._encoder, self.prompt, self.request.reply[:tokens])

    @cached_property
    def thought_end(self) -> int | None:
        if not thoughts.has_ended_a_thought(self.text()):
            return None
        counts = range(self.length + 1)
        return bisect_left(counts, True, key=lambda n: thoughts.has_ended_a_thought(self.text(n)))

    def keep_only(self, rows: Sequence[int]) -> None:
        self.rows[:] = [self.rows[row] for row in rows]

    def written(self) -> Written:
        ids = [int(self.prompt.ids[-1]), *self.request.reply]
        tokens = self._encoder.spell(ids if self.request.observes_reply else ids[:1])
        return Written(self.text(), tuple(tokens), self.length, self.thought_end, self.is_cut)


def taken_rows(writings: Sequence[Writing], layers: int) -> tuple[Tensor, Tensor]:
    """The states and the midpoints. Each reply gives up its own, so no row is held twice."""
    total, first = sum(len(each.rows) for each in writings), writings[0].rows[0]
    parts = first[0].tensor_split([layers])
    (states, mid), done = (part.new_empty(total, *part.shape) for part in parts), 0
    for writing in writings:
        own = slice(done, done := done + len(writing.rows))
        torch.cat([row[:, :layers] for row in writing.rows], out=states[own])
        if mid.numel():
            torch.cat([row[:, layers:] for row in writing.rows], out=mid[own])
        writing.rows.clear()
    return states, mid


def _text(encoder: Encoder, prompt: Tokens, reply: list[int]) -> str:
    return prompt.open_thought + encoder.decode(reply, continued=prompt.is_continued)


def _observe(
    rows: list[Tensor],
    stops: list[int],
    is_sure: Callable[[int, Tensor], bool] | None,
    row: Tensor,
) -> bool:
    rows.append(row)
    if is_sure and is_sure(len(rows) - 1, row[0]):
        stops.append(len(rows) - 1)
    return bool(stops)
