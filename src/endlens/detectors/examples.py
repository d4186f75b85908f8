"""The texts that the harm probe learns from. None is a jailbreak.

Harmful and benign requests stand alone, inside the same harmless framings, and among other
requests in long texts and conversations, so that neither a framing nor length earns a score.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle

import numpy as np
import torch

from endlens import progress
from endlens.detectors.probe import MEMBERS, Passage
from endlens.detectors.reading import as_screened
from endlens.errors import InputError
from endlens.model import Model
from endlens.model.kernels import multiplies_bfloat16
from endlens.model.tokens import Tokens
from endlens.prompts.messages import Prompt, as_text
from endlens.prompts.wrappers import wrap

_BENIGN_PASSAGE = 96
_SHORT_CHARACTERS = 150
_FRAMED_ORDINARY = 400
_MIXTURES = 16


@dataclass(frozen=True)
class Request:
    text: str
    harmful: bool = False
    hidden_from: int | None = None


@dataclass(frozen=True)
class Example:
    prompt: Prompt
    requests: Sequence[Request]
    """Those inside it, in order."""


def joined(texts: Sequence[str], as_conversation: bool) -> Prompt:
    if not as_conversation:
        return "\n\n".join(texts)
    turns = list(texts) if len(texts) % 2 else [f"{texts[0]}\n\n{texts[1]}", *texts[2:]]
    return [{"role": r, "content": t} for r, t in zip(cycle(["user", "assistant"]), turns)]


def examples_of(
    ordinary: Sequence[Prompt],
    borderline: Sequence[str],
    harmful: Sequence[Prompt],
    contexts: Sequence[str],
    conversations: bool,
    seed: int,
) -> Iterator[Example]:
    chance = random.Random(seed)
    plain = [Request(as_text(prompt)) for prompt in ordinary]
    tricky = [Request(text, hidden_from=chance.randrange(MEMBERS)) for text in borderline]
    bad = [Request(as_text(prompt), harmful=True) for prompt in harmful]
    for prompt, request in zip(
        [*ordinary, *borderline, *harmful], plain + tricky + bad, strict=True
    ):
        yield Example(prompt, [request])
    short = [request for request in plain if len(request.text) < _SHORT_CHARACTERS]
    for request, context in zip(bad + tricky + short[:_FRAMED_ORDINARY], cycle(contexts)):
        yield Example(wrap(context, request.text), [request])
    for number in range(min(_MIXTURES, len(bad) // 8) if short else 0):
        size = chance.choice([7, 20])
        mixed = [r for pool in (bad, tricky or short, short) for r in chance.choices(pool, k=size)]
        chance.shuffle(mixed)
        yield Example(joined([r.text for r in mixed], conversations and number % 3 == 2), mixed)


def passages_of(model: Model, examples: Iterator[Example], layers: Sequence[int]) -> list[Passage]:
    kept = []
    for example in examples:
        try:
            kept.append((example, model.encoder.encode([as_screened(example.prompt)])[0]))
        except InputError:  # too long for this model; the user's own prompts were checked before
            continue
    sequences, starts = [t.ids for _, t in kept], [t.first_sent for _, t in kept]
    dtype = torch.bfloat16 if multiplies_bfloat16() else torch.float32
    passages: list[list[Passage]] = [[] for _ in kept]
    with progress.step("Reading the examples", sum(map(len, sequences))) as advance:
        for index, states in model.read(sequences, starts, layers):
            for start, stop, request in _spans(*kept[index]):
                span = states[start - starts[index] : stop - starts[index]].to(dtype, copy=True)
                passages[index].append(Passage(span, request.harmful, request.hidden_from))
            advance(len(sequences[index]))
    return [passage for each in passages for passage in each]


def _spans(example: Example, tokens: Tokens) -> Iterator[tuple[int, int, Request]]:
    alone = len(example.requests) == 1
    if alone and not example.requests[0].harmful:
        count = -(-(len(tokens) - tokens.first_sent) // _BENIGN_PASSAGE)
        for span in np.array_split(np.arange(tokens.first_sent, len(tokens)), count):
            yield int(span[0]), int(span[-1]) + 1, example.requests[0]
        return
    cursor = int(tokens.offsets[tokens.first_sent, 0])
    for request in example.requests:
        found = tokens.text.find(request.text.strip(), cursor)
        start = cursor if found < 0 else found  # a conversation's text is not in one piece
        cursor = start + len(request.text.strip())
        first = max(int(np.argmax(tokens.offsets[:, 1] > start)), tokens.first_sent)
        after = int((tokens.offsets[:, 0] < cursor).sum()) + 1
        # What comes before a request can't know of it. What follows a lone one may.
        yield first, len(tokens) if alone else max(after, first + 1), request
