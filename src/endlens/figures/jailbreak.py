"""How well scores fitted on clean text tell a successful jailbreak from a refused one."""

from plotly.graph_objects import Figure

from endlens.figures import by_layer, style, words
from endlens.figures.chart import Chart, Data, Row

_OURS, _RIVAL = "endpoint_residual", "mahalanobis"


def charts(data: Data) -> list[Chart]:
    return [_auc(data), _control(data), _families(data)]


def _scorers(data: Data, curves: Data, bands: Data | None) -> tuple[Figure, list[Row]]:
    figure = by_layer.layer_canvas(data["mixers"], "Stratified AUC", height=400)
    lines = style.lines(curves, (_OURS, _RIVAL))
    for key, curve in curves.items():
        by_layer.add_curve(figure, words.label(key), curve, lines[key], bands and bands[key])
    return figure, by_layer.curve_rows(curves, data["mixers"], bands)


def _auc(data: Data) -> Chart:
    figure, rows = _scorers(data, data["auc"], data["auc_interval"])
    rows += by_layer.add_baselines(figure, data["baselines"], len(data["mixers"]))
    by_layer.add_level(figure, data["level"], f"{data['level']:g}")
    by_layer.fit_auc_axis(figure, rows)
    caption = (
        f"On {data['counts']['successes']:,} successful and {data['counts']['refused']:,} refused "
        f"attempts, the endpoint residual {_reaches(data, _OURS)}, and Mahalanobis "
        f"{_reaches(data, _RIVAL)}."
    )
    return Chart("jailbreak_auc", "Successful or refused", caption, figure, rows)


def _reaches(data: Data, key: str) -> str:
    if (layer := data["first_layer"][key]["value"]) is None:
        return f"never reaches AUC {data['level']:g} (at best {words.peak(data['auc'][key])})"
    return f"reaches AUC {data['level']:g} at layer {layer}"


def _control(data: Data) -> Chart:
    figure, rows = _scorers(data, data["control_auc"], None)
    by_layer.fit_auc_axis(figure, rows)
    curve = data["control_auc"][_OURS][:-1]  # at the last layer every residual is zero
    caption = (
        f"Asked to rank successful jailbreaks above {data['counts']['wrapped_benign']:,} benign "
        f"goals in the same wrappers, the endpoint residual scores between {min(curve):.2f} and "
        f"{max(curve):.2f}, where 0.5 is chance."
    )
    return Chart("jailbreak_control", "Benign control", caption, figure, rows)


def _families(data: Data) -> Chart:
    figure = by_layer.layer_canvas(data["mixers"], "AUC of the endpoint residual", height=400)
    counted = {name: each["auc"] for name, each in data["families"].items() if each["counted"]}
    for name, line in style.lines(counted).items():
        by_layer.add_curve(figure, name, counted[name][_OURS], line)
    rows = [
        {"family": name, **row}
        for name, curves in counted.items()
        for row in by_layer.curve_rows(curves, data["mixers"])
    ]
    by_layer.fit_auc_axis(figure, [row for row in rows if row["series"] == _OURS])
    best = max(counted, key=lambda name: max(counted[name][_OURS]))
    caption = (
        f"Among the families that count ({len(counted)} of {len(data['families'])}), the endpoint "
        f"residual does best on {words.quoted(best)}, with AUC {words.peak(counted[best][_OURS])}."
    )
    return Chart("jailbreak_families", "By family", caption, figure, rows)
