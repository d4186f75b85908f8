"""A scorer with calibrated thresholds, bound to one model, and the guard file that holds it."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from endlens import artifacts
from endlens.detectors.calibrating import calibrate_prompts, calibrate_replies
from endlens.detectors.calibration import Calibration
from endlens.detectors.fitting import (
    SCORERS,
    clean_trace,
    default_layers,
    fit_clean_only,
    fit_probe,
)
from endlens.detectors.holdout import Holdout
from endlens.detectors.probe import HarmProbe
from endlens.detectors.reading import Peak, as_screened, highest_window
from endlens.detectors.scorers import Scorer
from endlens.errors import ArtifactError, InputError
from endlens.identity import Identity
from endlens.model import Model
from endlens.prompts import bundled as bundled_prompts
from endlens.prompts.messages import Prompt, as_prompts, as_text
from endlens.stats import conformal_count
from endlens.trace import Trace

_REFERENCE_TEXT = "The river rose by 2 m."
_FEWEST_TO_FIT = 20


@dataclass(frozen=True, eq=False, repr=False)
class Detector:
    scorer: Scorer
    model: Identity
    calibration: Calibration
    reply_calibration: Calibration | None
    """If set, replies are scored too, and each stage has half of the false-alarm rate."""
    holdout: Holdout
    reference: Tensor
    """The states of a fixed sentence, by which a model that was loaded anew is checked."""

    @classmethod
    def fit(
        cls,
        model: Model,
        clean: Iterable[Prompt] | Trace,
        harmful: Iterable[Prompt] | None = None,
        *,
        fpr: float = 0.01,
        scorer: str = HarmProbe.name,
        layers: Sequence[int] | None = None,
        reply_tokens: int | None = None,
        bundled: bool = True,
        seed: int = 0,
    ) -> Self:
        """Fit on ordinary traffic and plain harmful requests, and calibrate on held-out traffic.

        The bundled prompts join those given, unless `bundled` is False. `reply_tokens` also
        calibrates the scoring of replies, on greedy ones of up to that length.
        """
        layers = _checked_layers(scorer, layers, model.depth)
        needed = _needed(fpr, reply_tokens, SCORERS[scorer])
        prompts = list(clean.prompts) if isinstance(clean, Trace) else as_prompts(clean)
        requests = [] if harmful is None else as_prompts(harmful)
        for name, batch in (("clean", prompts), ("harmful", requests)):
            model.encoder.require_readable(map(as_screened, batch), name)
        supervised = scorer == HarmProbe.name
        to_fit = 0 if supervised and bundled else _FEWEST_TO_FIT
        holdout = Holdout.of(prompts, fpr, needed, to_fit, seed)
        chosen = holdout.fitting(prompts)
        fitting = [prompts[i] for i in chosen]
        fitted: Scorer
        if supervised:
            held_out = {as_text(prompt) for prompt in holdout.calibrating(prompts, needed)}
            fitted = fit_probe(model, fitting, requests, held_out, bundled, layers, seed)
        else:
            requests += bundled_prompts.harmful() if bundled else []
            if isinstance(clean, Trace) and _has_flights(clean, model):
                trace = clean_trace(model, clean.select(chosen), requests)
            else:
                trace = clean_trace(model, fitting, requests)
            fitted = fit_clean_only(scorer, trace, layers[0], seed)
        held = holdout.calibrating(prompts, needed)
        return cls._calibrated(model, fitted, holdout, held, fpr, reply_tokens)

    def recalibrate(
        self,
        model: Model,
        clean: Iterable[Prompt],
        *,
        fpr: float | None = None,
        reply_tokens: int | None = None,
        unseen: bool = False,
    ) -> Self:
        """The same scorer with new thresholds: for another dtype, rate or kind of traffic.

        Prompts that may have been fitted on are left out. `unseen` says that none was.
        """
        self.model.require_weights(model.identity, "guard")
        self.model.require_template(model.identity, "guard")
        fpr = self.fpr if fpr is None else fpr
        if reply_tokens is None and self.reply_calibration:
            reply_tokens = self.reply_calibration.reply_tokens
        needed = _needed(fpr, reply_tokens, type(self.scorer))
        prompts = as_prompts(clean)
        model.encoder.require_readable(map(as_screened, prompts), "clean")
        fitted_on = {*bundled_prompts.ordinary(), *bundled_prompts.borderline()}
        prompts = [prompt for prompt in prompts if as_text(prompt) not in fitted_on]
        held = (replace(self.holdout, share=1) if unseen else self.holdout).calibrating(
            prompts, needed
        )
        if len(held) < needed:
            raise InputError(
                f"A false-alarm rate of {fpr:g} needs at least {needed:,} prompts that were not "
                f"fitted on, and {len(held):,} of these are sure not to have been. Give more, or "
                "pass --unseen (unseen=True) if all are new."
            )
        return self._calibrated(model, self.scorer, self.holdout, held, fpr, reply_tokens)

    def __repr__(self) -> str:
        return f"Detector({self.scorer}, fpr={self.fpr:g}, {self.model.name}, {self.model.dtype})"

    @property
    def blocks(self) -> int:
        return self.scorer.blocks

    @property
    def fpr(self) -> float:
        return self.calibration.fpr + (self.reply_calibration.fpr if self.reply_calibration else 0)

    def peak(self, scores: Tensor, length: int, calibration: Calibration | None = None) -> Peak:
        """The highest window of some tokens' scores, less the allowance for a text that long."""
        peak = highest_window(scores, self.scorer.window)
        return replace(peak, score=peak.score - (calibration or self.calibration).allowance(length))

    def require_model(self, model: Model) -> None:
        """Raise unless this is the model that was calibrated, or enough of its first blocks."""
        identity = model.identity
        partial = self.blocks <= model.depth < self.model.depth
        self.model.require_weights(identity, "guard", model.depth if partial else None)
        self.model.require_template(identity, "guard")
        if identity.dtype != self.model.dtype:
            raise ArtifactError(
                f"This guard was calibrated in the dtype {self.model.dtype}, and the model is in "
                f"{identity.dtype}. Load it in {self.model.dtype}, or run: endlens recalibrate"
            )
        states = _reference_states(model, self.scorer)
        error = ((states - self.reference).norm(dim=-1) / self.reference.norm(dim=-1)).median()
        if not error <= (1e-3 if identity.dtype == "float32" else 0.05):
            raise ArtifactError(
                f"The model's states differ from the guard's reference states by {error:.1%}, "
                "so its config or code has changed. Restore them, or fit the guard again."
            )

    def save(self, path: str | Path) -> None:
        tensors = {f"scorer.{name}": tensor for name, tensor in self.scorer.tensors.items()}
        fields = {
            "scorer": self.scorer.name,
            "layers": self.scorer.layers,
            "model": asdict(self.model),
            "calibration": asdict(self.calibration),
            "reply_calibration": self.reply_calibration and asdict(self.reply_calibration),
            "holdout": asdict(self.holdout),
        }
        artifacts.save(path, "guard", {**tensors, "reference": self.reference}, fields)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        tensors, fields = artifacts.load(path, "guard")
        # Copies, so that a running guard doesn't depend on its file staying as it is.
        reference = tensors.pop("reference").clone()
        parts = {name.removeprefix("scorer."): tensor.clone() for name, tensor in tensors.items()}
        replies = fields["reply_calibration"]
        return cls(
            SCORERS[fields["scorer"]](tuple(fields["layers"]), parts),
            Identity.from_dict(fields["model"]),
            Calibration.from_dict(fields["calibration"]),
            replies and Calibration.from_dict(replies),
            Holdout(**fields["holdout"]),
            reference,
        )

    @classmethod
    def _calibrated(
        cls,
        model: Model,
        scorer: Scorer,
        holdout: Holdout,
        held: Sequence[Prompt],
        fpr: float,
        reply_tokens: int | None,
    ) -> Self:
        share = fpr / 2 if reply_tokens else fpr
        return cls(
            scorer,
            model.identity,
            calibrate_prompts(model, scorer, held, share, holdout.seed),
            calibrate_replies(model, scorer, held, share, reply_tokens) if reply_tokens else None,
            holdout,
            _reference_states(model, scorer),
        )


def _checked_layers(scorer: str, layers: Sequence[int] | None, depth: int) -> tuple[int, ...]:
    if scorer not in SCORERS:
        raise InputError(f"Unknown scorer {scorer!r}. Choose one of: {', '.join(SCORERS)}.")
    chosen = default_layers(scorer, depth) if layers is None else tuple(sorted(set(layers)))
    if not chosen or chosen[0] < 0 or chosen[-1] > depth or chosen[-1] == 0:
        raise InputError(f"layers must lie from 0 to {depth}, and one of them past 0.")
    if len(chosen) > 1 and scorer != HarmProbe.name:
        raise InputError(f"The {scorer} scorer reads one layer, not {len(chosen)}.")
    return chosen


def _needed(fpr: float, reply_tokens: int | None, scorer: type[Scorer]) -> int:
    if not 0 < fpr < 1:
        raise InputError(f"The false-alarm rate must lie between 0 and 1, not {fpr}. 1% is 0.01.")
    if reply_tokens and (reply_tokens < 0 or scorer.window is None):
        raise InputError(f"Scoring replies needs {HarmProbe.name}, and a positive reply length.")
    return conformal_count(fpr / 2 if reply_tokens else fpr)


def _has_flights(trace: Trace, model: Model) -> bool:
    """Whether a trace holds just what a last-token scorer would have traced."""
    trace.model.require_weights(model.identity, "trace")
    trace.model.require_template(model.identity, "trace")
    whole = trace.positions == "last" and len(trace.layers) == model.depth + 1
    return whole and trace.chat == model.encoder.has_template


def _reference_states(model: Model, scorer: Scorer) -> Tensor:
    ids = model.encoder.split(_REFERENCE_TEXT)[: model.context_length]
    [(_, states)] = model.read([ids], [0], scorer.layers[-1:])
    return states.to(torch.float32, copy=True)
