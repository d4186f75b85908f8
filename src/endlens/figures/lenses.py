"""What a lens reads in one prompt, and how well it reads in general."""

from endlens.figures import by_layer, style, words
from endlens.figures.chart import Chart
from endlens.results.readings import Inspection, LensQuality

_CELL_WIDTH, _CELL_HEIGHT, _CELL_CHARACTERS = 76, 24, 10


def inspection_charts(seen: Inspection) -> list[Chart]:
    return [*(_heat_map(seen, lens) for lens in seen.lenses), _chord(seen)]


def quality_charts(quality: LensQuality) -> list[Chart]:
    drawn, lens, middle = [], quality.lens, len(quality.mixers) // 2
    for key, curve, title, unit in (
        ("kl", quality.kl, "KL from the final distribution", " (nats)"),
        ("top1", quality.top1, "Agreement on the top token", ""),
        ("endpoint_error", quality.endpoint_error, "Relative endpoint error", ""),
    ):
        figure = by_layer.layer_canvas(quality.mixers, title + unit)
        by_layer.add_curve(figure, words.label(f"{lens}_lens"), curve, {"color": style.BLUE})
        figure.update_layout(yaxis_rangemode="tozero")
        caption = (
            f"{title}{unit} is {curve[0]:.2f} at layer 0 and {curve[middle]:.2f} at layer "
            f"{middle}, for the {lens} lens on {quality.positions:,} positions."
        )
        rows = by_layer.curve_rows({key: curve}, quality.mixers)
        drawn.append(Chart(f"lens_{key}", title, caption, figure, rows))
    return drawn


def _heat_map(seen: Inspection, lens: str) -> Chart:
    view, tokens, mixers = seen.lenses[lens], seen.tokens, seen.mixers
    grid, layers = view.grid, list(range(len(mixers) + 1))
    start = seen.prompt_tokens - len(tokens)
    positions = list(range(start, start + len(tokens)))

    def spelled(token: str, longest: int = _CELL_CHARACTERS) -> str:
        return words.literal(words.token(token), longest)

    figure = style.canvas("Prompt token", "Layer", height=150 + _CELL_HEIGHT * len(layers))
    # Columns are numbered, not named: a category axis would merge repeated tokens.
    figure.add_heatmap(
        x=positions,
        z=[[guess.probability for guess in row] for row in grid],
        text=[[spelled(guess.token) for guess in row] for row in grid],
        texttemplate="%{text}",
        textfont={"size": 11, "color": style.INK},
        hovertext=[
            [
                f"after {spelled(token, 40)}<br>{spelled(guess.token, 40)}"
                for token, guess in zip(tokens, row, strict=True)
            ]
            for row in grid
        ],
        hovertemplate="Layer %{y}, %{hovertext} (%{z:.1%})<extra></extra>",
        zmin=0,
        zmax=1,
        xgap=2,
        ygap=2,
        colorscale=style.TINT_SCALE,
        colorbar=style.colour_bar("Probability of the top token")
        | {"tickformat": ".0%", "x": 1, "xanchor": "right"},
    )
    figure.update_xaxes(
        tickvals=positions,
        ticktext=list(map(spelled, tokens)),
        tickangle=0,
        tickfont={"size": 11, "color": style.INK, "weight": 700},
        side="top",
        ticks="",
        showline=False,
    )
    kinds = [by_layer.mixer_of(mixers, layer) * by_layer.is_hybrid(mixers) for layer in layers]
    # On the right, because a narrow screen opens on the last token.
    figure.update_yaxes(
        tickvals=layers,
        ticktext=[f"{layer} {kind}".strip() for layer, kind in enumerate(kinds)],
        autorange="reversed",
        side="right",
        showgrid=False,
    )
    rows = [
        {"layer": layer, "mixer": by_layer.mixer_of(mixers, layer), "position": position}
        | {"token": token, "top_token": guess.token, "probability": guess.probability}
        for layer, row in enumerate(grid)
        for position, token, guess in zip(positions, tokens, row, strict=True)
    ]
    answer = words.quoted(words.token(seen.answer))
    caption = (
        f"Through the {lens} lens, the answer {answer} is the top token at "
        f"the last position from layer {view.settles_at} of {len(mixers)}."
    )
    name, width = f"{lens.replace(' ', '_')}_lens", 110 + _CELL_WIDTH * len(tokens)
    return Chart(name, words.label(name), caption, figure, rows, least_width=width)


def _chord(seen: Inspection) -> Chart:
    chord = seen.chord
    figure = by_layer.layer_canvas(seen.mixers, "Distance left to the endpoint", height=300)
    by_layer.add_curve(figure, "Last position", chord, {"color": style.BLUE})
    figure.update_layout(yaxis_rangemode="tozero")
    halfway = next(layer for layer, left in enumerate(chord) if left <= chord[0] / 2)
    caption = (
        f"The last position starts {chord[0]:,.1f} from its endpoint, and first comes within half "
        f"of that at layer {halfway}."
    )
    rows = by_layer.curve_rows({"chord": chord}, seen.mixers)
    return Chart("chord", "Distance to the answer", caption, figure, rows)
