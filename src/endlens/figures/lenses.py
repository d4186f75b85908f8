"""What a lens reads in one prompt, and how well it reads in general."""

from typing import Any

import numpy as np

from endlens.figures import by_layer, findings, style, words
from endlens.figures.chart import Chart, Row
from endlens.results.readings import Inspection, LensQuality, LensView, ProbeReading

_CELL_WIDTH, _CELL_HEIGHT, _CELL_CHARACTERS = 76, 24, 10
_MEASURES = {
    "probability": "Probability of the top token",
    "kl": "KL from the last layer (nats)",
    "entropy": "Entropy (nats)",
}


def inspection_charts(seen: Inspection) -> list[Chart]:
    drawn = [*(_heat_map(seen, lens) for lens in seen.lenses), _chord(seen)]
    return [*drawn, _probe_scores(seen.probe)] if seen.probe else drawn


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

    names = _MEASURES | {"rank": f"Rank of {spelled(seen.followed, 20)}"}
    measured = [
        [
            {name: cells[layer][at] for name, cells in view.measures.items()}
            for at in range(len(tokens))
        ]
        for layer in layers
    ]
    figure = style.canvas("Prompt token", "Layer", height=150 + _CELL_HEIGHT * len(layers))
    # Columns are numbered, not named: a category axis would merge repeated tokens.
    figure.add_heatmap(
        x=positions,
        text=[[spelled(guess.token) for guess in row] for row in grid],
        texttemplate="%{text}",
        textfont={"size": 11, "color": style.INK},
        hovertext=[
            [
                f"after {spelled(token, 40)}<br>{spelled(guess.token, 40)} "
                f"({guess.probability:.1%})"
                + "".join(f"<br>{names[k]}: {v:,.{2 * (k != 'rank')}f}" for k, v in cell.items())
                for token, guess, cell in zip(tokens, row, cells, strict=True)
            ]
            for row, cells in zip(grid, measured, strict=True)
        ],
        hovertemplate="Layer %{y}, %{hovertext}<extra></extra>",
        xgap=2,
        ygap=2,
        colorscale=style.TINT_SCALE,
        **_colouring(seen, view, names),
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
        | cell
        for layer, row in enumerate(grid)
        for position, token, guess, cell in zip(
            positions, tokens, row, measured[layer], strict=True
        )
    ]
    answer = words.quoted(words.token(seen.answer))
    caption = (
        f"Through the {lens} lens, the answer {answer} is the top token at "
        f"the last position from layer {view.settles_at} of {len(mixers)}."
    )
    name, width = f"{lens.replace(' ', '_')}_lens", 110 + _CELL_WIDTH * len(tokens)
    return Chart(name, words.label(name), caption, figure, rows, least_width=width)


def _colouring(seen: Inspection, view: LensView, names: dict[str, str]) -> dict[str, Any]:
    """Darker is always nearer, or surer."""
    bar = style.colour_bar(names[seen.colour]) | {"x": 1, "xanchor": "right"}
    if seen.colour == "probability":
        chances = [[guess.probability for guess in row] for row in view.grid]
        return {"z": chances, "zmin": 0, "zmax": 1, "colorbar": bar | {"tickformat": ".0%"}}
    values = np.array(view.measures[seen.colour], dtype=float)
    if seen.colour == "rank":
        values = np.log10(values)
        bar |= {"tickvals": list(range(6)), "ticktext": ["1", "10", "100", "1k", "10k", "100k"]}
    # The first layers can lie so far off that all the others would look alike.
    highest = max(float(np.quantile(values, 0.9)), 1)
    return {"z": values.tolist(), "zmin": 0, "zmax": highest, "reversescale": True, "colorbar": bar}


def _probe_scores(read: ProbeReading) -> Chart:
    figure, places = style.canvas("", "The probe's score"), list(range(len(read.tokens)))
    classes = [findings.class_name(each) for each in read.classes[-len(read.scores) :]]
    lines, rows = style.lines(classes), list[Row]()
    for name, scores in zip(classes, read.scores, strict=True):
        by_layer.add_curve(figure, name, scores, lines[name])
        rows += [
            {"class": name, "token": token, "in_reply": at >= read.reply_start, "score": score}
            for at, token, score in zip(places, read.tokens, scores, strict=True)
        ]
    by_layer.add_level(figure, 0)
    by_layer.shade(figure, read.reply_start - 0.5, len(places) - 0.5, "#f5f6f9")
    ticks = [words.literal(words.token(token), _CELL_CHARACTERS) for token in read.tokens]
    figure.update_xaxes(tickvals=places, ticktext=ticks, tickangle=-60, tickfont_size=11)
    figure.update_layout(hovermode="x unified", showlegend=True)
    caption = (
        f"The probe of layer {read.layer}, at each token. The reply is shaded. A class was fitted "
        "to +1 and the rest to −1, at the last token of prompts: elsewhere, a score is only a hint."
    )
    return Chart("probe", "The probe", caption, figure, rows, least_width=60 + 14 * len(places))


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
