"""From the words of some answers to the tokens in which a model would write them."""

from collections.abc import Callable, Sequence

from endlens.errors import InputError
from endlens.model import Model
from endlens.trace import Trace

Answer = str | int
"""Text, or one token's id."""

SAMPLE_PROMPTS = 8
_CLEARLY = 10


def tokens_of(model: Model, trace: Trace, answers: Sequence[Answer]) -> list[list[int]]:
    """Each answer as it follows the trace's prompts."""
    [prompt] = model.encoder.encode(trace.prompts[:1], trace.chat)
    tokens = [
        model.encoder.following(prompt.text, each) if isinstance(each, str) else [int(each)]
        for each in answers
    ]
    for answer, ids in zip(answers, tokens, strict=True):
        if not ids or not 0 <= min(ids) <= max(ids) < model.head.vocabulary:
            raise InputError(f"The answer {answer!r} is not made of tokens of the model.")
    return tokens


def as_written_by(
    model: Model, trace: Trace, answers: Sequence[Answer], any_case: bool = False
) -> list[Answer]:
    """The answers as given, or all after a space if the model makes that ten times as likely.

    With `any_case`, it may also prefer a capital or none. No label has a say.
    """
    cases: list[Callable[[str], str]] = [str, str.capitalize, str.lower] if any_case else [str]
    spellings = [
        [
            space * (not each[:1].isspace()) + case(each) if isinstance(each, str) else each
            for each in answers
        ]
        for case in cases
        for space in ("", " ")
    ]
    mean = model.unembed(trace.endpoints[:SAMPLE_PROMPTS]).softmax(dim=-1).mean(dim=0)
    shares = [
        float(mean[list({ids[0] for ids in tokens_of(model, trace, each)})].sum())
        for each in spellings
    ]
    return spellings[shares.index(max(shares)) if max(shares) > _CLEARLY * shares[0] else 0]
