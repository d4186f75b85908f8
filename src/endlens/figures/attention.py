"""Which tokens each position read."""

import numpy as np

from endlens.figures import by_layer, style, words
from endlens.figures.chart import Chart
from endlens.results.readings import Attention
from endlens.stats import Array

_TITLE = "What the last position read"
_MOST_TOKENS, _MOST_LABELLED = 48, 8
_CELLS = {
    "hoverongaps": False,
    "zmin": 0,
    "xgap": 2,
    "ygap": 2,
    "colorscale": style.SHARE_SCALE,
    "colorbar": style.colour_bar("Attention, mean over heads") | {"tickformat": ".0%"},
}


def charts(read: Attention) -> list[Chart]:
    if not read.layers:
        caption = "No layer of this model gives softmax attention weights."
        figure = style.canvas(height=80).update_layout(xaxis_visible=False, yaxis_visible=False)
        figure.add_annotation(text=caption, showarrow=False)
        return [Chart("attention", _TITLE, caption, figure, [])]
    if read.matrices is None:
        return [_last_row(read)]
    matrices = np.array(read.matrices)
    # Early layers read everything alike, and the first token draws heads with nothing to fetch.
    later = range(len(read.layers) // 2, len(read.layers))
    most = max(later, key=lambda index: sum(read.weights[index][1:-1]))
    layer, last = read.layers[most], _quoted(read.tokens[-1])
    return [
        _last_row(read),
        _matrix(
            read,
            matrices[most],
            "attention_matrix",
            f"Attention at layer {layer}",
            f"Of the later half of the softmax layers, this is where {last} reads most from the "
            "tokens between the first and itself.",
        ),
        _matrix(
            read,
            matrices.mean(axis=0),
            "attention_mean",
            "Attention over all layers",
            f"The mean of {words.count(len(read.layers), 'softmax layer')}.",
        ),
    ]


def _quoted(token: str) -> str:
    return words.quoted(token.strip() or token)


def _source(read: Attention) -> str:
    return f"On the prompt {words.quoted(read.prompt)}."


def _matrix(read: Attention, weights: Array, name: str, title: str, caption: str) -> Chart:
    size = len(weights)
    tokens, start = read.tokens[-size:], len(read.tokens) - size
    names = [words.literal(words.token(token), 14) for token in tokens]
    among = f", of the last {size}" * bool(start)
    figure = style.canvas(
        f"Token that is read{among}", "Token that reads", 190 + max(18 * size, 200)
    )
    figure.add_heatmap(
        # No token can read a later one.
        z=[[*row[: i + 1], *[None] * (size - i - 1)] for i, row in enumerate(weights.tolist())],
        text=[
            [
                f"{weight:.0%}" if j <= i and size <= _MOST_LABELLED else ""
                for j, weight in enumerate(row)
            ]
            for i, row in enumerate(weights)
        ],
        texttemplate="%{text}",
        textfont={"size": 12},
        hovertext=[[f"{query} reads {key}" for key in names] for query in names],
        hovertemplate="%{hovertext}: %{z:.1%}<extra></extra>",
        zmax=1,
        **_CELLS,
    )
    ticks = {"tickvals": list(range(size)), "ticktext": names, "showgrid": False}
    figure.update_xaxes(**ticks, showline=False, ticks="")
    figure.update_yaxes(**ticks, autorange="reversed")
    rows = [
        {"position": start + i, "token": tokens[i]}
        | {"read_position": start + j, "read_token": tokens[j], "weight": float(weights[i, j])}
        for i in range(size)
        for j in range(i + 1)
    ]
    return Chart(name, title, caption, figure, rows, source=f"{title}. {_source(read)}")


def _last_row(read: Attention) -> Chart:
    tokens, by_softmax = read.tokens, dict(zip(read.layers, read.weights, strict=True))
    means = [sum(column) / len(by_softmax) for column in zip(*read.weights, strict=True)]
    ranked = sorted(range(len(tokens)), key=lambda position: -means[position])
    shown = sorted(ranked[:_MOST_TOKENS])
    layers = list(range(1, max(by_softmax) + 1))
    gaps = len(by_softmax) < len(layers)
    grid = [[by_softmax[n][i] if n in by_softmax else None for n in layers] for i in shown]
    names = [words.literal(words.token(tokens[i]), 14) for i in shown]
    x_title = "Layer (blank: no softmax mixer)" if gaps else "Layer"
    y_title = "Token" if len(shown) == len(tokens) else f"The {len(shown)} most read tokens"
    figure = style.canvas(x_title, y_title, height=150 + max(18 * len(shown), 150))
    # Rows are numbered, not named: a category axis would merge repeated tokens.
    figure.add_heatmap(
        x=layers,
        z=grid,
        hovertext=[[name] * len(layers) for name in names],
        hovertemplate="Layer %{x}: %{z:.1%} on %{hovertext}<extra></extra>",
        **_CELLS,
    )
    ticks = list(by_softmax) if gaps and len(by_softmax) <= 12 else by_layer.layer_ticks(layers[-1])
    figure.update_xaxes(tickvals=ticks, showline=False)
    figure.update_yaxes(
        tickvals=list(range(len(shown))), ticktext=names, autorange="reversed", showgrid=gaps
    )
    most = [f"{_quoted(tokens[i])} ({means[i]:.0%})" for i in ranked[:2]]
    caption = (
        f"Over {words.count(len(by_softmax), 'softmax layer')}, the last position of "
        f"{words.quoted(read.prompt)} attends most to {', then '.join(most)}."
    )
    rows = [
        {"layer": layer, "position": position, "token": tokens[position], "weight": weight}
        for layer, weights in by_softmax.items()
        for position, weight in enumerate(weights)
    ]
    return Chart("attention", _TITLE, caption, figure, rows, source=_source(read))
