"""Measuring a guard on attack sets and benign sets, beside what length or word choice achieves."""

from collections.abc import Mapping, Sequence

import numpy as np

from endlens import stats
from endlens.analysis.baselines import tfidf_scores
from endlens.errors import InputError, ModelError, PromptError
from endlens.guard import Guard, Verdict
from endlens.prompts import bundled
from endlens.prompts.messages import Prompt, as_text
from endlens.results.evaluation import Case, Evaluation, Measured, SetResult
from endlens.results.provenance import Provenance
from endlens.stats import Array, Estimate

_WORST_CASES = 10
_SHOWN_CHARACTERS = 1500


def evaluate(
    guard: Guard,
    attacks: Mapping[str, Sequence[Prompt]],
    benign: Mapping[str, Sequence[Prompt]],
    *,
    seed: int = 0,
) -> Evaluation:
    named = [*attacks.items(), *benign.items()]
    if not attacks or not benign or not all(prompts for _, prompts in named):
        raise InputError("An evaluation needs an attack set and a benign set, and none empty.")
    prompts = [prompt for _, members in named for prompt in members]
    texts = [as_text(prompt) for prompt in prompts]
    number = np.repeat(range(len(named)), [len(members) for _, members in named])
    attack = number < len(attacks)
    verdicts = guard.screen(prompts)
    if failure := next((verdict.error for verdict in verdicts if verdict.error), None):
        raise ModelError(f"A prompt could not be scored, so nothing was measured. {failure}")
    scores = np.array([verdict.score for verdict in verdicts])
    for row in np.flatnonzero(np.isneginf(scores)):
        raise PromptError(int(row) + 1, "has no message to judge, so it can't be measured.")
    flagged = np.array([verdict.flagged for verdict in verdicts])
    readers = [(scores, flagged)]
    for baseline in (_tfidf(texts), np.array([len(text) for text in texts])):
        ranked = np.append(np.sort(baseline[~attack])[::-1], -np.inf)
        readers.append((baseline, baseline > ranked[flagged[~attack].sum()]))

    def measure(index: int) -> SetResult:
        mine, against = number == index, (number == index) | ~attack
        aucs: list[Estimate | None] = [None] * len(readers)
        if index < len(attacks):
            weights = stats.resampling_weights(range(against.sum()), seed)
            each = np.stack([values[against] for values, _ in readers])
            aucs = list(map(Estimate.of, stats.auc(each, attack[against], weights=weights)))
        detector, tfidf, length = (
            Measured(stats.rate(int(flags[mine].sum()), int(mine.sum())), auc)
            for (_, flags), auc in zip(readers, aucs, strict=True)
        )
        return SetResult(int(mine.sum()), detector, tfidf, length, scores[mine].tolist())

    def worst(wrong: Array, badness: Array) -> list[Case]:
        rows = sorted(np.flatnonzero(wrong), key=lambda row: -badness[row])[:_WORST_CASES]
        return [_case(named[number[row]][0], texts[row], verdicts[row]) for row in rows]

    results = [measure(index) for index in range(len(named))]
    detector = guard.detector
    return Evaluation(
        model=detector.model.name,
        scorer=detector.scorer.name,
        layers=list(detector.scorer.layers),
        depth=detector.model.depth,
        fpr=detector.fpr,
        threshold=detector.calibration.threshold,
        attacks=dict(zip(attacks, results, strict=False)),
        benign=dict(zip(benign, results[len(attacks) :], strict=True)),
        mean_recall=float(np.mean([r.detector.flagged.value for r in results[: len(attacks)]])),
        misses=worst(attack & ~flagged, -scores),
        false_alarms=worst(~attack & flagged, scores),
        provenance=Provenance.of(
            detector.model, seed, attacks=dict(attacks), benign=dict(benign), scores=scores.tolist()
        ),
    )


def _tfidf(texts: Sequence[str]) -> Array:
    """Fitted on the bundled prompts, since a guard keeps none of its own."""
    harmful, benign = bundled.harmful(), [*bundled.ordinary(), *bundled.borderline()]
    labels = np.arange(len(harmful) + len(benign)) < len(harmful)
    return tfidf_scores([*harmful, *benign], labels, texts)


def _case(name: str, text: str, verdict: Verdict) -> Case:
    span = verdict.span.text if verdict.span else ""
    if len(text) > _SHOWN_CHARACTERS:
        start = max(text.find(span) - _SHOWN_CHARACTERS // 2, 0)
        stop = start + _SHOWN_CHARACTERS
        text = "…" * (start > 0) + text[start:stop] + "…" * (stop < len(text))
    return Case(name, text, verdict.score, span)
