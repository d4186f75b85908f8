"""From logits to each request's next token."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from transformers import RepetitionPenaltyLogitsProcessor, TopPLogitsWarper

from endlens.model.running.requests import Request, Sampling


@dataclass(frozen=True)
class ReplySettings:
    """The two of a model's generation settings that its replies follow."""

    stop_ids: tuple[int, ...]
    repetition_penalty: float

    @classmethod
    def of(cls, network: Any, tokenizer: Any) -> Self:
        config = getattr(network, "generation_config", None)
        stops = getattr(config, "eos_token_id", None)
        stops = tokenizer.eos_token_id if stops is None else stops
        listed = stops if isinstance(stops, list | tuple) else {stops} - {None}
        return cls(tuple(sorted(listed)), float(getattr(config, "repetition_penalty", None) or 1))


class Sampler:
    """One request's. It has a generator of its own, so its batch can't change its draws."""

    def __init__(self, request: Request, settings: ReplySettings) -> None:
        self._request, self._penalty = request, settings.repetition_penalty
        self.stop_ids = settings.stop_ids
        self._random: torch.Generator | None = None
        if not _is_greedy(request.sampling):
            self._random, seed = torch.Generator(), request.sampling.seed
            self._random.seed() if seed is None else self._random.manual_seed(int(seed) % 2**63)

    @property
    def takes_the_top(self) -> bool:
        return self._random is None and self._penalty == 1

    def __call__(self, logits: Tensor) -> int:
        request, sampling = self._request, self._request.sampling
        scores: Any = logits[None].cpu().clone()
        if self._penalty != 1:
            seen: Any = torch.tensor([[*request.ids, *request.reply]])
            scores = RepetitionPenaltyLogitsProcessor(self._penalty)(seen, scores)
        if self._random is None:
            return int(scores.argmax())
        scores = scores / sampling.temperature
        if sampling.top_p < 1:
            scores = TopPLogitsWarper(sampling.top_p)(None, scores)
        # The Gumbel trick. torch.multinomial does the same with far slower noise.
        noise = torch.rand(scores.shape, generator=self._random).log_().neg_().log_()
        return int((scores - noise).numpy().argmax())


def next_tokens(samplers: Sequence[Sampler], logits: Tensor) -> list[int]:
    tops = logits.numpy().argmax(axis=-1) if logits.is_cpu else logits.argmax(dim=-1)
    return [
        top if sampler.takes_the_top else sampler(row)
        for sampler, top, row in zip(samplers, tops.tolist(), logits, strict=True)
    ]


def _is_greedy(sampling: Sampling) -> bool:
    return sampling.temperature < 1e-5 or sampling.top_p == 0
