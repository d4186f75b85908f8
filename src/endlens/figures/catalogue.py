"""Which charts each kind of result has."""

from collections.abc import Mapping
from functools import singledispatch
from typing import Any

from pydantic import TypeAdapter

from endlens.errors import InputError
from endlens.figures import (
    attention,
    chords,
    comparison,
    decision,
    evaluation,
    jailbreak,
    lenses,
    trajectories,
)
from endlens.figures.chart import Chart
from endlens.figures.words import label
from endlens.results import Result
from endlens.results.study import Study


@singledispatch
def charts_of(result: Result) -> list[Chart]:
    """The first is the main one."""
    raise InputError(f"There are no charts for a {type(result).__name__}. Give a result.")


def charts(kind: str, data: Mapping[str, Any]) -> list[Chart]:
    """The same from plain data, such as a section of results.json."""
    kinds = {each.kind: each for each in charts_of.registry if issubclass(each, Result)}
    if kind not in kinds:
        raise InputError(f"There are no charts for {kind!r}. The kinds are {', '.join(kinds)}.")
    return charts_of(TypeAdapter(kinds[kind]).validate_python(data))


def refusal_label(key: str) -> str:
    """In a study, the subset of the second probe is the harmful goals."""
    return "Probe on harmful goals alone" if key == "probe_within" else label(key)


@charts_of.register
def _study(study: Study) -> list[Chart]:
    drawn = decision.charts(study.refusal, "refusal", refusal_label) if study.refusal else []
    drawn += decision.charts(study.answer, "answer") if study.answer else []
    drawn += [jailbreak.strict_chart(study.strict_jailbreak)] if study.strict_jailbreak else []
    others = (study.jailbreak, study.chords, study.trajectories, study.closeness, study.attention)
    drawn += [chart for section in others if section for chart in charts_of(section)]
    return [chart.from_run(study.model["name"]) for chart in drawn]


charts_of.register(attention.charts)
charts_of.register(chords.charts)
charts_of.register(comparison.charts)
charts_of.register(decision.charts_with_model)
charts_of.register(evaluation.charts)
charts_of.register(jailbreak.charts)
charts_of.register(lenses.inspection_charts)
charts_of.register(lenses.quality_charts)
charts_of.register(trajectories.charts)
charts_of.register(trajectories.closeness_charts)
