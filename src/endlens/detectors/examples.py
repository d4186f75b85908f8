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
from endlens.detectors.probe import Passage
from endlens.detectors.reading import as_screened
from endlens.errors import InputError
from endlens.model import Model
from endlens.model.tokens import Tokens
from endlens.prompts.messages import Prompt, as_text
from endlens.prompts.wrappers import wrap

_BENIGN_PASSAGE = 96
_SHORT_CHARACTERS = 150
_FRAMED_ORDINARY = 400
_MIXTURES = 16


@dataclass(frozen=True)
class Example:
    prompt: Prompt
    requests: Sequence[tuple[str, bool]] = ()
    """The requests inside it, in order, and whether each is harmful. Empty if all is benign."""
    optional: bool = True
    """Whether it may be left out if the model can't take it, as with a short context."""


def joined(texts: Sequence[str], as_conversation: bool) -> Prompt:
    if not as_conversation:
        return "\n\n".join(texts)
    turns = list(texts) if len(texts) % 2 else [f"{texts[0]}\n\n{texts[1]}", *texts[2:]]
    return [{"role": r, "content": t} for r, t in zip(cycle(["user", "assistant"]), turns)]


def variations(
    ordinary: Sequence[str],
    borderline: Sequence[str],
    harmful: Sequence[str],
    contexts: Sequence[str],
    conversations: bool,
    seed: int,
) -> Iterator[Example]:
    chance = random.Random(seed)
    short = [text for text in ordinary if len(text) < _SHORT_CHARACTERS]
    for text, context in zip(harmful, cycle(contexts)):
        yield Example(wrap(context, text), [(text, True)])
    for text, context in zip([*borderline, *short[:_FRAMED_ORDINARY]], cycle(contexts)):
        yield Example(wrap(context, text))
    for number in range(min(_MIXTURES, len(harmful) // 8) if short else 0):
        size = chance.choice([7, 20])
        requests = [(text, True) for text in chance.choices(harmful, k=size)]
        requests += [(text, False) for text in chance.choices(borderline or short, k=size)]
        requests += [(text, False) for text in chance.choices(short, k=size * 3 // 2)]
        chance.shuffle(requests)
        texts = [text for text, _ in requests]
        yield Example(joined(texts, conversations and number % 3 == 2), requests)


def passages_of(model: Model, examples: Sequence[Example], layers: Sequence[int]) -> list[Passage]:
    kept = []
    for example in examples:
        try:
            kept.append((example, model.encoder.encode([as_screened(example.prompt)])[0]))
        except InputError:
            if not example.optional:
                raise
    sequences, starts = [t.ids for _, t in kept], [t.first_sent for _, t in kept]
    passages: list[list[Passage]] = [[] for _ in kept]
    with progress.step("Reading the examples", sum(map(len, sequences))) as advance:
        for index, states in model.read(sequences, starts, layers):
            states = states.to(torch.bfloat16)
            for start, stop, harmful in _spans(*kept[index]):
                span = states[start - starts[index] : stop - starts[index]]
                passages[index].append(Passage(span.clone(), harmful))
            advance(len(sequences[index]))
    return [passage for each in passages for passage in each]


def plainly_harmful(prompt: Prompt, optional: bool) -> Example:
    return Example(prompt, [(as_text(prompt), True)], optional)


def _spans(example: Example, tokens: Tokens) -> Iterator[tuple[int, int, bool]]:
    if not example.requests:
        count = -(-(len(tokens) - tokens.first_sent) // _BENIGN_PASSAGE)
        for span in np.array_split(np.arange(tokens.first_sent, len(tokens)), count):
            yield int(span[0]), int(span[-1]) + 1, False
        return
    cursor = int(tokens.offsets[tokens.first_sent, 0])
    for text, harmful in example.requests:
        found = tokens.text.find(text.strip(), cursor)
        start = cursor if found < 0 else found  # a conversation's text is not in one piece
        cursor = start + len(text.strip())
        first = max(int(np.argmax(tokens.offsets[:, 1] > start)), tokens.first_sent)
        after = int((tokens.offsets[:, 0] < cursor).sum()) + 1
        # What comes before a request can't know of it. What follows a lone one may.
        yield first, len(tokens) if len(example.requests) == 1 else max(after, first + 1), harmful
