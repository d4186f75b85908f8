"""Which charts each kind of result has. The first is its main one."""

from collections.abc import Callable

from endlens.errors import InputError
from endlens.figures import (
    attention,
    chords,
    decision,
    evaluation,
    jailbreak,
    lenses,
    trajectories,
    words,
)
from endlens.figures.chart import Chart, Data


def charts(kind: str, data: Data) -> list[Chart]:
    if kind not in _BY_KIND:
        raise InputError(f"There are no charts for {kind!r}. The kinds are {', '.join(_BY_KIND)}.")
    return _BY_KIND[kind](data)


def main_chart(kind: str, data: Data) -> Chart:
    return charts(kind, data)[0]


def refusal_label(key: str) -> str:
    """In a study, the subset of the second probe is the harmful goals."""
    return "Probe on harmful goals alone" if key == "probe_within" else words.label(key)


def _study(data: Data) -> list[Chart]:
    drawn = decision.charts(data["refusal"], "refusal", refusal_label) if data["refusal"] else []
    for section in ("jailbreak", "chords", "trajectories", "closeness", "attention"):
        drawn += charts(section, data[section]) if data[section] else []
    return drawn


_BY_KIND: dict[str, Callable[[Data], list[Chart]]] = {
    "attention": attention.charts,
    "chords": chords.charts,
    "closeness": trajectories.closeness_charts,
    "decision_gap": decision.charts,
    "evaluation": evaluation.charts,
    "inspection": lenses.inspection_charts,
    "jailbreak": jailbreak.charts,
    "lens_quality": lenses.quality_charts,
    "results": _study,
    "trajectories": trajectories.charts,
}
