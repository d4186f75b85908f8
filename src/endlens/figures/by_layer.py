"""Curves over depth: their bands, their baselines, and the strip that tells mixers apart."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from itertools import cycle

from plotly.graph_objects import Figure

from endlens.figures import style
from endlens.figures.chart import Curves, Row
from endlens.figures.words import label, literal
from endlens.stats import Band, Estimate

_BASELINE_SYMBOLS = ("diamond", "triangle-up", "triangle-down", "star", "cross")
_STRIP_PIXELS = 22
_MOST_BANDS = 2
"""More tints than these mix into one grey."""


def is_hybrid(mixers: Sequence[str]) -> bool:
    return len(set(mixers)) > 1


def mixer_of(mixers: Sequence[str], layer: int) -> str:
    """Block i makes layer i + 1, and no block makes layer 0."""
    return mixers[layer - 1] if layer else ""


def layer_ticks(depth: int) -> list[int]:
    return list(range(0, depth + 1, 2 ** max(math.ceil(math.log2(depth / 8)), 0)))


def layer_canvas(mixers: Sequence[str], y: str, height: int = 360) -> Figure:
    figure, depth = style.canvas("Layer", y, height), len(mixers)
    figure.update_layout(hovermode="x unified", showlegend=True)
    figure.update_xaxes(tickvals=layer_ticks(depth), range=[-0.5, depth + 0.5])
    if not is_hybrid(mixers):
        return figure
    strip = _STRIP_PIXELS / height
    figure.update_layout(
        xaxis_anchor="y2",
        yaxis_domain=[strip, 1],
        yaxis2={"domain": [0, strip], "visible": False, "fixedrange": True, "range": [-1, 1]},
    )
    for kind in dict.fromkeys(mixers):
        layers = [layer for layer, mixer in enumerate(mixers, 1) if mixer == kind]
        figure.add_scatter(
            x=layers,
            y=[0] * len(layers),
            yaxis="y2",
            name=label(kind),
            mode="markers",
            marker={"symbol": style.MIXER_SYMBOLS[kind], "color": style.MUTED, "size": 7},
            legendrank=2000,
            hoverinfo="skip",
        )
    return figure


def add_curve(
    figure: Figure,
    name: str,
    values: Sequence[float],
    line: dict[str, str],
    band: Band | None = None,
) -> None:
    """The first two intervals in colour are bands, as are grey ones. The rest are whiskers."""
    name, layers = literal(name, 48), list(range(len(values)))
    if band:
        band = Band(band.low[: len(values)], band.high[: len(values)])
        _add_interval(figure, name, values, line["color"], band)
    figure.add_scatter(
        x=layers,
        y=list(values),
        name=name,
        legendgroup=name,
        mode="lines",
        line={"width": 2.2, **line},
        customdata=band and list(zip(band.low, band.high, strict=True)),
        hovertemplate="%{y:.3f}" + (" [%{customdata[0]:.3f}, %{customdata[1]:.3f}]" * bool(band)),
    )


def _add_interval(
    figure: Figure, name: str, values: Sequence[float], colour: str, band: Band
) -> None:
    layers, grey = list(range(len(values))), colour == style.MUTED
    earlier = sum(trace.meta == "interval" for trace in figure.data)
    shared = {"legendgroup": name, "showlegend": False, "hoverinfo": "skip"}
    shared["meta"] = "chance" if grey else "interval"
    if grey or earlier < _MOST_BANDS:
        figure.add_scatter(
            x=layers + layers[::-1],
            y=[*band.high, *reversed(band.low)],
            mode="lines",
            # Where two bands cross, each is still followed by its edge.
            line={"color": style.faded(colour, 0.55), "width": 0 if grey else 0.6},
            fill="toself",
            fillcolor=style.faded(colour, 0.08),
            **shared,
        )
    else:
        step = layer_ticks(max(len(values) - 1, 1))[1]
        marked = layers[(earlier - 1) % step :: step]  # each curve's at other layers
        estimates = [Estimate(values[n], band.low[n], band.high[n]) for n in marked]
        look = {"color": style.faded(colour, 0.7), "thickness": 1, "width": 2}
        figure.add_scatter(
            x=marked,
            y=[each.value for each in estimates],
            error_y=style.whiskers(estimates) | look,
            mode="markers",
            marker={"color": colour, "size": 4},
            **shared,
        )
    figure.data = (figure.data[-1], *figure.data[:-1])  # under every line


def add_level(figure: Figure, level: float, text: str = "") -> None:
    figure.add_shape(
        type="line",
        xref="paper",
        x0=0,
        x1=1,
        y0=level,
        y1=level,
        line={"color": style.MUTED, "width": 1, "dash": "3px,3px"},
        label={
            "text": text,
            "textposition": "start",
            "yanchor": "bottom",
            "font": {"size": 11, "color": style.MUTED},
        },
    )


def add_baselines(figure: Figure, baselines: Mapping[str, Estimate], depth: int) -> list[Row]:
    """A baseline has no layer, so each stands to the right of the last, with its interval."""
    step = depth / 28
    for place, (key, symbol) in enumerate(zip(baselines, cycle(_BASELINE_SYMBOLS)), 1):
        figure.add_scatter(
            x=[depth + (place + 0.5) * step],
            y=[baselines[key].value],
            error_y=style.whiskers([baselines[key]]),
            name=f"{literal(label(key))} {baselines[key].value:.2f}",
            mode="markers",
            marker={"symbol": symbol, "size": 9, "color": style.INK},
            hoverinfo="skip",
        )
    if baselines:
        end = depth + (len(baselines) + 1.4) * step
        figure.update_xaxes(range=[-step / 2, end])
        shade(figure, depth + 0.6 * step, end, "#f5f6f9")
        figure.add_annotation(
            text="baselines",
            x=end,
            xanchor="right",
            yref="paper",
            y=1,
            yanchor="bottom",
            showarrow=False,
            font={"size": 11, "color": style.MUTED},
        )
        figure.update_layout(margin_t=20, legend_y=1.07)
    return [{"series": key, **asdict(estimate)} for key, estimate in baselines.items()]


def shade(figure: Figure, start: float, end: float, colour: str) -> None:
    figure.add_shape(
        type="rect",
        x0=start,
        x1=end,
        yref="y domain",
        y0=0,
        y1=1,
        fillcolor=colour,
        line_width=0,
        layer="below",
    )


def fit_auc_axis(figure: Figure, rows: Iterable[Row]) -> None:
    """Up to 1 and down past chance, so that no small difference is blown up."""
    lowest = min([0.45, *(row["low" if "low" in row else "value"] for row in rows)])
    figure.update_layout(yaxis={"range": [lowest - 0.02, 1.02], "tickformat": ".1f", "dtick": 0.1})
    add_level(figure, 0.5)


def curve_rows(
    curves: Curves, mixers: Sequence[str], bands: Mapping[str, Band] | None = None
) -> list[Row]:
    return [
        {"series": key, "layer": layer, "mixer": mixer_of(mixers, layer), "value": value}
        | ({"low": bands[key].low[layer], "high": bands[key].high[layer]} if bands else {})
        for key, curve in curves.items()
        for layer, value in enumerate(curve)
    ]
