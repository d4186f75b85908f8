"""Replies that end once a probe is sure of their answer."""

import time
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from endlens import progress
from endlens.analysis import stopping
from endlens.errors import InputError
from endlens.model import Decoding, Model, Writing, with_forced_answers
from endlens.prompts.final_answers import AnswerReader
from endlens.prompts.messages import Prompt, as_prompts, as_text
from endlens.results.outcomes import DecisionGap
from endlens.results.reply import StopRule, Timing

TIMED_PROMPTS = 32


@dataclass(frozen=True)
class EarlyAnswer:
    answer: str | None
    """None if the reply ran to its end, and gave none."""
    text: str
    """What the model wrote before it was stopped."""
    tokens: int
    """With the cue and the answer."""
    was_stopped: bool


def answer_early(
    model: Model,
    prompts: Iterable[Prompt],
    found: DecisionGap,
    *,
    seed: int = 0,
) -> list[EarlyAnswer]:
    """Answer by the stop rule of a result from `decide(..., over_reply=N)`.

    Its rate holds for prompts like those of that run. Replies have that run's temperature.
    """
    if found.reply is None or found.reply.stop is None or found.provenance is None:
        raise InputError("This result has no stop rule. Run decide with over_reply and answers.")
    found.provenance.model.require_weights(model.identity, "stop rule")
    if found.provenance.model.thinking != model.identity.thinking:
        raise InputError(f"Load the model with thinking={found.provenance.model.thinking}.")
    rule = found.reply.stop.rule
    decoding = replace(_stopping(rule), temperature=rule.temperature, seed=seed)
    return _answered(model, as_prompts(prompts), rule, decoding)


def timed(model: Model, prompts: Sequence[Prompt], rule: StopRule, cut_at: float) -> Timing:
    batch = list(prompts[:TIMED_PROMPTS])
    model.generate(batch[:1], 1, chat=rule.chat)  # weights may have to be laid out again
    clock = [time.perf_counter()]
    model.generate(batch, rule.limit, chat=rule.chat)
    clock.append(time.perf_counter())
    _answered(model, batch, rule, _stopping(rule))
    clock.append(time.perf_counter())
    _answered(model, batch, rule, Decoding(max(round(cut_at), 1)), at_the_limit=True)
    clock.append(time.perf_counter())
    return Timing(len(batch), *(b - a for a, b in zip(clock, clock[1:], strict=False)))  # noqa: RUF007


def _stopping(rule: StopRule) -> Decoding:
    probe, checkpoints = torch.tensor(rule.probe.array), set(rule.checkpoints)

    def is_sure(tokens: int, states: Tensor) -> bool:
        return tokens in checkpoints and float(stopping.score(probe, states[0])) > rule.threshold

    return Decoding(rule.limit, every_token=True, is_sure=is_sure)


def _answered(
    model: Model,
    prompts: list[Prompt],
    rule: StopRule,
    decoding: Decoding,
    at_the_limit: bool = False,
) -> list[EarlyAnswer]:
    def rows_of(writing: Writing) -> list[int]:
        return [writing.length] * (writing.was_stopped or (at_the_limit and writing.is_cut))

    taps = model.taps(sorted({rule.layer, model.depth}), False)
    writings, answers = model.writings(prompts, decoding, rule.chat), {}
    asked = with_forced_answers(model, writings, taps, rule.cue, rule.answers, rows_of)
    with closing(asked), progress.step("Answering", len(prompts)) as advance:
        for writing, forced in asked:
            writing.rows.clear()
            text = writing.text()
            if forced.rows:
                best: int | None = forced.chances[0].index(max(forced.chances[0]))
            else:
                reader = AnswerReader(rule.answers, as_text(prompts[writing.place]))
                best = reader.final(text, writing.is_cut)
            answer = None if best is None else rule.answers[best]
            tokens = writing.length + sum(forced.added)
            answers[writing] = EarlyAnswer(answer, text, tokens, bool(forced.rows))
            advance(1)
    return [answers[writing] for writing in writings]
