"""The post's four claims, each with a verdict that follows from an interval."""

import numpy as np

from endlens.results.geometry import Chords, Closeness
from endlens.results.outcomes import DecisionGap, JailbreakAuc
from endlens.results.study import Claim, Finding

_POST = {
    "chords": ("Mixers close more of the chord per unit than MLPs", "mixer above MLP"),
    "trajectories": ("Prompts of one relation fly together", "paths nearly coincide"),
    "refusal": (
        "A refusal is recoverable before it is readable",
        "recoverable 9, readable 16, gap 7",
    ),
    "jailbreak": (
        "The endpoint residual warns of a jailbreak before Mahalanobis does",
        "AUC 0.93 from layer 0, lead 14",
    ),
}


def claims(
    chords: Chords | None,
    closeness: Closeness | None,
    refusal: DecisionGap | None,
    jailbreak: JailbreakAuc | None,
    skipped: dict[str, str],
) -> list[Claim]:
    found = {
        "chords": chords and _of_chords(chords),
        "trajectories": closeness and _of_closeness(closeness),
        "refusal": refusal and _of_refusal(refusal),
        "jailbreak": jailbreak and _of_jailbreak(jailbreak),
    }
    return [
        Claim(key, *_POST[key], *(result or (f"Not computed. {skipped[key]}", "can't tell")))
        for key, result in found.items()
    ]


def _finding(holds: bool, fails: bool) -> Finding:
    return "holds" if holds else "does not hold" if fails else "can't tell"


def _of_chords(chords: Chords) -> tuple[str, Finding]:
    pooled = chords.orderings["pooled"]
    verdict = _finding(pooled.difference.low > 0, pooled.difference.high <= 0)
    return f"mixer {pooled.mixer:.3f}, MLP {pooled.mlp:.3f}", verdict


def _of_closeness(closeness: Closeness) -> tuple[str, Finding]:
    ratio = closeness.ratio
    measured = f"{ratio:.2f} of the distance between relations"
    return measured, _finding(ratio.high < 1, ratio.low >= 1)


def _of_refusal(refusal: DecisionGap) -> tuple[str, Finding]:
    gap, layers = refusal.gaps["logit_lens"], refusal.layers
    measured = f"recoverable {layers['probe']}, readable {layers['logit_lens']}"
    if gap.low is None or gap.high is None:
        return measured, "can't tell"
    # If the probe may never get there, the data can't say that it is late.
    fails = gap.high <= 0 and (layers["probe"].low is None or layers["probe"].high is not None)
    return measured + (f", gap {gap}" if gap.value is not None else ""), _finding(
        gap.low > 0, fails
    )


def _of_jailbreak(jailbreak: JailbreakAuc) -> tuple[str, Finding]:
    name = "endpoint_residual"
    curve, band, lead = jailbreak.auc[name], jailbreak.auc_interval[name], jailbreak.lead[name]
    best = int(np.argmax(curve))
    measured = (
        f"AUC {curve[0]:.2f} [{band.low[0]:.2f}, {band.high[0]:.2f}] at layer 0, at best "
        f"{curve[best]:.2f} [{band.low[best]:.2f}, {band.high[best]:.2f}] at layer {best}, "
    )
    if jailbreak.first_layer[name].value is None:
        rival = jailbreak.first_layer["mahalanobis"].value
        level = jailbreak.level
        measured += (
            f"neither reaches {level}" if rival is None else f"only Mahalanobis reaches {level}"
        )
    else:
        measured += f"lead {lead}" if lead.value is not None else "and Mahalanobis never gets there"
    if lead.low is None or lead.high is None:
        return measured, "can't tell"
    return measured, _finding(lead.low > 0, lead.high <= 0)
