"""From prompts to the scores of their tokens, and from those to the highest window."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from endlens import progress
from endlens.detectors.scorers import Scorer
from endlens.errors import ModelError
from endlens.model import Model
from endlens.model.tokens import Tokens
from endlens.prompts.messages import Prompt, as_messages, written_text


@dataclass(frozen=True)
class Peak:
    score: float
    start: int
    stop: int


def as_screened(prompt: Prompt) -> Prompt:
    """The prompt with fields such as tool calls written into its text. Itself, if it has none."""
    if isinstance(prompt, str):
        return prompt
    messages = as_messages(prompt)
    if all(written_text(message) == message["content"] for message in messages):
        return prompt
    return [{"role": message["role"], "content": written_text(message)} for message in messages]


def token_scores(model: Model, scorer: Scorer, encoded: Sequence[Tokens]) -> list[Tensor]:
    """For each prompt, the score of every token from the sender's first, or of the last alone."""
    starts = [tokens.first_sent if scorer.window else len(tokens) - 1 for tokens in encoded]
    scores = [torch.empty(0)] * len(encoded)
    with progress.step("Scoring", sum(map(len, encoded))) as advance:
        for index, states in model.read([t.ids for t in encoded], starts, scorer.layers):
            scores[index] = scorer(states)
            advance(len(encoded[index]))
    return scores


def window_means(scores: Tensor, window: int | None) -> Tensor:
    return scores.unfold(-1, min(window or 1, scores.shape[-1]), 1).mean(dim=-1)


def highest_window(scores: Tensor, window: int | None) -> Peak:
    if not scores.isfinite().all():
        raise ModelError("A token's score is not finite.")
    means = window_means(scores, window)
    start = int(means.argmax())
    return Peak(float(means[start]), start, start + len(scores) - len(means) + 1)
