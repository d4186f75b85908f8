"""Patching maps, and the response to steps along a direction."""

from endlens.figures import by_layer, style, words
from endlens.figures.chart import INTERVALS, Chart, Row
from endlens.figures.doubts import write_above
from endlens.results.causes import DirectionResponse, PatchingMap
from endlens.stats import Estimate

_SITES = {"stream": "state", "mixer": "mixer's output", "mlp": "MLP's output"}
_SIGNED = [[0, style.VERMILION], [0.5, "#fafafa"], [1, style.BLUE]]
_COLUMN_WIDTH = 22


def patching_charts(found: PatchingMap) -> list[Chart]:
    return [_map(found, site) for site in found.effect]


def _map(found: PatchingMap, site: str) -> Chart:
    first = max(found.pairs, key=lambda pair: len(pair.source))
    names = [
        words.token(given) if given == own else f"{words.token(own)} → {words.token(given)}"
        for given, own in zip(first.source, first.target, strict=True)
    ]
    layers = list(range(site != "stream", len(found.mixers) + 1))
    effect = [found.effect[site][layer] for layer in layers]
    rows: list[Row] = []
    for layer, cells in zip(layers, effect, strict=True):
        band = found.effect_interval[site][layer] if found.effect_interval else None
        for column, value in enumerate(cells):
            place = {"layer": layer, "position": found.positions[column], "token": names[column]}
            ends = {"low": band.low[column], "high": band.high[column]} if band else {}
            rows.append(place | {"value": value} | ends)
    best = max(rows, key=lambda row: abs(row["value"]))
    figure, reach = style.canvas("", "Layer", height=460), max(abs(best["value"]), 0.1)
    figure.add_heatmap(
        x=found.positions,
        y=layers,
        z=effect,
        hovertemplate="Layer %{y}, %{x}: %{z:.2f}<extra></extra>",
        zmin=-reach,
        zmax=reach,
        colorscale=_SIGNED,
        colorbar=style.colour_bar("Share of the way to the source's answer"),
    )
    ticks = [words.literal(name, 24) for name in names]
    figure.update_xaxes(tickvals=found.positions, ticktext=ticks, side="top", tickangle=-45)
    figure.update_yaxes(tickvals=by_layer.layer_ticks(len(found.mixers)), showgrid=False)
    write_above(figure, found.notes)
    caption = (
        f"Putting the source's {_SITES[site]} into the target has most effect at layer "
        f"{best['layer']}, on {words.quoted(best['token'])}: {words.number(best['value'])}."
    )
    return Chart(
        f"patching_{site}",
        words.label(site),
        caption,
        figure,
        rows,
        least_width=60 + _COLUMN_WIDTH * len(names),
        source=f"{words.count(len(found.pairs), 'pair')}, patching the {_SITES[site]}.",
    )


def response_charts(found: DirectionResponse) -> list[Chart]:
    toward, band = words.quoted(str(found.toward)), found.along_probe_interval
    figure = style.canvas(
        "Step, in the probe's score", words.literal(f"Change in log-odds of {toward}")
    )
    rows: list[Row] = [
        {"series": "probe", "step": step, "value": found.along_probe[place]}
        | ({"low": band.low[place], "high": band.high[place]} if band else {})
        for place, step in enumerate(found.steps)
    ]
    for number, curve in enumerate(found.along_random):
        figure.add_scatter(
            x=found.steps,
            y=curve,
            name="Random directions",
            legendgroup="random",
            showlegend=not number,
            mode="lines",
            line={"color": style.faded(style.MUTED, 0.5), "width": 1},
        )
        rows += [
            {"series": f"random {number + 1}", "step": step, "value": value}
            for step, value in zip(found.steps, curve, strict=True)
        ]
    figure.add_scatter(
        x=found.steps,
        y=found.along_probe,
        error_y=band and style.whiskers([*map(Estimate, found.along_probe, band.low, band.high)]),
        name="The probe's direction",
        mode="lines+markers",
        line={"color": style.BLUE, "width": 2.2},
        marker={"color": style.BLUE},
    )
    slope = found.slope_interval
    change = words.estimate(slope, "+.2g") if slope else words.number(found.slope, "+.2g")
    caption = (
        f"At layer {found.layer}, a step of 1 along the probe's direction changes the log-odds of "
        f"{toward} by {change}. Random steps as long change them by "
        f"at most {max(map(abs, found.random_slopes)):.2g}. Such a step is "
        f"{found.step_share:.1%} of a state's length."
    )
    source = f"{words.count(found.prompts, 'prompt')}. {INTERVALS * bool(band)}".strip()
    return [Chart("response", "Steps along a direction", caption, figure, rows, source=source)]
