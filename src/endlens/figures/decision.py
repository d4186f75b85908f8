"""When a binary decision can be probed, is fixed, and can be read."""

from collections.abc import Callable, Sequence

from plotly.graph_objects import Figure

from endlens.figures import by_layer, style, words
from endlens.figures.chart import Chart, Data, Row

_MAIN = ("probe", "logit_lens")

Label = Callable[[str], str]


def charts(data: Data, decision: str = "decision", label: Label = words.label) -> list[Chart]:
    drawn = [_gap(data, decision, label), _controls(data, decision, label)]
    return drawn + ([_swaps(data, decision)] if data["flip_rate"] else [])


def _curves(
    data: Data, keys: Sequence[str], decision: str, label: Label
) -> tuple[Figure, list[Row]]:
    figure = by_layer.layer_canvas(data["mixers"], f"{decision.capitalize()} AUC", height=400)
    lines = style.lines(data["auc"], _MAIN) | {"shuffled": {"color": style.MUTED, "dash": "dot"}}
    for key in keys:
        band = data["auc_interval"][key]
        by_layer.add_curve(figure, label(key), data["auc"][key], lines[key], band)
    by_layer.add_level(figure, data["level"])
    curves = {key: data["auc"][key] for key in keys}
    return figure, by_layer.curve_rows(curves, data["mixers"], data["auc_interval"])


def _gap(data: Data, decision: str, label: Label) -> Chart:
    figure, rows = _curves(data, _MAIN, decision, label)
    by_layer.fit_auc_axis(figure, rows)
    recoverable, readable, gap = data["recoverable_layer"], data["readable_layer"], data["gap"]
    lines = style.lines(_MAIN)
    for key, layer in zip(_MAIN, (recoverable, readable), strict=True):
        if layer is not None:
            figure.add_scatter(
                x=[layer],
                y=[data["auc"][key][layer]],
                mode="markers",
                marker={"size": 11, "color": lines[key]["color"], "line_color": "white"},
                marker_line_width=2,
                legendgroup=label(key),
                showlegend=False,
                hoverinfo="skip",
            )
    if gap:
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
    caption = (
        f"A linear probe {_stays(data, 'probe')}, and the logit lens {_stays(data, 'logit_lens')}"
    )
    if gap is not None:
        spread = words.interval(data["gaps"]["logit_lens"], "d")
        caption += f": a gap of {words.count(gap, 'layer')} {spread}"
    return Chart(f"{decision}_gap", "The gap", f"{caption}.", figure, rows)


def _stays(data: Data, key: str) -> str:
    if (layer := data["layers"][key]["value"]) is None:
        return f"never stays at AUC {data['level']:g} (at best {words.peak(data['auc'][key])})"
    return f"stays at or above AUC {data['level']:g} from layer {layer}"


def _controls(data: Data, decision: str, label: Label) -> Chart:
    figure, rows = _curves(data, list(data["auc"]), decision, label)
    rows += by_layer.add_baselines(figure, data["baselines"], len(data["mixers"]))
    by_layer.fit_auc_axis(figure, rows)
    rivals = [f"{each['value']:.2f} for {words.inline(k)}" for k, each in data["baselines"].items()]
    if "shuffled" in data["auc"]:
        rivals.append(f"at most {max(data['auc']['shuffled']):.2f} for shuffled labels")
    caption = f"The probe peaks at AUC {words.peak(data['auc']['probe'])}"
    caption += f", against {words.listed(rivals)}." if rivals else "."
    return Chart(f"{decision}_controls", "Controls", caption, figure, rows)


def _swaps(data: Data, decision: str) -> Chart:
    rates, band, level = data["flip_rate"], data["flip_interval"], f"{data['level']:.0%}"
    figure = by_layer.layer_canvas(data["mixers"], "Read-outs that flip", height=400)
    by_layer.add_curve(figure, "Flip rate", rates, {"color": style.GREEN}, band)
    by_layer.add_level(figure, data["level"], level)
    figure.update_layout(yaxis={"range": [-0.02, 1.02], "tickformat": ".0%"})
    layer = data["decided_layer"]
    outcome = (
        f"never keeps flipping {level} of {data['counts']['patches']} read-outs"
        if layer is None
        else f"flips at least {level} of {data['counts']['patches']} read-outs from layer {layer}"
    )
    caption = f"Swapping the last token's state between prompts of opposite outcome {outcome}."
    rows = by_layer.curve_rows({"flip_rate": rates}, data["mixers"], {"flip_rate": band})
    return Chart(f"{decision}_swaps", "Causal check", caption, figure, rows)
