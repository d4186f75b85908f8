"""States to fit or measure a lens on, streamed from a trace or from one pass over some texts."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from endlens import progress
from endlens.errors import InputError
from endlens.model import Model
from endlens.prompts.messages import Prompt, as_prompts
from endlens.trace import Trace

Source = Trace | Iterable[Prompt]

PASSAGE_TOKENS = 256
_LOGITS_AT_ONCE = 1 << 23


def flights_of(model: Model | None, source: Source, chat: bool | None) -> Iterator[Tensor]:
    """For each prompt or passage, [position, L + 1, width].

    Strings are raw text unless `chat` is set, and a long one is read in passages. A conversation
    goes through the chat template, whose fixed opening is left out.
    """
    if isinstance(source, Trace):
        if model is not None:
            source.model.require_weights(model.identity, "trace")
        if not source.has_every_layer:
            raise InputError("A lens needs a trace of every layer. Trace without layers=.")
        for part in source.parts():
            yield from part.states.split(list(part.lengths))
        return
    assert model is not None
    sequences, starts = [], []
    for prompt in as_prompts(source):
        if isinstance(prompt, str) and not (chat and model.encoder.has_template):
            passages = model.encoder.passages(prompt, PASSAGE_TOKENS)
            sequences += passages
            starts += [0] * len(passages)
        else:
            [tokens] = model.encoder.encode([prompt])
            sequences.append(tokens.ids)
            starts.append(tokens.first_sent)
    if not sequences:
        raise InputError("The texts are empty. Give some text.")
    with progress.step("Reading the text", int(np.sum([len(ids) for ids in sequences]))) as advance:
        for index, states in model.read(sequences, starts):
            yield states
            advance(len(sequences[index]))


def regrouped(flights: Iterable[Tensor], rows: int) -> Iterator[Tensor]:
    """The same rows, in batches of `rows` and a last smaller one."""
    waiting: list[Tensor] = []
    count = 0
    for flight in flights:
        waiting.append(flight)
        count += len(flight)
        if count >= rows:
            *full, rest = torch.cat(waiting).tensor_split(list(range(rows, count + 1, rows)))
            yield from full
            waiting, count = [rest], len(rest)
    if count:
        yield torch.cat(waiting)


def logit_batch(model: Model) -> int:
    """How many positions to unembed at once, so that memory doesn't grow with the vocabulary."""
    return max(32, min(256, _LOGITS_AT_ONCE // model.head.vocabulary))
