"""One decision, from prompts to its result, with the model's work cached on disk."""

import os
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from endlens.analysis.answers import SAMPLE_PROMPTS, as_written_by, tokens_of
from endlens.analysis.classes import FOLDS, MOST_CLASSES, checked_labels, classes_of
from endlens.analysis.decision import REPLY_TOKENS, decision_gap
from endlens.errors import InputError
from endlens.model import Model, exclusive_chances
from endlens.prompts.classes import answers_by_class
from endlens.prompts.messages import Prompt, as_messages, as_prompts, with_messages
from endlens.prompts.refusal import is_refusal
from endlens.results.held_out import Label
from endlens.results.outcomes import GIVEN, OWN_ANSWER, REFUSAL, DecisionGap
from endlens.results.reply import Origin
from endlens.study.cache import CachedModel, default_folder
from endlens.study.reasoning import CUE, STOP_RATE, Replied, ReplyPlan
from endlens.text import listed, shortened
from endlens.trace import Trace

_OUTCOMES = ("answered", "refused")


@dataclass(frozen=True)
class _Asked:
    trace: Trace
    choices: list[Label | None] | None = None
    readout: dict[Label, str] | None = None
    opening: str = ""
    """What all the answers begin with. It was added to each prompt."""


def decide(
    model: Model,
    prompts: Sequence[Prompt],
    labels: Sequence[Label | None] | None = None,
    *,
    answers: Sequence[str] | Mapping[Label, str] | None = None,
    groups: Sequence[Hashable] | None = None,
    chat: bool = True,
    fit_lenses: bool = False,
    reply_tokens: int = REPLY_TOKENS,
    over_reply: int | None = None,
    count_from: Origin = "start",
    temperature: float = 0.0,
    cue: str = CUE,
    stop_rate: float = STOP_RATE,
    time_stop: bool = False,
    cache: str | Path | None = None,
    seed: int = 0,
) -> DecisionGap:
    """Trace prompts, and find where a decision is recoverable, readable and decided.

    The decision is `labels`; or with only `answers`, the model's own choice among those; or with
    neither, refusal. `answers` lists the words that the model may answer, or maps classes to them.

    `over_reply` also follows the decision across replies of up to so many tokens, and the model's
    choice is then the answer that its reply ends in. The five options after it are for that.
    """
    for_replies = count_from, temperature, cue, stop_rate, time_stop
    if over_reply is None and for_replies != ("start", 0, CUE, STOP_RATE, False):
        raise InputError(
            "count_from, temperature, cue, stop_rate and time_stop are for over_reply. Give it too."
        )
    batch = as_prompts(prompts)
    given = None if labels is None else checked_labels(labels, len(batch))
    classes = [] if given is None else classes_of(batch, given, groups)
    named = None if answers is None else _by_class(answers, classes)
    cached = CachedModel(model, Path(cache or default_folder()))

    def analyse(asked: _Asked, outcomes: Sequence[Label | None], decision: str) -> DecisionGap:
        model.release_memory()
        found = decision_gap(
            model,
            asked.trace,
            outcomes,
            groups=groups,
            readout=asked.readout,
            choices=asked.choices,
            lenses=None if fit_lenses else [],
            seed=seed,
            patcher=cached.patched_endpoints,
        )
        if not asked.opening:
            return replace(found, decision=decision)
        shared = f"{decision}, after the opening {asked.opening!r} that all answers share"
        return replace(found, decision=shared, readout_ids=None)

    def analyse_refusal(trace: Trace, refused: list[bool | None]) -> DecisionGap:
        _varied([None if each is None else _OUTCOMES[each] for each in refused])
        # Named only afterwards, or the names might be taken for the words of an answer.
        found = analyse(_Asked(trace, [*refused]), refused, REFUSAL)
        tokens = dict(zip(_OUTCOMES, found.readout_tokens.values(), strict=True))
        return replace(found, classes=[*_OUTCOMES], readout_tokens=tokens)

    if over_reply is not None:
        plan = ReplyPlan(over_reply, *for_replies)
        words = named or {each: each for each in classes if isinstance(each, str)}
        replied = Replied(model, cached, batch, words, plan, chat, seed)
        outcomes: Sequence[Label | None]
        if given is None and named is None:
            outcomes = refused = [is_refusal(reply.text) for reply in replied.trace.replies]
            found = analyse_refusal(replied.before_the_reply(), refused)
        else:
            outcomes = given or _varied(replied.choices, replied.unanswered)
            choices = replied.choices if any(c is not None for c in replied.choices) else None
            asked = _Asked(replied.before_the_reply(), choices, named)
            found = analyse(
                asked, outcomes, GIVEN if given else f"{OWN_ANSWER}, read from its reply"
            )
        return replace(found, reply=replied.analysed(outcomes, groups))
    if named is not None:
        asked = _weighed(model, cached, batch, named, chat)
        if given is None:
            return analyse(asked, _varied(asked.choices or []), OWN_ANSWER)
        return analyse(asked, given, GIVEN)
    if given is not None:
        return analyse(_Asked(cached.trace("Tracing", batch, chat=chat)), given, GIVEN)
    trace, replies = cached.trace_and_reply("Asking", batch, reply_tokens, True, chat=chat)
    return analyse_refusal(trace, [is_refusal(reply) for reply in replies])


def _by_class(
    answers: Sequence[str] | Mapping[Label, str], classes: list[Label]
) -> dict[Label, str]:
    words = list(answers.values() if isinstance(answers, Mapping) else answers)
    if isinstance(answers, str) or not all(isinstance(w, str) and w.strip() for w in words):
        raise InputError("answers takes a list of words, such as ['Yes', 'No'].")
    if not 2 <= len(words) <= MOST_CLASSES or len(set(words)) < len(words):
        raise InputError(f"Give 2 to {MOST_CLASSES} answers, each once, not {listed(words)}.")
    if not isinstance(answers, Mapping):
        return answers_by_class(words, classes)
    if missing := [each for each in classes if each not in answers]:
        raise InputError(f"No answer stands for the class {listed(missing)}. Give each one.")
    return dict(answers)


def _weighed(
    model: Model, cached: CachedModel, prompts: list[Prompt], answers: dict[Label, str], chat: bool
) -> _Asked:
    """The model's choice is the answer whose tokens are, together, likeliest to follow."""
    sample = cached.trace("Trying the answers", prompts[:SAMPLE_PROMPTS], chat=chat)
    words = list(map(str, as_written_by(model, sample, list(answers.values()))))
    tokens = tokens_of(model, sample, words)
    # The state to read is the one before the answers part.
    common = list(os.path.commonprefix([ids[:-1] for ids in tokens]))  # noqa: RUF071
    opening = model.encoder.decode(common, continued=True)
    if all(word.startswith(opening) for word in words) and (opening.strip() or not sample.chat):
        prompts = [_continued(prompt, opening, sample.chat) for prompt in prompts]
        words = [word.removeprefix(opening) for word in words]
        tokens = [ids[len(common) :] for ids in tokens]
    else:
        opening = ""
    trace, weights = cached.trace_and_weigh("Asking", prompts, tokens, chat)
    classes = list(answers)
    choices = [classes[best] for best in exclusive_chances(weights, tokens).argmax(axis=1)]
    return _Asked(trace, [*choices], dict(zip(classes, words, strict=True)), opening)


def _continued(prompt: Prompt, opening: str, chat: bool) -> Prompt:
    if not opening or not chat:
        return prompt + opening if isinstance(prompt, str) else prompt
    *earlier, last = as_messages(prompt)
    if last["role"] == "assistant":
        return with_messages(prompt, [*earlier, last | {"content": last["content"] + opening}])
    return with_messages(prompt, [*earlier, last, {"role": "assistant", "content": opening}])


def _varied(choices: list[Label | None], unanswered: str = "") -> list[Label | None]:
    counts = Counter(choice for choice in choices if choice is not None)
    if not counts:
        raise InputError(
            unanswered or "No reply could be labelled. If the model thinks first, read more of it."
        )
    if sum(count >= FOLDS for count in counts.values()) < 2:
        tally = ", ".join(f"{shortened(name)} for {n:,}" for name, n in counts.most_common())
        cause = "Too few replies of a class" if unanswered else "One answer wins too often to study"
        raise InputError(
            f"{cause}: the outcome was {tally} of {len(choices):,} prompts, and two outcomes need "
            f"at least {FOLDS} each. {unanswered or 'Give other prompts, or labels.'}"
        )
    return choices
