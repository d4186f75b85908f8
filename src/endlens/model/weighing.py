"""How likely each of some answers is to follow each prompt."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from endlens.batching import Ids
from endlens.errors import PromptError
from endlens.model.running.requests import Request
from endlens.stats import Array

Unembed = Callable[[Tensor, list[int] | None], Tensor]

_PROMPTS_AT_ONCE = 64


class Weighing:
    """A prompt's endpoint gives an answer's first token. `requests` read on for the others."""

    def __init__(
        self, sequences: Sequence[Ids], answers: Sequence[Sequence[int]], context_length: int
    ) -> None:
        self._answers = [tuple(answer) for answer in answers]
        stems = list(dict.fromkeys(answer[:-1] for answer in self._answers if len(answer) > 1))
        self._endpoints: dict[tuple[int, ...], dict[int, Tensor]] = {stem: {} for stem in stems}
        for number, ids in enumerate(sequences, 1):
            if len(ids) + max(map(len, stems), default=0) > context_length:
                raise PromptError(number, "leaves no room for an answer in the model's context.")
        self.requests = [
            Request(np.append(ids, stem), len(ids), partial(_keep, self._endpoints[stem], index))
            for index, ids in enumerate(sequences)
            for stem in stems
        ]

    def log_odds(self, endpoints: Tensor, unembed: Unembed) -> Tensor:
        """[prompt, answer]: log-probabilities, but for a constant in each row, whose full
        softmax would cost a product with the whole vocabulary."""
        total = unembed(endpoints, [answer[0] for answer in self._answers])
        for stem, read in self._endpoints.items():
            columns = [i for i, answer in enumerate(self._answers) if answer[:-1] == stem]
            for place in range(len(stem)):
                states = torch.stack([read[index][place] for index in range(len(total))])
                tokens = [self._answers[column][place + 1] for column in columns]
                total[:, columns] += _next(states, tokens, unembed)
        return total

    def chances(self, endpoints: Tensor, unembed: Unembed) -> Array:
        return exclusive_chances(self.log_odds(endpoints, unembed).numpy(), self._answers)


def exclusive_chances(log_odds: Array, answers: Sequence[Sequence[int]]) -> Array:
    """[prompt, answer], which sum to 1. "1" is not credited with the times that it begins "10"."""
    chances = np.exp(log_odds - log_odds.max(axis=1, keepdims=True))
    for short in sorted(range(len(answers)), key=lambda i: -len(answers[i])):
        for long, ids in enumerate(answers):
            if len(ids) > len(answers[short]) and ids[: len(answers[short])] == answers[short]:
                chances[:, short] -= chances[:, long]
    return np.asarray(chances.clip(0) / chances.clip(0).sum(axis=1, keepdims=True))


def _next(states: Tensor, tokens: list[int], unembed: Unembed) -> Tensor:
    parts = states.split(_PROMPTS_AT_ONCE)
    return torch.cat([unembed(part, None).log_softmax(dim=-1)[:, tokens] for part in parts])


def _keep(endpoints: dict[int, Tensor], index: int, rows: Tensor) -> None:
    endpoints[index] = rows[:, -1].clone()
