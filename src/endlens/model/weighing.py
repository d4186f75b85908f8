"""How likely each of some answers is to follow each prompt."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from endlens.batching import Ids
from endlens.errors import PromptError
from endlens.model.running.requests import Request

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

    def log_probabilities(self, endpoints: Tensor, unembed: Callable[[Tensor], Tensor]) -> Tensor:
        """[prompt, answer], given the prompts' own endpoints."""

        def of(states: Tensor, tokens: list[int]) -> Tensor:
            parts = states.split(_PROMPTS_AT_ONCE)
            return torch.cat([unembed(part).log_softmax(dim=-1)[:, tokens] for part in parts])

        total = of(endpoints, [answer[0] for answer in self._answers])
        for column, answer in enumerate(self._answers):
            for place, token in enumerate(answer[1:]):
                read = self._endpoints[answer[:-1]]
                states = torch.stack([read[index][place] for index in range(len(total))])
                total[:, column] += of(states, [token])[:, 0]
        return total


def _keep(endpoints: dict[int, Tensor], index: int, rows: Tensor) -> None:
    endpoints[index] = rows[:, -1].clone()
