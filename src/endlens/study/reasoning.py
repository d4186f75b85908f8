"""One decision across the replies: from prompts to the map, the lead and the stop rule."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import get_args

import torch

from endlens.analysis import grounds, stopping
from endlens.analysis.classes import Split, goals_of
from endlens.analysis.over_reply import over_reply
from endlens.analysis.positions import Checkpoints, Replies
from endlens.errors import InputError
from endlens.model import Decoding, Model
from endlens.prompts.final_answers import AnswerReader
from endlens.prompts.messages import Prompt, as_text
from endlens.results.held_out import Label
from endlens.results.reply import Origin, OverReply
from endlens.study import early
from endlens.study.cache import CachedModel
from endlens.study.checkpoints import CheckpointOptions
from endlens.trace import Trace

CUE, STOP_RATE = "Final answer:", 0.05
_MANY = 0.2


@dataclass(frozen=True)
class ReplyPlan:
    """How a decision is followed across the replies."""

    limit: int
    origin: Origin = "start"
    temperature: float = 0.0
    cue: str = CUE
    stop_rate: float = STOP_RATE
    time_stop: bool = False

    def __post_init__(self) -> None:
        Decoding(self.limit, self.temperature)
        if self.origin not in get_args(Origin):
            raise InputError(f"count_from must be one of {get_args(Origin)}, not {self.origin!r}.")
        if not 0 < self.stop_rate < 1 or not self.cue.strip():
            raise InputError("The stop rate must lie between 0 and 1, and the cue needs some text.")


class Replied:
    """The replies to some prompts, and the answer that each ends in."""

    def __init__(
        self,
        model: Model,
        cached: CachedModel,
        prompts: list[Prompt],
        answers: dict[Label, str],
        plan: ReplyPlan,
        chat: bool,
        seed: int,
    ) -> None:
        self._model, self._answers, self._plan, self._seed = model, answers, plan, seed
        self._words = words = [word.strip() for word in answers.values()]
        options = CheckpointOptions(
            positions="reply",
            chat=chat,
            limit=plan.limit,
            settings=model.reply_settings,
            temperature=float(plan.temperature),
            seed=seed if plan.temperature else 0,
            origin=plan.origin,
            answers=words,
            cue=plan.cue,
        )
        store = cached.filled("Replying", prompts, options)
        kept = [Checkpoints(**each) for each in store.fields()["checkpoints"]]
        self.trace = cached.opened(store)
        self._replies = Replies(self.trace, kept, plan.origin, plan.limit, options.temperature)
        self._readers = [AnswerReader(words, as_text(prompt)) for prompt in prompts if words]
        self._finals = [
            reader.final(reply.text, reply.is_cut)
            for reader, reply in zip(self._readers, self.trace.replies, strict=False)
        ]

    @property
    def choices(self) -> list[Label | None]:
        classes = list(self._answers)
        return [None if final is None else classes[final] for final in self._finals]

    @property
    def unanswered(self) -> str:
        """Empty if all have one."""
        replies = zip(self._finals, self.trace.replies, strict=False)
        cuts = [reply.is_cut for final, reply in replies if final is None]
        if not cuts:
            return ""
        cut = f"{sum(cuts):,} of those were cut off at {self._plan.limit:,} tokens, so allow more. "
        return (
            f"{len(cuts):,} of {len(self._finals):,} replies have no answer in them. "
            f"{cut * any(cuts)}Ask for a closing line such as 'The answer is X'."
        )

    def before_the_reply(self) -> Trace:
        trace, firsts = self.trace, self._replies.firsts
        fields = {name: getattr(trace, name) for name in ("layers", "prompts", "chat", "mixers")}
        return Trace(
            states=torch.stack([trace.at(layer)[firsts] for layer in trace.layers], dim=1),
            mid=None,
            lengths=(1,) * len(trace),
            positions="last",
            parallel_blocks=trace.parallel_blocks,
            model=trace.model,
            **fields,
        )

    def analysed(
        self, labels: Sequence[Label | None], groups: Sequence[Hashable] | None
    ) -> OverReply:
        goals, replies = goals_of(self.trace.prompts, groups), self.trace.replies
        split = Split.of(labels, goals, self._seed)
        places = [list(self._answers).index(each) for each in split.classes if self._answers]
        found = over_reply(self._replies, split, self._readers, places, self._seed)
        thoughts = sum(reply.thought_end is not None for reply in replies)
        counts = {"replies": len(replies), "cut_off": sum(reply.is_cut for reply in replies)}
        counts["with_a_thought"], notes = thoughts, []
        if self._words:
            choices, counts["no_answer"] = self.choices, self._finals.count(None)
            notes += [self.unanswered] * (counts["no_answer"] > _MANY * len(replies))
            notes += grounds.one_answer([choices[row] for row in split.rows], split)[0]
        if self._plan.origin == "thought" and thoughts < len(replies):
            notes.append(
                f"{len(replies) - thoughts:,} of {len(replies):,} replies end no thought. They are "
                "counted back from their own end."
            )
        found = replace(found, notes=notes + found.notes, counts=counts | found.counts)
        try:
            return self._with_stop_rule(found, goals) if self._words else found
        except InputError as error:
            return replace(found, notes=[*found.notes, f"There is no stop rule. {error}"])

    def _with_stop_rule(self, found: OverReply, goals: list[int]) -> OverReply:
        plan = self._plan
        stop, trial = stopping.early_stop(
            self._replies, self._finals, goals, self._words, plan.cue, plan.stop_rate, self._seed
        )
        if plan.time_stop:
            prompts = [self.trace.prompts[place] for place in trial.prompts]
            stop = replace(stop, timing=early.timed(self._model, prompts, trial.rule, stop.cut_at))
        return replace(found, stop=stop)
