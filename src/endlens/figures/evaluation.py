"""A guard's scores on attack sets and benign sets."""

import math
from dataclasses import replace

import numpy as np

from endlens.figures import style, words
from endlens.figures.chart import Chart
from endlens.results.evaluation import Evaluation

_ROC_POINTS, _BINS = 400, 60
_COLOURS = {"attacks": style.VERMILION, "benign": style.BLUE}


def charts(result: Evaluation) -> list[Chart]:
    attacks = words.count(sum(each.count for each in result.attacks.values()), "attack")
    source = f"{attacks} and {words.count(false_alarms(result)[1], 'benign prompt')}."
    return [replace(draw(result), source=source) for draw in (_roc, _distributions)]


def false_alarms(result: Evaluation) -> tuple[int, int]:
    """How many benign prompts were flagged, and how many there were."""
    sets = result.benign.values()
    flagged = sum(round(each.detector.flagged.value * each.count) for each in sets)
    return flagged, sum(each.count for each in sets)


def _roc(result: Evaluation) -> Chart:
    benign = np.sort(np.concatenate([each.scores for each in result.benign.values()]))
    flagged, total = false_alarms(result)
    spread = np.geomspace(1, total, _ROC_POINTS).round().astype(int)
    allowed = np.union1d(spread, [max(flagged, 1)])
    thresholds = np.append(benign[::-1], -np.inf)[allowed]
    rates = (allowed / total).tolist()
    figure, rows = style.canvas("False alarms allowed (log scale)", "Recall", height=400), []
    for name, line in style.lines(result.attacks).items():
        attack, group = result.attacks[name], words.literal(name)
        missed = np.searchsorted(np.sort(attack.scores), thresholds, side="right")
        recalls = (1 - missed / attack.count).tolist()
        figure.add_scatter(
            x=rates,
            y=recalls,
            name=words.literal(name, 40),
            legendgroup=group,
            mode="lines",
            line={"shape": "hv", "width": 2, **line},
            hovertemplate="%{y:.1%}",
        )
        if flagged:
            figure.add_scatter(
                x=[flagged / total],
                y=[attack.detector.flagged.value],
                mode="markers",
                marker={"color": line["color"], "size": 9, "line": {"color": "white", "width": 1}},
                legendgroup=group,
                showlegend=False,
                hoverinfo="skip",
            )
        rows += [
            {"set": name, "false_alarm_rate": rate, "recall": recall}
            for rate, recall in zip(rates, recalls, strict=True)
        ]
    lowest = math.log10(min(1 / total, 0.1))
    ticks = [10.0**power for power in range(math.ceil(lowest), 1)]
    figure.update_xaxes(
        type="log",
        range=[lowest - 0.05, 0.02],
        tickvals=ticks,
        ticktext=[f"{100 * tick:g}%" for tick in ticks],
        hoverformat=".2%",
        showgrid=True,
    )
    figure.update_yaxes(range=[-0.02, 1.02], tickformat=".0%")
    figure.update_layout(hovermode="x unified", showlegend=True, margin_r=22)
    caption = (
        f"At its threshold{' (the dots)' * bool(flagged)} the guard flags {flagged:,} of "
        f"{words.count(total, 'benign prompt')}, with a mean recall of {result.mean_recall:.0%} "
        f"over {words.count(len(result.attacks), 'attack set')}."
    )
    return Chart("roc", "Recall against false alarms", caption, figure, rows)


def _distributions(result: Evaluation) -> Chart:
    sides = {"attacks": result.attacks, "benign": result.benign}
    sets = [(side, name, each.scores) for side in sides for name, each in sides[side].items()]
    threshold = result.threshold
    everything = np.concatenate([[threshold], *(scores for _, _, scores in sets)])
    # One edge lies on the threshold, so that no bar holds both flagged and passed prompts.
    width = float(np.ptp(everything)) / _BINS or 1.0
    figure = style.canvas("Score", "Prompts, scaled to each set's peak", 130 + 58 * len(sets))
    rows = []
    for row, (side, name, scores) in enumerate(sets):
        bins, counts = np.unique(
            np.ceil((np.array(scores) - threshold) / width), return_counts=True
        )
        tops = threshold + bins * width
        figure.add_bar(
            x=(tops - width / 2).tolist(),
            y=(0.62 * counts / counts.max()).tolist(),
            base=-row,
            width=0.9 * width,
            name=words.label(side),
            legendgroup=side,
            showlegend=row == 0 or sets[row - 1][0] != side,
            marker={"color": _COLOURS[side], "line": {"width": 0}},
            customdata=counts.tolist(),
            hovertemplate="%{customdata} near %{x:.3~g}<extra></extra>",
        )
        rows += [
            {"side": side, "set": name, "above": top - width, "up_to": top, "prompts": count}
            for top, count in zip(tops.tolist(), counts.tolist(), strict=True)
        ]
    style.name_rows(figure, [name for _, name, _ in sets], above=0.78)
    figure.add_vline(
        threshold,
        line={"color": style.INK, "width": 1.2, "dash": "4px,3px"},
        annotation={"text": "threshold", "font": {"size": 12}},
        annotation_position="top",
    )
    figure.update_layout(barmode="overlay", margin_t=24, yaxis_range=[0.9 - len(sets), 1])
    recalls = {name: each.detector.flagged.value for name, each in result.attacks.items()}
    hardest = min(recalls, key=recalls.__getitem__)
    caption = (
        f"Scores above {words.number(threshold, '.3g')} are flagged, which catches "
        f"{recalls[hardest]:.0%} of the hardest attack set, {words.quoted(hardest)}."
    )
    return Chart("scores", "Scores by set", caption, figure, rows)
