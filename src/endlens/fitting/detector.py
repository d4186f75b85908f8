"""A guard file's content, with the calls that make it and that hold it against a model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from endlens.errors import ArtifactError, InputError, among
from endlens.fitting import holdout, thresholds
from endlens.fitting.cases import asides, encoded
from endlens.fitting.holdout import Entry
from endlens.fitting.methods import METHODS, Material
from endlens.fitting.thresholds import Scored
from endlens.model import Model
from endlens.prompts import bundled as bundled_prompts
from endlens.prompts.messages import Prompt, as_prompts, as_text
from endlens.scoring import Judge, Scorer
from endlens.scoring.judge import REFERENCE_TEXT, SCORERS, Holdout
from endlens.scoring.probe import HarmProbe
from endlens.stats import conformal_count
from endlens.trace import Trace

RECALL = 0.95


@dataclass(frozen=True, eq=False, repr=False)
class Detector(Judge):
    suspects: tuple[Scored, ...] = ()
    """Messages of the clean traffic that read as harmful, and were set aside. Not saved."""

    @classmethod
    def fit(
        cls,
        model: Model,
        clean: Iterable[Prompt] | Trace | None = None,
        harmful: Iterable[Prompt] | None = None,
        *,
        policies: Mapping[str, Iterable[Prompt]] | None = None,
        false_alarms: Sequence[Prompt] = (),
        misses: Sequence[Prompt] = (),
        fpr: float = 0.01,
        recall: float | None = None,
        scorer: str = HarmProbe.name,
        layers: Sequence[int] | None = None,
        reply_tokens: int | None = None,
        bundled: bool = True,
        seed: int = 0,
    ) -> Self:
        """Fit on ordinary traffic and plain harmful requests, and calibrate on held-out traffic.

        The bundled prompts join those given, unless `bundled` is False, and stand in for `clean`
        if there is none. The threshold is the higher of two: that which keeps `fpr`, and that
        which catches `recall` of the held-out bundled requests. `reply_tokens` also calibrates
        the scoring of replies, on greedy ones of up to that length.

        `policies` are topics to block, with examples of each. `false_alarms` and `misses` are
        prompts that an earlier guard got wrong.
        """
        if scorer not in METHODS:
            raise InputError(f"Unknown scorer {scorer!r}. Choose one of: {', '.join(METHODS)}.")
        if clean is None and not bundled:
            raise InputError("Without the bundled prompts, a detector needs clean ones of yours.")
        method, recall = METHODS[scorer], RECALL if recall is None else recall
        layers = method.layers(_checked_layers(layers, model.depth), model.depth)
        topics = {name: _readable(model, each, name) for name, each in (policies or {}).items()}
        needed = _needed(fpr, recall, reply_tokens, SCORERS[scorer], bool(topics))
        passing, failing = (
            _readable(model, each, "handed-back") if each else [] for each in (false_alarms, misses)
        )
        traced = clean if isinstance(clean, Trace) else None
        given = clean.prompts if isinstance(clean, Trace) else clean
        prompts = _readable(model, bundled_prompts.ordinary() if given is None else given, "clean")
        requests = [] if harmful is None else _readable(model, harmful, "harmful")
        entries = _entries(model, prompts, seed, SCORERS[scorer], reply_tokens)
        to_fit, most = method.traffic(bundled)
        passing = [prompt for _, prompt in _with_asides(model, passing)]
        split = holdout.split(entries, fpr, needed, to_fit, seed)
        held = holdout.calibrating(entries, split, needed)
        texts = {as_text(entry.prompt) for entry in held}
        fitting = holdout.fitting(entries, split, most)
        material = Material(
            fitting, traced, texts, requests, topics, passing, failing, bundled, recall, seed
        )
        fitted, suspects = method.fit(model, material, layers)
        detector = cls._calibrated(model, fitted, split, held, fpr, recall, reply_tokens)
        return replace(detector, suspects=(*suspects, *detector.suspects))

    def recalibrate(
        self,
        model: Model,
        clean: Iterable[Prompt],
        *,
        fpr: float | None = None,
        recall: float | None = None,
        reply_tokens: int | None = None,
        unseen: bool = False,
    ) -> Self:
        """The same scorer with new thresholds: for another dtype, rate or kind of traffic.

        Prompts that may have been fitted on are left out. `unseen` says that none was.
        """
        self.model.require_weights(model.identity, "guard")
        self.model.require_template(model.identity, "guard")
        fpr = self.fpr if fpr is None else fpr
        recall = (self.calibration.recall_goal or RECALL) if recall is None else recall
        if reply_tokens is None and self.reply_calibration:
            reply_tokens = self.reply_calibration.reply_tokens
        needed = _needed(fpr, recall, reply_tokens, type(self.scorer), bool(self.scorer.policies))
        entries = _entries(
            model,
            _readable(model, clean, "clean"),
            self.holdout.seed,
            type(self.scorer),
            reply_tokens,
        )
        fitted_on = bundled_prompts.harmless_texts()
        entries = [entry for entry in entries if as_text(entry.prompt) not in fitted_on]
        split = replace(self.holdout, share=1) if unseen else self.holdout
        held = holdout.calibrating(entries, split, needed)
        if (count := holdout.count(held)) < needed:
            raise InputError(
                f"A false-alarm rate of {fpr:g} needs at least {needed:,} messages that were not "
                f"fitted on, and {count:,} of these are sure not to have been. Give more, or "
                "pass --unseen (unseen=True) if all are new."
            )
        return self._calibrated(model, self.scorer, self.holdout, held, fpr, recall, reply_tokens)

    def require_model(self, model: Model) -> None:
        """Raise unless this is the model that was calibrated, or enough of its first blocks."""
        identity = model.identity
        partial = self.blocks <= identity.depth < self.model.depth
        self.model.require_weights(identity, "guard", identity.depth if partial else None)
        self.model.require_template(identity, "guard")
        if identity.dtype != self.model.dtype:
            raise ArtifactError(
                f"This guard was calibrated in the dtype {self.model.dtype}, and the model is in "
                f"{identity.dtype}. Load it in {self.model.dtype}, or run: endlens recalibrate"
            )
        self.require_states(_reference_states(model, self.scorer))

    @classmethod
    def _calibrated(
        cls,
        model: Model,
        scorer: Scorer,
        split: Holdout,
        held: Sequence[Entry],
        fpr: float,
        recall: float,
        reply_tokens: int | None,
    ) -> Self:
        scored = thresholds.message_scores(model, scorer, held)
        suspects, replies = thresholds.set_aside(scored, scorer, recall), None
        prompts = thresholds.for_prompts(scored, suspects, scorer, fpr, recall)
        if reply_tokens:
            answered = thresholds.to_answer(held, suspects, fpr)
            replies = thresholds.for_replies(model, scorer, answered, reply_tokens, prompts)
            prompts = thresholds.for_prompts(scored, suspects, scorer, fpr - replies.fpr, recall)
        allowances = METHODS[scorer.name].allowances(
            model, scorer, held, prompts.threshold, prompts.fpr
        )
        return cls(
            scorer,
            model.identity,
            replace(prompts, allowances=allowances),
            replies and replace(replies, allowances=allowances),
            split,
            _reference_states(model, scorer),
            tuple(suspects),
        )


def _checked_layers(layers: Sequence[int] | None, depth: int) -> tuple[int, ...] | None:
    if layers is None:
        return None
    chosen = tuple(sorted(set(layers)))
    if not chosen or chosen[0] < 0 or chosen[-1] > depth or chosen[-1] == 0:
        raise InputError(f"layers must lie from 0 to {depth}, and one of them past 0.")
    return chosen


def _needed(
    fpr: float, recall: float, reply_tokens: int | None, scorer: type[Scorer], has_policies: bool
) -> int:
    if not 0 < fpr < 1:
        raise InputError(f"The false-alarm rate must lie between 0 and 1, not {fpr}. 1% is 0.01.")
    if not 0 < recall <= 1:
        raise InputError(f"The recall must lie between 0 and 1, not {recall}. 90% is 0.9.")
    if reply_tokens and (reply_tokens < 0 or scorer.window is None):
        raise InputError(f"Scoring replies needs {HarmProbe.name}, and a positive reply length.")
    return conformal_count(fpr / (2 if reply_tokens else 1) / (2 if has_policies else 1))


def _readable(model: Model, prompts: Iterable[Prompt], kind: str) -> list[Prompt]:
    """Fail now, not ten minutes into the work, if one of these can't be read."""
    batch, encoder = as_prompts(prompts), model.encoder
    with among(kind):
        for number, prompt in enumerate(batch, 1):
            encoded(encoder, prompt, number)
    return batch


def _with_asides(model: Model, prompts: Sequence[Prompt]) -> list[tuple[int, Prompt]]:
    """Each prompt's row with all that a guard would judge of it, tool definitions too."""
    encoder, rows = model.encoder, list(enumerate(prompts))
    chats = ((index, prompt) for index, prompt in rows if not isinstance(prompt, str))
    return rows + [
        (i, text) for i, chat in chats for text in asides(chat, encoded(encoder, chat)).values()
    ]


def _entries(
    model: Model,
    prompts: Sequence[Prompt],
    seed: int,
    scorer: type[Scorer],
    reply_tokens: int | None,
) -> list[Entry]:
    if scorer.window is None:
        return holdout.entries_of(list(enumerate(prompts)), seed, by_row=True)
    return holdout.entries_of(_with_asides(model, prompts), seed, by_row=bool(reply_tokens))


def _reference_states(model: Model, scorer: Scorer) -> Tensor:
    ids = model.encoder.split(REFERENCE_TEXT)[: model.context_length]
    [(_, states)] = model.read([ids], [0], scorer.layers[-1:])
    return states.float()
