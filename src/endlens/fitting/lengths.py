"""The allowance for length of a scorer that reads the last token, measured on joined prompts."""

from collections.abc import Sequence

import numpy as np

from endlens.batching import batches_by_size
from endlens.errors import InputError
from endlens.fitting.holdout import Entry
from endlens.model import Model
from endlens.prompts.messages import as_text
from endlens.scoring import Scorer
from endlens.scoring.calibration import LENGTHS

_JOINED_TOKENS, _MOST_JOINED = 2048, 12


def measured_allowances(
    model: Model, scorer: Scorer, held_out: Sequence[Entry], threshold: float, fpr: float
) -> tuple[float, ...]:
    """For each length, the level that such texts exceed at `fpr`, less the threshold."""
    encoder, texts = model.encoder, [as_text(entry.prompt) for entry in held_out[:2000]]
    sizes = [len(encoder.split(text)) + 2 for text in texts]
    budget, joined = min(_JOINED_TOKENS, model.context_length * 3 // 4), []
    for batch in list(batches_by_size(range(len(texts)), sizes, budget))[:_MOST_JOINED]:
        for count in range(1, len(batch) + 1):  # beginnings cost little, since they are shared
            try:
                joined += encoder.encode(["\n\n".join(texts[i] for i in batch[:count])])
            except InputError:  # the template's own tokens took it past the context
                break
    lengths, scores = np.array([len(t) - t.first_sent for t in joined]), np.empty(len(joined))
    read = model.read([t.ids for t in joined], [len(t) - 1 for t in joined], scorer.layers)
    for index, states in read:
        scores[index] = float(scorer(states))
    near = (scores[(lengths > length / 2) & (lengths <= 2 * length)] for length in LENGTHS)
    levels = [
        np.quantile(each, 1 - fpr, method="higher") if len(each) else -np.inf for each in near
    ]
    return (0.0, *np.maximum(np.maximum.accumulate(levels)[1:] - threshold, 0).tolist())
