"""Flights in three dimensions, and how closely related prompts fly."""

import numpy as np
from plotly.graph_objects import Figure

from endlens.figures import by_layer, style, words
from endlens.figures.chart import Chart, Row
from endlens.results.geometry import Closeness, Paths, Trajectories


def charts(paths: Trajectories) -> list[Chart]:
    shares = paths.variance_explained
    prompts = words.count(len(paths.prompts), "prompt")
    axes = [f"PC{index} ({share:.0%})" for index, share in enumerate(shares, 1)]
    caption = (
        f"These three directions hold {sum(shares):.0%} of the variance in the states of {prompts}."
    )
    drawn = [_projection(paths, paths.pca, "pca", axes, caption)]
    if paths.umap:
        caption = f"UMAP is not metric: it shows which states of the {prompts} are neighbours, "
        caption += "and its distances mean nothing."
        drawn.append(
            _projection(paths, paths.umap, "umap", ["UMAP 1", "UMAP 2", "UMAP 3"], caption)
        )
    return drawn


def closeness_charts(close: Closeness) -> list[Chart]:
    figure = by_layer.layer_canvas(close.mixers, "Distance between unit states", height=300)
    curves = {"within": close.within_by_layer, "between": close.between_by_layer}
    names = {"within": "Same relation", "between": "Different relations"}
    for side, line in style.lines(curves).items():
        by_layer.add_curve(figure, names[side], curves[side], line)
    figure.update_layout(yaxis_rangemode="tozero")
    caption = (
        f"In the full space, two prompts of one relation lie {words.estimate(close.ratio)} times "
        f"as far apart as two of different relations ({close.within.value:.2f} against "
        f"{close.between.value:.2f}, over {words.count(len(close.relations), 'relation')})."
    )
    rows = by_layer.curve_rows(curves, close.mixers)
    source = f"Means over pairs of prompts, from {words.count(len(close.relations), 'relation')}."
    return [Chart("closeness", "How far apart paths lie", caption, figure, rows, source=source)]


def _projection(
    paths: Trajectories, xyz: Paths, method: str, axes: list[str], caption: str
) -> Chart:
    mixers, figure, rows = paths.mixers, _space(axes, xyz, len(paths.mixers)), []
    layers, hybrid = list(range(len(mixers) + 1)), by_layer.is_hybrid(mixers)
    symbols = [style.MIXER_SYMBOLS[kind] if hybrid else "circle" for kind in mixers[:-1]]
    for index, (prompt, path) in enumerate(zip(paths.prompts, xyz, strict=True)):
        tokens = paths.top_tokens[index] if paths.top_tokens else [None] * len(layers)
        points = [
            {"prompt": prompt, "layer": layer, "mixer": by_layer.mixer_of(mixers, layer)}
            | dict(zip("xyz", point, strict=True), top_token=token)
            for layer, point, token in zip(layers, path, tokens, strict=True)
        ]
        figure.add_scatter3d(
            **{axis: [point[axis] for point in points] for axis in "xyz"},
            name=words.literal(prompt, 48),
            mode="lines+markers",
            line={"color": layers, "colorscale": style.DEPTH_SCALE, "width": 4},
            marker={
                "color": layers,
                "coloraxis": "coloraxis",
                "symbol": ["circle", *symbols, "diamond"],
                "size": [*[7 if hybrid else 5] * len(mixers), 12],
                "opacity": 1,
                "line": {"width": 0},
            },
            hovertext=list(map(_hover, points)),
            hoverinfo="text",
            showlegend=False,
        )
        rows += points
    for kind in dict.fromkeys(mixers if hybrid else ()):
        key = {"symbol": style.MIXER_SYMBOLS[kind], "color": style.MUTED, "size": 7}
        figure.add_scatter(x=[None], y=[None], mode="markers", marker=key, name=words.label(kind))
    source = f"{words.count(len(xyz), 'prompt')}, by {method.upper()}."
    return Chart(f"trajectories_{method}", method.upper(), caption, figure, rows, source=source)


def _hover(point: Row) -> str:
    lines = [words.clipped(point["prompt"], 40), f"Layer {point['layer']}"]
    if point["mixer"]:
        lines[1] += f", {words.inline(point['mixer'])}"
    if point["top_token"] is not None:
        lines.append(f"Logit lens: {words.quoted(point['top_token'])}")
    return "<br>".join(map(words.literal, lines))


def _space(axes: list[str], xyz: Paths, depth: int) -> Figure:
    wall = {
        "showbackground": True,
        "backgroundcolor": "#f8f9fb",
        "gridcolor": "#dfe2e9",
        "zeroline": False,
        "showspikes": False,
        "showticklabels": False,
    }
    font = {"size": 12, "color": style.MUTED}
    lows, highs = np.min(xyz, axis=(0, 1)), np.max(xyz, axis=(0, 1))
    room = np.where(highs > lows, 0.05 * (highs - lows), 1)
    # Fixed, so that the box stays as it is when paths are hidden.
    ranges = np.column_stack([lows - room, highs + room]).tolist()
    scene = {
        f"{axis}axis": wall | {"title": {"text": title, "font": font}, "range": ends}
        for axis, title, ends in zip("xyz", axes, ranges, strict=True)
    }
    camera = {"eye": {"x": 0.95, "y": -1.8, "z": 0.8}, "center": {"x": 0, "y": 0, "z": -0.12}}
    return style.canvas(height=470).update_layout(
        scene=scene | {"aspectmode": "cube", "camera": camera},
        xaxis_visible=False,
        yaxis_visible=False,
        margin={"l": 0, "r": 0, "t": 0, "b": 0},
        coloraxis={
            "colorscale": style.DEPTH_SCALE,
            "colorbar": style.colour_bar("Layer (◆ endpoint)")
            | {"tickvals": by_layer.layer_ticks(depth)},
        },
    )
