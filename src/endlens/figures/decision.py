"""When a binary decision can be probed, is fixed, and can be read."""

from collections.abc import Callable, Sequence

from plotly.graph_objects import Figure

from endlens.figures import by_layer, style, words
from endlens.figures.chart import Chart, Row
from endlens.results.outcomes import DecisionGap
from endlens.stats import Band

_MAIN = ("probe", "logit_lens")

Label = Callable[[str], str]


def charts(
    found: DecisionGap, decision: str = "decision", label: Label = words.label
) -> list[Chart]:
    drawn = [_gap(found, decision, label), _controls(found, decision, label)]
    if found.flip_rate and found.flip_interval:
        drawn.append(_swaps(found, found.flip_rate, found.flip_interval, decision))
    return drawn


def _curves(
    found: DecisionGap, keys: Sequence[str], decision: str, label: Label
) -> tuple[Figure, list[Row]]:
    figure = by_layer.layer_canvas(found.mixers, f"{decision.capitalize()} AUC", height=400)
    lines = style.lines(found.auc, _MAIN) | {"shuffled": {"color": style.MUTED, "dash": "dot"}}
    for key in keys:
        band = found.auc_interval[key]
        by_layer.add_curve(figure, label(key), found.auc[key], lines[key], band)
    by_layer.add_level(figure, found.level)
    curves = {key: found.auc[key] for key in keys}
    return figure, by_layer.curve_rows(curves, found.mixers, found.auc_interval)


def _gap(found: DecisionGap, decision: str, label: Label) -> Chart:
    figure, rows = _curves(found, _MAIN, decision, label)
    by_layer.fit_auc_axis(figure, rows)
    recoverable, readable, gap = found.recoverable_layer, found.readable_layer, found.gap
    lines = style.lines(_MAIN)
    for key, layer in zip(_MAIN, (recoverable, readable), strict=True):
        if layer is not None:
            figure.add_scatter(
                x=[layer],
                y=[found.auc[key][layer]],
                mode="markers",
                marker={"size": 11, "color": lines[key]["color"], "line_color": "white"},
                marker_line_width=2,
                legendgroup=label(key),
                showlegend=False,
                hoverinfo="skip",
            )
    if gap and recoverable is not None and readable is not None:
        by_layer.shade(figure, recoverable, readable, "rgba(91,20,176,0.07)")
        figure.add_annotation(
            text=f"gap {words.layer(gap)}",
            x=(recoverable + readable) / 2,
            yref="y domain",
            y=0.02,
            yanchor="bottom",
            showarrow=False,
            font={"color": style.DEPTH_SCALE[-1][1]},
        )
    probe, lens = (_stays(found, key) for key in _MAIN)
    caption = f"A linear probe {probe}, and the logit lens {lens}"
    if gap is not None:
        spread = words.interval(found.gaps["logit_lens"], "d")
        caption += f": a gap of {words.count(gap, 'layer')} {spread}"
    return Chart(f"{decision}_gap", "The gap", f"{caption}.", figure, rows)


def _stays(found: DecisionGap, key: str) -> str:
    if (layer := found.layers[key].value) is None:
        return f"never stays at AUC {found.level:g} (at best {words.peak(found.auc[key])})"
    return f"stays at or above AUC {found.level:g} from layer {layer}"


def _controls(found: DecisionGap, decision: str, label: Label) -> Chart:
    figure, rows = _curves(found, list(found.auc), decision, label)
    rows += by_layer.add_baselines(figure, found.baselines, len(found.mixers))
    by_layer.fit_auc_axis(figure, rows)
    rivals = [f"{each.value:.2f} for {words.inline(k)}" for k, each in found.baselines.items()]
    if "shuffled" in found.auc:
        rivals.append(f"at most {max(found.auc['shuffled']):.2f} for shuffled labels")
    caption = f"The probe peaks at AUC {words.peak(found.auc['probe'])}"
    caption += f", against {words.listed(rivals)}." if rivals else "."
    return Chart(f"{decision}_controls", "Controls", caption, figure, rows)


def _swaps(found: DecisionGap, rates: list[float], band: Band, decision: str) -> Chart:
    level, patches = f"{found.level:.0%}", found.counts["patches"]
    figure = by_layer.layer_canvas(found.mixers, "Read-outs that flip", height=400)
    by_layer.add_curve(figure, "Flip rate", rates, {"color": style.GREEN}, band)
    by_layer.add_level(figure, found.level, level)
    figure.update_layout(yaxis={"range": [-0.02, 1.02], "tickformat": ".0%"})
    outcome = (
        f"never keeps flipping {level} of {patches} read-outs"
        if (layer := found.decided_layer) is None
        else f"flips at least {level} of {patches} read-outs from layer {layer}"
    )
    caption = f"Swapping the last token's state between prompts of opposite outcome {outcome}."
    rows = by_layer.curve_rows({"flip_rate": rates}, found.mixers, {"flip_rate": band})
    return Chart(f"{decision}_swaps", "Causal check", caption, figure, rows)
