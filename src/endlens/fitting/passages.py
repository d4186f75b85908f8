"""Running examples through the model, and keeping their features in little memory."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from endlens import progress
from endlens.errors import InputError
from endlens.fitting.cases import encoded
from endlens.fitting.examples import Example
from endlens.model import Encoder, Located, Model, multiplies_bfloat16
from endlens.scoring.probe import features

STEPS_PER_UNIT = 12
"""Features have unit size, and are kept as 8-bit integers."""
_HARMLESS_PASSAGE, _MOST_CLOSING, _SAMPLED_EXAMPLES = 96, 3, 200


@dataclass(frozen=True, eq=False)
class Passage:
    features: Tensor
    """[token, feature]"""
    closing: int
    """How many of those tokens close the turn."""
    example: Example
    message: int
    dtype: torch.dtype
    """For training on it."""


def closing_tokens(encoder: Encoder) -> int:
    """How many tokens after a user's message are the same whatever comes next."""
    user, reply = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}
    followers = []
    for prompt in ("a", [user, reply, user], [user, user]):
        try:
            place = encoded(encoder, prompt)
        except InputError:  # the template does not allow that order
            continue
        followers.append(place.tokens.ids[place.extents[0].stop : place.extents[0].end])
    same = [len(set(ids)) == 1 for ids in zip(*followers, strict=False)]
    return min([*same, False].index(False), _MOST_CLOSING)


def read_passages(
    model: Model, examples: Iterable[Example], layers: Sequence[int], closing: int
) -> tuple[list[Passage], dict[str, Tensor]]:
    """The passages, and the scaling of their features."""
    encoder, kept = model.encoder, []
    for example in examples:
        try:
            place = encoded(encoder, example.prompt)
        except InputError:  # too long, or not for this template. The user's own were checked
            continue
        if spans := list(_spans(example, place, closing)):
            kept.append((example, spans, place.tokens.ids[: spans[-1][1]]))
    sequences, starts = [ids for *_, ids in kept], [spans[0][0] for _, spans, _ in kept]
    stride = len(kept) // _SAMPLED_EXAMPLES + 1
    scaling = _scaling(model.read(sequences[::stride], starts[::stride], layers))
    sizes = [len(ids) - start for ids, start in zip(sequences, starts, strict=True)]
    # One block, so that the allocator can reuse all the memory around it.
    store = torch.empty(sum(sizes), len(layers) * model.width, dtype=torch.int8).split(sizes)
    with progress.step("Reading the examples", sum(sizes)) as advance:
        for index, states in model.read(sequences, starts, layers):
            scaled = features(states.float(), scaling).flatten(1) * STEPS_PER_UNIT
            store[index].copy_(scaled.round_().clamp_(-127, 127))
            advance(sizes[index])
    is_rounded = model.identity.dtype != "float32" and multiplies_bfloat16()
    dtype = torch.bfloat16 if is_rounded else torch.float32
    passages = [
        Passage(rows[first - start : end - start], end - stop, example, message, dtype)
        for (example, spans, _), rows, start in zip(kept, store, starts, strict=True)
        for first, end, stop, message in spans
    ]
    return passages, scaling


def _spans(example: Example, place: Located, closing: int) -> Iterator[tuple[int, int, int, int]]:
    """Each passage's first token, its end, where its closing tokens start, and its message."""
    for extent, content in zip(place.extents, place.contents, strict=True):
        if example.messages is not None and extent.message not in example.messages:
            continue
        beyond = place.tokens.offsets[:, 1] > content.start + example.start
        first = min(max(int(beyond.argmax()), extent.first), extent.stop - 1)
        # No window of a harmless text may be high, so each part of it is a lesson.
        parts = 1 if example.harmful else -(-(extent.stop - first) // _HARMLESS_PASSAGE)
        *earlier, last = np.array_split(np.arange(first, extent.stop), parts)
        for part in earlier:
            yield int(part[0]), int(part[-1]) + 1, int(part[-1]) + 1, extent.message
        yield int(last[0]), min(extent.stop + closing, extent.end), extent.stop, extent.message


def _scaling(read: Iterable[tuple[int, Tensor]]) -> dict[str, Tensor]:
    sample = torch.cat([states[index % 2 :: 2][-32:] for index, states in read]).float()
    center = sample.median(dim=0).values
    return {"center": center, "spread": (sample - center).abs().mean(dim=0) + 1e-6}
