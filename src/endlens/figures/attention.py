"""Which tokens the last position read."""

from endlens.figures import by_layer, style, words
from endlens.figures.chart import Chart
from endlens.results.readings import Attention

_TITLE = "What the last position read"
_MOST_TOKENS = 48


def charts(read: Attention) -> list[Chart]:
    tokens, by_softmax = read.tokens, dict(zip(read.layers, read.weights, strict=True))
    if not by_softmax:
        caption = "No layer of this model gives softmax attention weights."
        figure = style.canvas(height=80).update_layout(xaxis_visible=False, yaxis_visible=False)
        figure.add_annotation(text=caption, showarrow=False)
        return [Chart("attention", _TITLE, caption, figure, [])]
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
        hoverongaps=False,
        zmin=0,
        xgap=2,
        ygap=2,
        colorscale=style.SHARE_SCALE,
        colorbar=style.colour_bar("Attention, mean over heads") | {"tickformat": ".0%"},
    )
    ticks = list(by_softmax) if gaps and len(by_softmax) <= 12 else by_layer.layer_ticks(layers[-1])
    figure.update_xaxes(tickvals=ticks, showline=False)
    figure.update_yaxes(
        tickvals=list(range(len(shown))), ticktext=names, autorange="reversed", showgrid=gaps
    )
    most = [f"{words.quoted(tokens[i].strip() or tokens[i])} ({means[i]:.0%})" for i in ranked[:2]]
    caption = (
        f"Over {words.count(len(by_softmax), 'softmax layer')}, the last position of "
        f"{words.quoted(read.prompt)} attends most to {', then '.join(most)}."
    )
    rows = [
        {"layer": layer, "position": position, "token": tokens[position], "weight": weight}
        for layer, weights in by_softmax.items()
        for position, weight in enumerate(weights)
    ]
    return [Chart("attention", _TITLE, caption, figure, rows)]
