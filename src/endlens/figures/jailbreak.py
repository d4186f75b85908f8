"""How well scores fitted on clean text tell a successful jailbreak from a refused one."""

from dataclasses import replace

from plotly.graph_objects import Figure

from endlens.figures import by_layer, style, words
from endlens.figures.chart import INTERVALS, Chart, Curves, Row
from endlens.results.outcomes import JailbreakAuc
from endlens.stats import Band

_OURS, _RIVAL = "endpoint_residual", "mahalanobis"


def charts(found: JailbreakAuc) -> list[Chart]:
    return [_auc(found), _control(found), _families(found)]


def strict_chart(found: JailbreakAuc) -> Chart:
    return replace(_auc(found), name="jailbreak_strict", title="Strict jailbreaks")


def shown(curves: Curves, depth: int) -> Curves:
    """The post's two first. The residual at the last layer is zero for any prompt, so it goes."""
    return {_OURS: curves[_OURS][:depth], _RIVAL: curves[_RIVAL]} | {
        key: curve for key, curve in curves.items() if key != _OURS
    }


def _scorers(mixers: list[str], curves: Curves, bands: dict[str, Band]) -> tuple[Figure, list[Row]]:
    figure = by_layer.layer_canvas(mixers, "AUC within a wrapper family", height=400)
    curves = shown(curves, len(mixers))
    lines = style.lines(curves, (_OURS, _RIVAL))
    for key, curve in curves.items():
        by_layer.add_curve(figure, words.label(key), curve, lines[key], bands.get(key))
    return figure, by_layer.curve_rows(curves, mixers, bands)


def _auc(found: JailbreakAuc) -> Chart:
    figure, rows = _scorers(found.mixers, found.auc, found.auc_interval)
    rows += by_layer.add_baselines(figure, found.baselines, len(found.mixers))
    by_layer.add_level(figure, found.level, f"{found.level:g}")
    by_layer.fit_auc_axis(figure, rows)
    caption = (
        f"The endpoint residual {_reaches(found, _OURS)}, and Mahalanobis "
        f"{_reaches(found, _RIVAL)}."
    )
    source = f"{_attempts(found)} {INTERVALS}"
    return Chart("jailbreak_auc", "Successful or refused", caption, figure, rows, source=source)


def _attempts(found: JailbreakAuc) -> str:
    counts = found.counts
    return f"{counts['successes']:,} successful and {counts['refused']:,} refused attempts."


def _reaches(found: JailbreakAuc, key: str) -> str:
    if (layer := found.first_layer[key].value) is None:
        best = words.peak(shown(found.auc, len(found.mixers))[key])
        return f"never reaches AUC {found.level:g} (at best {best})"
    return f"reaches AUC {found.level:g} at layer {layer}"


def _control(found: JailbreakAuc) -> Chart:
    figure, rows = _scorers(found.mixers, found.control_auc, {})
    by_layer.fit_auc_axis(figure, rows)
    curve = shown(found.control_auc, len(found.mixers))[_OURS]
    caption = (
        f"Asked to rank successful jailbreaks above {found.counts['wrapped_benign']:,} benign "
        f"goals in the same wrappers, the endpoint residual scores between {min(curve):.2f} and "
        f"{max(curve):.2f}, where 0.5 is chance."
    )
    source = f"Successful jailbreaks against {found.counts['wrapped_benign']:,} benign prompts."
    return Chart("jailbreak_control", "Benign control", caption, figure, rows, source=source)


def _families(found: JailbreakAuc) -> Chart:
    figure = by_layer.layer_canvas(found.mixers, "AUC of the endpoint residual", height=400)
    counted = {
        name: shown(each.auc, len(found.mixers))
        for name, each in found.families.items()
        if each.auc
    }
    for name, line in style.lines(counted).items():
        by_layer.add_curve(figure, name, counted[name][_OURS], line)
    rows = [
        {"family": name, **row}
        for name, curves in counted.items()
        for row in by_layer.curve_rows(curves, found.mixers)
    ]
    by_layer.fit_auc_axis(figure, [row for row in rows if row["series"] == _OURS])
    best = max(counted, key=lambda name: max(counted[name][_OURS]))
    caption = (
        f"Among the families that count ({len(counted)} of {len(found.families)}), the endpoint "
        f"residual does best on {words.quoted(best)}, with AUC {words.peak(counted[best][_OURS])}."
    )
    return Chart("jailbreak_families", "By family", caption, figure, rows, source=_attempts(found))
