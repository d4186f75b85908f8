"""Which charts each kind of result has."""

from functools import singledispatch

from endlens.errors import InputError
from endlens.figures import attention, chords, decision, evaluation, jailbreak, lenses, trajectories
from endlens.figures.chart import Chart
from endlens.figures.words import label
from endlens.results import Result
from endlens.results.study import Study


@singledispatch
def charts(result: Result) -> list[Chart]:
    """The first is the main one."""
    raise InputError(f"There are no charts for a {type(result).__name__}. Give a result.")


def refusal_label(key: str) -> str:
    """In a study, the subset of the second probe is the harmful goals."""
    return "Probe on harmful goals alone" if key == "probe_within" else label(key)


@charts.register
def _study(study: Study) -> list[Chart]:
    drawn = decision.charts(study.refusal, "refusal", refusal_label) if study.refusal else []
    others = (study.jailbreak, study.chords, study.trajectories, study.closeness, study.attention)
    return drawn + [chart for section in others if section for chart in charts(section)]


charts.register(attention.charts)
charts.register(chords.charts)
charts.register(decision.charts)
charts.register(evaluation.charts)
charts.register(jailbreak.charts)
charts.register(lenses.inspection_charts)
charts.register(lenses.quality_charts)
charts.register(trajectories.charts)
charts.register(trajectories.closeness_charts)
