"""The way to the endpoint, step by step."""

from dataclasses import asdict
from itertools import pairwise

from endlens.figures import style, words
from endlens.figures.by_layer import is_hybrid, layer_ticks
from endlens.figures.chart import INTERVALS, Chart, Row
from endlens.results.geometry import Chords

_COLOURS = {"softmax": style.BLUE, "recurrent": style.SKY, "mlp": style.ORANGE}


def charts(chords: Chords) -> list[Chart]:
    kinds = [kind for mixer in chords.mixers for kind in (mixer, "mlp")]
    moves = zip(kinds, pairwise(chords.left), strict=True)
    steps = [
        {"layer": index // 2 + 1, "sublayer": kind, "before": before, "after": after}
        for index, (kind, (before, after)) in enumerate(moves)
    ]
    source = f"Means over {words.count(chords.prompts, 'prompt')}."
    drawn = [_staircase("staircase", "Distance to the answer", steps, source)]
    if len(steps) > 2:  # the last block's step can dwarf the others
        drawn.append(_staircase("staircase_early", "Before the last block", steps[:-2], source))
    return [*drawn, _per_unit(chords, f"{source} {INTERVALS}")]


def _staircase(name: str, title: str, steps: list[Row], source: str) -> Chart:
    figure, depth = style.canvas("Layer", "Distance left to the endpoint"), steps[-1]["layer"]
    figure.update_xaxes(tickvals=layer_ticks(depth)[1:], range=[0.3, depth + 0.7])

    def place(step: Row) -> float:
        return float(step["layer"] + (0.25 if step["sublayer"] == "mlp" else -0.25))

    for kind, colour in _COLOURS.items():
        if mine := [step for step in steps if step["sublayer"] == kind]:
            figure.add_bar(
                x=list(map(place, mine)),
                base=[step["before"] for step in mine],
                y=[step["after"] - step["before"] for step in mine],
                width=0.4,
                name=words.label(kind),
                marker={"color": colour, "line": {"color": colour, "width": 1.5}},
                hovertext=[
                    f"{words.label(kind)}, layer {step['layer']}<br>"
                    f"{step['before']:,.2f} → {step['after']:,.2f}"
                    for step in mine
                ],
                hoverinfo="text",
            )
    figure.add_scatter(
        x=[x for step in steps for x in (place(step) + 0.2, place(step) + 0.3, None)][:-3],
        y=[y for step in steps for y in (step["after"], step["after"], None)][:-3],
        mode="lines",
        line={"color": style.RULE, "width": 1},
        showlegend=False,
        hoverinfo="skip",
    )
    figure.update_layout(barmode="overlay", hovermode="x")
    heights = [step[end] for step in steps for end in ("before", "after")]
    room = (max(heights) - min(heights)) * 0.04
    figure.update_yaxes(range=[min(heights) - room, max(heights) + room])
    mixers, mlps = (sum(s["before"] - s["after"] for s in steps[i::2]) for i in (0, 1))
    caption = (
        f"Layer 0 lies {steps[0]['before']:,.1f} from the endpoint on average, and by layer "
        f"{depth} the mixers {_effect(mixers)} and the MLPs {_effect(mlps)}."
    )
    return Chart(name, title, caption, figure, steps, source=source)


def _effect(progress: float) -> str:
    return f"{'close' if progress >= 0 else 'add'} {abs(progress):,.1f}"


def _per_unit(chords: Chords, source: str) -> Chart:
    orderings = chords.orderings
    figure = style.canvas("Progress per unit of step length", height=70 + 56 * len(orderings))
    for side, estimates, colour, symbol, shift in (
        ("mixer", [each.mixer for each in orderings.values()], style.BLUE, "square", 0.07),
        ("mlp", [each.mlp for each in orderings.values()], style.ORANGE, "circle", -0.07),
    ):
        figure.add_scatter(
            x=[each.value for each in estimates],
            y=[shift - row for row in range(len(estimates))],
            error_x=style.whiskers(estimates),
            name=words.label(side),
            mode="markers",
            marker={"color": colour, "symbol": symbol, "size": 10},
            hovertext=[words.estimate(each, ".3f") for each in estimates],
            hoverinfo="name+text",
        )
    style.name_rows(figure, list(map(words.label, orderings)), above=0.38)
    figure.update_layout(xaxis_rangemode="tozero", margin_b=54)
    figure.update_yaxes(range=[0.6 - len(orderings), 0.6])
    rows = [
        {"averaging": key, "sublayer": side, **estimate}
        for key, ordering in orderings.items()
        for side, estimate in asdict(ordering).items()
    ]
    if is_hybrid(chords.mixers):
        by_mixer = chords.per_unit_by_mixer.items()
        rows += [{"averaging": "pooled", "sublayer": k, **asdict(each)} for k, each in by_mixer]
    ahead = sum(ordering.difference.low > 0 for ordering in orderings.values())
    behind = sum(ordering.difference.high < 0 for ordering in orderings.values())
    caption = (
        f"Of {len(orderings)} ways to average over {words.count(chords.prompts, 'prompt')}, the "
        f"mixers are clearly ahead in {ahead} and the MLPs in {behind}."
    )
    title = "Progress per unit of movement"
    return Chart("progress_per_unit", title, caption, figure, rows, source=source)
