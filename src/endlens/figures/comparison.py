"""Runs over one another, by relative depth."""

from collections.abc import Sequence

from plotly.graph_objects import Figure

from endlens.figures import by_layer, findings, style, words
from endlens.figures.chart import INTERVALS, Chart, Row
from endlens.figures.doubts import write_above
from endlens.results.comparison import Comparison
from endlens.stats import Band

_READERS = {"probe": "solid", "logit_lens": "dot"}


def charts(compared: Comparison) -> list[Chart]:
    drawn = [_overlay(compared, list(_READERS), "overlay", "Both readers")]
    drawn += [_overlay(compared, [key], key, words.label(key)) for key in _READERS]
    if compared.differences:
        drawn += [_differences(compared, key) for key in _READERS]
    headlines = [
        f"{words.clipped(name, 24).replace('. ', ' ')}: {findings.headline(note)}"
        for name, run in compared.runs.items()
        for note in run.notes
    ]
    for chart in drawn:
        write_above(chart.figure, headlines)
    return drawn


def _canvas(y: str) -> Figure:
    figure = style.canvas("Relative depth", y, height=400)
    figure.update_layout(hovermode="x unified", showlegend=True)
    figure.update_xaxes(range=[-0.02, 1.02], dtick=0.25, tickformat=".0%")
    return figure


def _add(
    figure: Figure, name: str, values: Sequence[float], line: dict[str, str], band: Band | None
) -> None:
    """A curve by layer, with its layers as shares of their own depth."""
    earlier = set(map(id, figure.data))
    by_layer.add_curve(figure, name, values, line, band)
    for trace in (trace for trace in figure.data if id(trace) not in earlier):
        trace.x = [layer / (len(values) - 1) for layer in trace.x]


def _overlay(compared: Comparison, keys: list[str], name: str, title: str) -> Chart:
    is_alone, lines = len(keys) == 1, style.lines(compared.runs)
    figure, rows = _canvas(f"{title} AUC" if is_alone else "AUC"), list[Row]()
    for run, found in compared.runs.items():
        for key in keys:
            line = lines[run] if is_alone else lines[run] | {"dash": _READERS[key]}
            band = found.auc_interval[key] if is_alone else None
            _add(figure, run, found.auc[key], line, band)
            figure.data[-1].showlegend = key == keys[0]
        own = by_layer.curve_rows({k: found.auc[k] for k in keys}, found.mixers, found.auc_interval)
        rows += [{"run": run, "depth": row["layer"] / len(found.mixers), **row} for row in own]
    by_layer.add_level(figure, next(iter(compared.runs.values())).level)
    by_layer.fit_auc_axis(figure, rows if is_alone else [{"value": r["value"]} for r in rows])
    names = {"probe": "recoverable", "logit_lens": "readable"}
    caption = " ".join(
        f"{run}, of {len(found.mixers)} layers: "
        + words.listed([f"{names[key]} {findings.layer(found.layers[key])}" for key in keys])
        + "."
        for run, found in compared.runs.items()
    )
    how = INTERVALS if is_alone else "Solid: linear probe. Dotted: logit lens."
    return Chart(f"compare_{name}", title, caption, figure, rows, source=_source(compared, how))


def _differences(compared: Comparison, key: str) -> Chart:
    figure, lines = _canvas(f"{words.label(key)} AUC, difference"), style.lines(compared.runs)
    first, rows, means = compared.differences[0].first, list[Row](), []
    for each in (each for each in compared.differences if each.first == first):
        band = each.auc_interval[key]
        _add(figure, each.second, each.auc[key], lines[each.second], band)
        rows += [
            {"first": first, "second": each.second, "depth": d, "value": v, "low": lo, "high": hi}
            for d, v, lo, hi in zip(
                compared.depths, each.auc[key], band.low, band.high, strict=True
            )
        ]
        basis = "paired" if each.paired else "not paired"
        means.append(f"{words.estimate(each.mean_auc[key], '+.3f')} for {each.second} ({basis})")
    by_layer.add_level(figure, 0)
    caption = f"Averaged over depth, the difference from {first} is {words.listed(means)}."
    source = _source(compared, f"Each run minus {first}. {INTERVALS}")
    title = f"{words.label(key)}, difference"
    return Chart(f"compare_{key}_difference", title, caption, figure, rows, source=source)


def _source(compared: Comparison, how: str) -> str:
    runs = compared.runs.values()
    models = {run.provenance.model.name.rpartition("/")[2]: 0 for run in runs if run.provenance}
    counts = [f"{run.prompts:,}" for run in runs]
    counted = counts[0] if len(set(counts)) == 1 else words.listed(counts)
    return f"{words.listed([*models]) or 'The runs'}, on {counted} prompts. {how}"
