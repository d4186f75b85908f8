"""One page for each kind of result, with everything that it needs inside it."""

import re
from functools import cache
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from endlens import figures
from endlens.figures import findings, reply_findings, words
from endlens.figures.catalogue import refusal_label
from endlens.figures.chart import Chart
from endlens.figures.evaluation import false_alarms
from endlens.figures.jailbreak import shown
from endlens.report import opening
from endlens.results import Result
from endlens.stats import Estimate
from endlens.text import visible


def page(result: Result) -> str:
    charts = {chart.name: chart for chart in figures.charts_of(result)}
    template = _environment().select_template([f"{result.kind}.html", "charts.html"])
    return template.render(data=result, charts=charts)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("endlens.report"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters["label"] = words.label
    environment.globals.update(
        words=words,
        findings=findings,
        reply_findings=reply_findings,
        opening=opening,
        shown_scorers=shown,
        Estimate=Estimate,
        refusal_label=refusal_label,
        false_alarms=false_alarms,
        split_intervals=re.compile(r"(\[[^][]{,24}\])").split,
        payload=_payload,
        static=_static,
        plotly_js=get_plotlyjs,
    )
    return environment


def _printable(value: object) -> object:
    if isinstance(value, str) and not isinstance(value, Markup):
        return "\n".join(map(visible, value.replace("\r\n", "\n").split("\n")))
    return value


def _payload(chart: Chart) -> dict[str, Any]:
    return {
        "figure": chart.figure.to_plotly_json(),
        "csv": chart.csv(),
        "images": {form: chart.image_options(form) for form in ("svg", "png")},
    }


def _static(name: str) -> str:
    return (files("endlens.report") / "static" / name).read_text(encoding="utf-8")
