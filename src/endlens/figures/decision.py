"""When a decision can be probed, is fixed, and can be read."""

from collections.abc import Callable, Sequence

from plotly.graph_objects import Figure

from endlens.figures import by_layer, findings, style, words
from endlens.figures.chart import INTERVALS, Chart, Row
from endlens.figures.doubts import write_above
from endlens.results.outcomes import DecisionGap
from endlens.stats import Band

_MAIN = ("probe", "logit_lens")
_HEIGHT = 400
_MOST_CLASSES_DRAWN = 7

Label = Callable[[str], str]


def charts(
    found: DecisionGap, decision: str = "decision", label: Label = words.label
) -> list[Chart]:
    drawn = [_gap(found, decision, label), _controls(found, decision, label)]
    if found.flip_rate and found.flip_interval:
        drawn.append(_swaps(found, found.flip_rate, found.flip_interval, decision))
    if len(found.by_class) > 2:
        drawn.append(_classes(found, decision))
    for chart in drawn:
        write_above(chart.figure, found.notes)
    return drawn


def _source(found: DecisionGap) -> str:
    pooled = f", {len(found.classes)} classes" * (len(found.classes) > 2)
    return f"{words.count(found.prompts, 'prompt')}{pooled}. {INTERVALS}"


def _curves(
    found: DecisionGap, keys: Sequence[str], decision: str, label: Label
) -> tuple[Figure, list[Row]]:
    figure = by_layer.layer_canvas(found.mixers, f"{decision.capitalize()} AUC", _HEIGHT)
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
    for key, name, layer in zip(
        _MAIN, ("Recoverable", "Readable"), (recoverable, readable), strict=True
    ):
        if layer is not None:
            figure.add_scatter(
                x=[layer],
                y=[found.auc[key][layer]],
                name=f"{name} {findings.layer(found.layers[key])}",
                mode="markers",
                marker={"size": 11, "color": lines[key]["color"], "line_color": "white"},
                marker_line_width=2,
                hoverinfo="skip",
            )
    if (decided := found.decided_layer) is not None:
        figure.add_scatter(
            x=[decided] * 2,
            y=figure.layout.yaxis.range,
            name=f"Decided {findings.layer(found.layers['decided'])}",
            mode="lines",
            line={"color": style.GREEN, "width": 1.5, "dash": "dash"},
            hoverinfo="skip",
        )
    if gap is not None and recoverable is not None and readable is not None:
        if gap:
            by_layer.shade(figure, recoverable, readable, "rgba(91,20,176,0.07)")
        middle = (recoverable + readable) / 2
        share = middle / len(found.mixers)
        figure.add_annotation(
            text=f"gap {findings.layer(found.gaps['logit_lens'])}",
            x=middle,
            xanchor="left" if share < 0.15 else "right" if share > 0.85 else "center",
            yref="y domain",
            y=0.02,
            yanchor="bottom",
            showarrow=False,
            bgcolor="rgba(255,255,255,0.75)",
            font={"color": style.DEPTH_SCALE[-1][1]},
        )
    probe, lens = (_stays(found, key) for key in _MAIN)
    caption = f"A linear probe {probe}, and the logit lens {lens}"
    if gap is not None:
        spread = words.interval(found.gaps["logit_lens"], "d")
        caption += f": a gap of {words.count(gap, 'layer')} {spread}"
    if lead := found.mean_difference.get("logit_lens"):
        caption += f". Over all layers, probe minus lens averages {words.estimate(lead, '+.3f')}"
    caption = " ".join([*map(findings.headline, found.notes), f"{caption}."])
    return Chart(f"{decision}_gap", "The gap", caption, figure, rows, source=_source(found))


def _stays(found: DecisionGap, key: str) -> str:
    if (layer := found.layers[key].value) is not None:
        return f"stays at or above AUC {found.level:g} from layer {layer}"
    if found.auc[key][-1] >= found.level:
        return f"ends at AUC {found.auc[key][-1]:.2f} with no grounds for a layer"
    return f"never stays at AUC {found.level:g} (at best {words.peak(found.auc[key])})"


def _controls(found: DecisionGap, decision: str, label: Label) -> Chart:
    figure, rows = _curves(found, list(found.auc), decision, label)
    rows += by_layer.add_baselines(figure, found.baselines, len(found.mixers))
    by_layer.fit_auc_axis(figure, rows)
    rivals = [f"{each.value:.2f} for {words.inline(k)}" for k, each in found.baselines.items()]
    if "shuffled" in found.auc:
        rivals.append(f"up to {max(found.auc_interval['shuffled'].high):.2f} for shuffled labels")
    caption = f"The probe peaks at AUC {words.peak(found.auc['probe'])}"
    caption += f", against {words.listed(rivals)}." if rivals else "."
    return Chart(f"{decision}_controls", "Controls", caption, figure, rows, source=_source(found))


def _swaps(found: DecisionGap, rates: list[float], band: Band, decision: str) -> Chart:
    level, patches = f"{found.level:.0%}", found.counts["patches"]
    figure = by_layer.layer_canvas(found.mixers, "Read-outs that flip", _HEIGHT)
    by_layer.add_curve(figure, "Flip rate", rates, {"color": style.GREEN}, band)
    by_layer.add_level(figure, found.level, level)
    figure.update_layout(yaxis={"range": [-0.02, 1.02], "tickformat": ".0%"})
    outcome = (
        f"never keeps flipping {level} of {patches} read-outs"
        if found.decided_layer is None
        else f"flips at least {level} of {patches} read-outs from layer "
        + findings.layer(found.layers["decided"])
    )
    caption = f"Swapping the last token's state between prompts of different classes {outcome}."
    rows = by_layer.curve_rows({"flip_rate": rates}, found.mixers, {"flip_rate": band})
    source = f"{patches} swaps among {_source(found)}"
    return Chart(f"{decision}_swaps", "Causal check", caption, figure, rows, source=source)


def _classes(found: DecisionGap, decision: str) -> Chart:
    figure = by_layer.layer_canvas(found.mixers, "AUC of a class against the rest", _HEIGHT)
    classes = dict(zip(map(findings.class_name, found.classes), found.by_class, strict=True))
    largest = sorted(classes, key=lambda name: -classes[name].prompts)[:_MOST_CLASSES_DRAWN]
    lines, rows = style.lines(name for name in classes if name in largest), list[Row]()
    for name, each in classes.items():
        for key, dash in zip(_MAIN, ("solid", "dot"), strict=True) if name in lines else ():
            title = f"{words.clipped(name, 24)} ({each.prompts:,})"
            by_layer.add_curve(figure, title, each.auc[key], lines[name] | {"dash": dash})
            figure.data[-1].showlegend = key == "probe"
        own = by_layer.curve_rows(each.auc, found.mixers, each.auc_interval)
        rows += [{"class": name, **row} for row in own]
    by_layer.add_level(figure, found.level)
    by_layer.fit_auc_axis(figure, [{"value": row["value"]} for row in rows])
    ends = [each.auc["probe"][-1] for each in found.by_class]
    caption = f"By class, the probe ends between AUC {min(ends):.2f} and {max(ends):.2f}."
    caption += f" The {len(lines)} largest classes are drawn." * (len(lines) < len(classes))
    source = f"{words.count(found.prompts, 'prompt')}. Solid: linear probe. Dotted: logit lens."
    return Chart(f"{decision}_classes", "By class", caption, figure, rows, source=source)
