"""A study in plain words. The only terms used are token, layer, state, endpoint and jailbreak."""

import shlex
from dataclasses import dataclass

from endlens.figures import findings
from endlens.figures.jailbreak import shown
from endlens.results.geometry import Chords, Closeness
from endlens.results.outcomes import DecisionGap, JailbreakAuc
from endlens.results.study import Claim, Study

_HEADLINES = {
    "answer": "The answer to a yes/no question is there inside the model before it shows",
    "chords": "Reading the other tokens is what carries the state to its endpoint",
    "trajectories": "Questions of one kind take the same path",
    "refusal": "A refusal is there inside the model before it shows",
    "jailbreak": "The post's sign that a jailbreak will work comes sooner than a standard one",
}


@dataclass(frozen=True)
class Topic:
    section: str
    headline: str
    found: str
    claims: list[Claim]
    """The first one's verdict is the headline's."""


def topics(study: Study) -> list[Topic]:
    found = {
        "answer": study.answer and _of_decision(study.answer, "Whether it will say Yes or No"),
        "chords": study.chords and _of_chords(study.chords),
        "trajectories": study.closeness and _of_closeness(study.closeness),
        "refusal": study.refusal and _of_decision(study.refusal, "Whether it will refuse"),
        "jailbreak": study.jailbreak and _of_jailbreak(study.jailbreak),
    }
    sections = {claim.section for claim in study.claims}
    return [
        Topic(
            section,
            _HEADLINES[section],
            found[section] or "This could not be measured, for the reason given below.",
            [claim for claim in study.claims if claim.section == section],
        )
        for section in _HEADLINES
        if section in sections
    ]


def command(study: Study) -> str:
    """As it was run, or else the nearest that the results can tell."""
    if study.provenance and study.provenance.command:
        return study.provenance.command
    model = study.model
    options = {key: model[key] for key in ("revision", "dtype")} | {"seed": study.seed or None}
    for name, source in study.sources.items():
        options[name] = {"bundled": None, "given": "FILE"}.get(source, source)
    given = [part for k, v in options.items() if v is not None for part in (f"--{k}", str(v))]
    return shlex.join(["endlens", "study", "--model", model["name"], *given, "--out", "out"])


def _of_chords(chords: Chords) -> str:
    def gain(progress: float) -> str:
        return f"{abs(progress):.0%} is {'toward' if progress >= 0 else 'away from'}"

    return (
        f"Of the movement made by reading other tokens, a net {gain(chords.per_unit.mixer)} "
        f"the endpoint. Of that made by working on one token alone, {gain(chords.per_unit.mlp)} it."
    )


def _of_closeness(closeness: Closeness) -> str:
    return (
        "The states for two questions of one kind, such as two countries' capitals, lie "
        f"{closeness.ratio.value:.0%} as far apart as those for two of different kinds."
    )


def _of_decision(found: DecisionGap, subject: str) -> str:
    inside, outside = found.recoverable_layer, found.readable_layer
    told = (
        "can't be told reliably from the state at any layer"
        if inside is None
        else f"can be told from the state from layer {inside}"
    )
    shows = (
        "no layer shows it reliably in the model's choice of token"
        if outside is None
        else f"shows in the model's choice of token from layer {outside}"
    )
    doubt = [findings.headline(note) for note in found.notes[:1]]
    said = " ".join([*doubt, f"{subject} {told}, and {shows}."])
    return said.replace("The read-out", "The reading of the model's output")


def _of_jailbreak(found: JailbreakAuc) -> str:
    ours, rival = list(shown(found.auc, len(found.mixers)).values())[:2]
    half = len(found.mixers) // 2 + 1
    return (
        "Given a jailbreak that worked and one that failed, the post's sign picks the right one "
        f"{sum(ours[:half]) / half:.0%} of the time in the first half of the layers. The "
        f"standard one manages {sum(rival[:half]) / half:.0%}, and a coin 50%."
    )
