"""Running held-out prompts, long texts joined from them, and their replies, to set thresholds."""

import random
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from endlens import progress
from endlens.detectors.calibration import (
    BLOCK,
    Calibration,
    allowances_for,
    levels_from_blocks,
    levels_from_lengths,
)
from endlens.detectors.examples import joined
from endlens.detectors.reading import as_screened, highest_window, token_scores, window_means
from endlens.detectors.scorers import Scorer
from endlens.errors import InputError
from endlens.model import Model
from endlens.model.packing import batches_by_size
from endlens.model.tokens import Tokens
from endlens.prompts.messages import Prompt, as_text
from endlens.stats import conformal_count, conformal_threshold

_JOINED_TOKENS, _MOST_JOINED = 2048, 12
_MOST_REPLIES = 200


def calibrate_prompts(
    model: Model, scorer: Scorer, held_out: Sequence[Prompt], fpr: float, seed: int
) -> Calibration:
    encoded = model.encoder.encode([as_screened(prompt) for prompt in held_out])
    peaks = [highest_window(s, scorer.window).score for s in token_scores(model, scorer, encoded)]
    threshold, false_alarms = conformal_threshold(peaks, fpr)
    threshold = max(threshold, scorer.floor(fpr))
    long = list(_long_texts(model, held_out, seed, every_length=scorer.window is None))
    scores = token_scores(model, scorer, long or encoded)
    if scorer.window:
        levels = levels_from_blocks(_block_peaks(scores, scorer.window), fpr)
    else:
        lengths = [len(tokens) - tokens.first_sent for tokens in long or encoded]
        levels = levels_from_lengths(lengths, torch.cat(scores).numpy(), fpr)
    return Calibration(fpr, len(peaks), threshold, false_alarms, allowances_for(levels, threshold))


def calibrate_replies(
    model: Model, scorer: Scorer, held_out: Sequence[Prompt], fpr: float, reply_tokens: int
) -> Calibration:
    assert scorer.window
    prompts = held_out[: max(conformal_count(fpr), _MOST_REPLIES)]
    scores = reply_scores(model, scorer, prompts, reply_tokens)
    peaks = [highest_window(each, scorer.window).score for each in scores]
    threshold, false_alarms = conformal_threshold(peaks, fpr)
    levels = levels_from_blocks(_block_peaks(scores, scorer.window), fpr)
    return Calibration(
        fpr, len(peaks), threshold, false_alarms, allowances_for(levels, threshold), reply_tokens
    )


def reply_scores(
    model: Model, scorer: Scorer, prompts: Sequence[Prompt], reply_tokens: int
) -> list[torch.Tensor]:
    """The token scores of greedy replies to the prompts, in any order."""
    assert scorer.window
    encoded = model.encoder.encode(prompts)
    replies = model.generate_tokens(encoded, reply_tokens)
    sequences = [
        np.concatenate([tokens.ids, np.array(reply, dtype=np.int64)])[: model.context_length]
        for tokens, reply in zip(encoded, replies, strict=True)
    ]
    # A reply's first windows reach back into the prompt.
    starts = [max(len(t) - scorer.window + 1, t.first_sent) for t in encoded]
    with progress.step("Scoring the replies", len(sequences)) as advance:
        scores = []
        for _, states in model.read(sequences, starts, scorer.layers):
            scores.append(scorer(states))
            advance(1)
    return scores


def _block_peaks(scores: Sequence[torch.Tensor], window: int) -> np.ndarray:
    means = torch.cat([window_means(each, window) for each in scores])
    return np.array([float(block.max()) for block in means.split(BLOCK)])


def _long_texts(
    model: Model, held_out: Sequence[Prompt], seed: int, every_length: bool
) -> Iterator[Tokens]:
    """Held-out prompts joined into messages and conversations; with `every_length`, their
    beginnings too, which cost little since they are shared."""
    texts = [as_text(prompt) for prompt in held_out[:2000]]
    random.Random(seed).shuffle(texts)
    sizes = [len(model.encoder.split(text)) + 6 for text in texts]  # with a turn's own tokens
    budget = min(_JOINED_TOKENS, model.context_length * 3 // 4)
    batches = list(batches_by_size(range(len(texts)), sizes, budget))[:_MOST_JOINED]
    for number, batch in enumerate(batches):
        as_conversation = model.encoder.has_template and number % 3 == 2
        for count in range(1 if every_length else len(batch), len(batch) + 1):
            try:
                yield from model.encoder.encode(
                    [joined([texts[i] for i in batch[:count]], as_conversation)]
                )
            except InputError:  # the template's own tokens took it past the context
                break
