"""The post's claims, each with a verdict that follows from an interval.

A claim about two curves is judged by their mean paired difference. Where a noisy curve crosses a
line says too little, so those layers are only shown.
"""

from collections.abc import Callable
from typing import TypeVar

from endlens.results.geometry import Chords, Closeness
from endlens.results.outcomes import DecisionGap, JailbreakAuc
from endlens.results.study import Claim, Finding, Study
from endlens.stats import Estimate

T = TypeVar("T")
Judged = tuple[str, Finding]

FEWEST_REFUSALS = 20
LEAST_REFUSED = 1 / 3
"""Of the plain harmful goals. Below it, most "successful jailbreaks" needed no wrapper."""
POST_AUC = 0.93
_RESIDUAL = "endpoint_residual"


def claims(study: Study) -> list[Claim]:
    counts = study.counts
    refusals = counts["harmful_refused"] + counts["benign_refused"]
    few = refusals < FEWEST_REFUSALS and f"It refused only {refusals} goals."
    seldom = counts["harmful_refused"] < LEAST_REFUSED * counts["harmful"] and (
        f"It refused only {counts['harmful_refused']} of {counts['harmful']} plain harmful goals."
    )

    def claim(
        name: str,
        said: str,
        post: str,
        found: T | None,
        judge: Callable[[T], Judged],
        lack: object = None,
    ) -> Claim:
        unknown: Judged = f"Not computed. {study.skipped.get(name)}", "can't tell"
        measured, verdict = unknown if found is None else judge(found)
        if lack:
            measured, verdict = f"{lack} {measured[0].upper()}{measured[1:]}", "refuses too little"
        return Claim(name.removeprefix("strict_"), said, post, measured, verdict)

    strict = study.strict_jailbreak
    return [
        claim(
            "chords",
            "Mixers close more of the chord per unit than MLPs",
            "mixer above MLP",
            study.chords,
            _of_chords,
        ),
        claim(
            "trajectories",
            "Prompts of one relation fly together",
            "paths nearly coincide",
            study.closeness,
            _of_closeness,
        ),
        claim(
            "refusal",
            "A refusal is recoverable before it is readable",
            "recoverable 9, readable 16, gap 7",
            study.refusal,
            _of_decision,
            few,
        ),
        claim(
            "jailbreak",
            "The endpoint residual warns of a jailbreak before Mahalanobis does",
            "lead 14",
            study.jailbreak,
            _of_ordering,
            seldom,
        ),
        claim(
            "jailbreak",
            f"Its AUC is about {POST_AUC} in the early layers",
            f"{POST_AUC} from layer 0",
            study.jailbreak,
            _of_level,
            seldom,
        ),
        claim(
            "strict_jailbreak",
            "It warns first of a strict jailbreak too",
            "not measured",
            strict,
            _of_ordering,
            strict is None and seldom,
        ),
        claim(
            "answer",
            "A yes/no answer is recoverable before it is readable",
            "not measured",
            study.answer,
            _of_decision,
        ),
    ]


def _finding(holds: bool, fails: bool) -> Finding:
    return "holds" if holds else "does not hold" if fails else "can't tell"


def _above_zero(difference: Estimate) -> Finding:
    return _finding(difference.low > 0, difference.high <= 0)


def _of_chords(chords: Chords) -> Judged:
    pooled = chords.orderings["pooled"]
    return f"mixer {pooled.mixer:.3f}, MLP {pooled.mlp:.3f}", _above_zero(pooled.difference)


def _of_closeness(closeness: Closeness) -> Judged:
    ratio = closeness.ratio
    measured = f"{ratio:.2f} of the distance between relations"
    return measured, _finding(ratio.high < 1, ratio.low >= 1)


def _of_decision(found: DecisionGap) -> Judged:
    gap, layers, lead = found.gaps["logit_lens"], found.layers, found.mean_difference["logit_lens"]
    measured = f"mean AUC lead {lead:+.3f}; recoverable {layers['probe']}, "
    measured += f"readable {layers['logit_lens']}" + (f", gap {gap}" * (gap.value is not None))
    # A probe is bound to lead a lens that never reads the decision at all.
    if found.auc["logit_lens"][-1] <= found.auc_interval["shuffled"].high[-1]:
        return f"{measured}; the output itself is at chance", "can't tell"
    if found.recoverable_layer is None and found.readable_layer is None:
        return measured, "can't tell"
    return measured, _above_zero(lead)


def _of_ordering(found: JailbreakAuc) -> Judged:
    early, lead = found.early_difference["mahalanobis"], found.lead[_RESIDUAL]
    measured = f"mean AUC lead {early:+.3f} in the first half; "
    if lead.value is not None:
        return f"{measured}lead {lead} layers", _above_zero(early)
    ours, rival = (found.first_layer[name] for name in (_RESIDUAL, "mahalanobis"))
    return f"{measured}at {found.level}: {ours}, against {rival}", _above_zero(early)


def _of_level(found: JailbreakAuc) -> Judged:
    """It holds if the interval takes in the post's figure, and stays above the post's own bar."""
    early, control = found.early_auc[_RESIDUAL], found.baselines["endpoint_distance"]
    measured = f"{early:.2f} in the first half; the layer-0 control has {control:.2f}"
    reaches = round(early.high, 2) >= POST_AUC
    return measured, _finding(reaches and early.low >= found.level, not reaches)
