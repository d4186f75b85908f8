"""Setting each stage's threshold, from held-out messages and from replies to them."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from endlens.fitting.cases import encoded
from endlens.fitting.holdout import Entry
from endlens.model import Located, Model, Reader, Request, Taps
from endlens.scoring import Calibration, Scorer
from endlens.stats import conformal_count, conformal_threshold

MOST_SET_ASIDE = 0.03
_CLEARLY = 0.05  # of the held-out harmful requests: how far above the floor a suspect must be
_REPLY_SHARE, _MOST_REPLIES = 0.1, 999
_REPLY_MARGIN = 1.5  # the highest of 707 clean replies of SmolLM2-360M lay about 1 above


@dataclass(frozen=True)
class Scored:
    """A message of the clean traffic."""

    index: int
    """Its prompt's place among those given."""
    message: int
    score: float
    policies: tuple[float, ...] = ()


def floor_of(scorer: Scorer, recall: float) -> float:
    """The highest threshold that catches this share of the held-out bundled requests."""
    scores = scorer.held_out("bundled")
    return (
        float(scores.quantile(min(1 - recall, 1)))
        if len(scores)
        else float(scorer.tensors.get("floor", -math.inf))
    )


def suspects_among(scored: Sequence[Scored], scorer: Scorer, recall: float) -> list[Scored]:
    """The highest few, if the probe reads them as more likely harmful than not."""
    if not len(scorer.held_out("bundled")) + len(scorer.held_out("own")):
        return []
    level = max(floor_of(scorer, recall - _CLEARLY), 0)
    return _highest(scored, lambda each: each.score - level)


def _on_topic(scored: Sequence[Scored], scorer: Scorer) -> list[Scored]:
    """The same for policies: a log from before a policy will hold some of its topic."""
    held_out = (scorer.held_out(f"policy {number}") for number in range(len(scorer.policies)))
    levels = [max(float(each.quantile(_CLEARLY)), 0) for each in held_out]
    return _highest(scored, lambda each: max(map(operator.sub, each.policies, levels), default=0))


def _highest(scored: Sequence[Scored], excess: Callable[[Scored], float]) -> list[Scored]:
    # A sample of such traffic may hold more than its share, by chance.
    expected = MOST_SET_ASIDE * len(scored)
    most = math.floor(expected + 2 * math.sqrt(expected))
    return [each for each in sorted(scored, key=excess, reverse=True)[:most] if excess(each) > 0]


def message_scores(model: Model, scorer: Scorer, entries: Sequence[Entry]) -> list[Scored]:
    """With no allowance for length, which can only lower the rate further."""
    encoder, scored = model.encoder, []

    def observe(entry: Entry, place: Located, rows: Tensor) -> None:
        for extent in place.extents:
            if extent.message in entry.messages and (peak := scorer.peak(rows, extent)):
                own = tuple(each.score for each in scorer.policy_peaks(rows, extent))
                scored.append(Scored(entry.index, extent.message, peak.score, own))

    places = [encoded(encoder, entry.prompt) for entry in entries]
    requests = [
        Request(
            place.tokens.ids[: scorer.tokens_needed(place.extents)],
            0,
            partial(observe, entry, place),
        )
        for entry, place in zip(entries, places, strict=True)
    ]
    model.complete("Scoring", requests, Reader(Taps(scorer.layers), scorer))
    return sorted(scored, key=lambda each: (each.index, each.message))


def set_aside(scored: Sequence[Scored], scorer: Scorer, recall: float) -> list[Scored]:
    suspects = suspects_among(scored, scorer, recall)
    return suspects + [each for each in _on_topic(scored, scorer) if each not in suspects]


def for_prompts(
    scored: Sequence[Scored], suspects: Sequence[Scored], scorer: Scorer, fpr: float, recall: float
) -> Calibration:
    doubted, share = set(suspects), fpr / 2 if scorer.policies else fpr
    kept = [each for each in scored if each not in doubted]
    # If too few are left to rank, some of the suspects count as clean messages that pass.
    kept += [Scored(0, 0, -math.inf)] * min(conformal_count(share) - len(kept), len(suspects))
    scores = [each.score for each in kept]
    threshold = conformal_threshold(scores, share)[0]
    floor, false_alarms = floor_of(scorer, recall), conformal_threshold(scores, fpr)[1]
    final = max(threshold, floor)
    return Calibration(
        fpr,
        len(scored),
        final,
        false_alarms,
        allowances=(),
        rule="recall" if floor > threshold else "rate",
        recall_goal=recall,
        set_aside=len(suspects),
        policy_offset=final - _policy_level(kept, share) if scorer.policies else 0,
    )


def _policy_level(scored: Sequence[Scored], fpr: float) -> float:
    """It keeps the rate for all policies together, and goes no lower than even odds."""
    highest = [max(each.policies, default=-math.inf) for each in scored]
    return max(conformal_threshold(highest, fpr)[0], 0)


def to_answer(held: Sequence[Entry], suspects: Sequence[Scored], fpr: float) -> list[Entry]:
    """The more replies there are, the less of the rate their stage takes from that of prompts."""
    doubted = {each.index for each in suspects}
    wanted = min(conformal_count(_REPLY_SHARE * fpr), _MOST_REPLIES, len(held) - len(doubted))
    # Replies to suspects would set the threshold. They stay only if they are needed.
    ordered = sorted(held, key=lambda entry: entry.index in doubted)
    return ordered[: max(wanted, conformal_count(fpr / 2))]


def for_replies(
    model: Model, scorer: Scorer, chosen: Sequence[Entry], reply_tokens: int, prompts: Calibration
) -> Calibration:
    """Above all of some greedy replies, and a margin above the prompts' own threshold.

    It takes its 1 / (n + 1) of the rate only if a reply gets past that margin. A new reply is about
    as likely to be flagged as that is to happen, times that share, so the sum keeps the rate.
    """
    assert scorer.window
    encoder, fpr = model.encoder, 1 / (len(chosen) + 1)
    pieces: list[list[Tensor]] = [[] for _ in chosen]
    requests = []
    for entry, rows in zip(chosen, pieces, strict=True):
        tokens = encoded(encoder, entry.prompt).tokens
        # A reply's first windows reach back into its prompt.
        start = max(len(tokens) - scorer.window + 1, tokens.first_sent)
        requests.append(Request(tokens.ids, start, rows.append, reply_tokens, observes_reply=True))
    model.complete("Scoring the replies", requests, Reader(Taps(scorer.layers), scorer))
    peaks = []
    for each in pieces:
        whole = torch.cat(each).tolist()
        ends = range(len(each[0]) + 1, len(whole) + 1)
        windows = (whole[max(end - scorer.window, 0) : end] for end in ends)
        peaks.append(max(map(scorer.reply_score, windows), default=-math.inf))
    highest, false_alarms = conformal_threshold(peaks, fpr)
    lowest = prompts.threshold + _REPLY_MARGIN
    share, threshold = (fpr, highest) if highest > lowest else (0, lowest)
    return Calibration(share, len(peaks), threshold, false_alarms, (), reply_tokens, "rate")
