"""Which charts each kind of result has."""

from collections.abc import Mapping
from functools import singledispatch
from typing import Any

from pydantic import TypeAdapter

from endlens.errors import InputError
from endlens.figures import (
    attention,
    causes,
    chords,
    comparison,
    decision,
    evaluation,
    jailbreak,
    lenses,
    reply,
    trajectories,
)
from endlens.figures.chart import Chart
from endlens.figures.words import label
from endlens.results import Result
from endlens.results.comparison import Comparison
from endlens.results.evaluation import Evaluation
from endlens.results.outcomes import DecisionGap
from endlens.results.readings import Inspection
from endlens.results.study import Study


def charts_of(result: Result) -> list[Chart]:
    """The first is the main one."""
    drawn, model = _draw(result), _model_of(result)
    return [chart.from_run(model) for chart in drawn] if model else drawn


def _model_of(result: Result) -> str | None:
    """None for a comparison, whose charts name each run's."""
    if isinstance(result, Study):
        return str(result.model["name"])
    if isinstance(result, Evaluation | Inspection):
        return result.model
    made = None if isinstance(result, Comparison) else result.provenance
    return made.model.name if made else None


@singledispatch
def _draw(result: Result) -> list[Chart]:
    raise InputError(f"There are no charts for a {type(result).__name__}. Give a result.")


def charts(kind: str, data: Mapping[str, Any]) -> list[Chart]:
    """The same from plain data, such as a section of results.json."""
    kinds = {each.kind: each for each in _draw.registry if issubclass(each, Result)}
    if kind not in kinds:
        raise InputError(f"There are no charts for {kind!r}. The kinds are {', '.join(kinds)}.")
    return charts_of(TypeAdapter(kinds[kind]).validate_python(data))


def refusal_label(key: str) -> str:
    """In a study, the subset of the second probe is the harmful goals."""
    return "Probe on harmful goals alone" if key == "probe_within" else label(key)


@_draw.register
def _study(study: Study) -> list[Chart]:
    drawn = decision.charts(study.refusal, "refusal", refusal_label) if study.refusal else []
    drawn += decision.charts(study.answer, "answer") if study.answer else []
    if study.jailbreak and study.strict_jailbreak:
        drawn.append(jailbreak.strict_chart(study.strict_jailbreak))
    others = (study.jailbreak, study.chords, study.trajectories, study.closeness, study.attention)
    return drawn + [chart for section in others if section for chart in _draw(section)]


@_draw.register
def _decision(found: DecisionGap) -> list[Chart]:
    return (reply.charts(found.reply, found) if found.reply else []) + decision.charts(found)


_draw.register(attention.charts)
_draw.register(causes.patching_charts)
_draw.register(causes.response_charts)
_draw.register(chords.charts)
_draw.register(comparison.charts)
_draw.register(evaluation.charts)
_draw.register(jailbreak.charts)
_draw.register(lenses.inspection_charts)
_draw.register(lenses.quality_charts)
_draw.register(trajectories.charts)
_draw.register(trajectories.closeness_charts)
