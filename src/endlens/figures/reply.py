"""A decision across a reply: the map of layer against position, and the readers."""

from plotly.graph_objects import Figure

from endlens.figures import by_layer, reply_findings, style, words
from endlens.figures.chart import INTERVALS, Chart, Row
from endlens.figures.doubts import write_above
from endlens.results.outcomes import DecisionGap
from endlens.results.reply import OverReply


def charts(reply: OverReply, found: DecisionGap) -> list[Chart]:
    drawn = [_map(reply, found.mixers), _readers(reply, found.level)]
    for chart in drawn:
        write_above(chart.figure, reply.notes)
    return drawn


def _canvas(reply: OverReply, y: str) -> Figure:
    figure = style.canvas(reply_findings.AXES[reply.origin], y, height=430)
    names = reply_findings.position_names(reply)
    figure.update_xaxes(tickvals=list(range(len(names))), ticktext=names, tickfont_size=11)
    return figure


def _map(reply: OverReply, mixers: list[str]) -> Chart:
    figure, names = _canvas(reply, "Layer"), reply_findings.position_names(reply)
    rows: list[Row] = [
        {"position": name, "layer": layer, "value": value}
        | {"low": band.low[layer], "high": band.high[layer]}
        for name, curve, band in zip(names, reply.auc, reply.auc_interval, strict=True)
        for layer, value in enumerate(curve)
    ]
    by_layers = [rows[layer :: len(mixers) + 1] for layer in range(len(mixers) + 1)]
    figure.add_heatmap(
        z=[[cell["value"] for cell in cells] for cells in by_layers],
        customdata=[[(c["position"], c["low"], c["high"]) for c in cells] for cells in by_layers],
        hovertemplate="Position %{customdata[0]}, layer %{y}<br>"
        "AUC %{z:.2f} [%{customdata[1]:.2f}, %{customdata[2]:.2f}]<extra></extra>",
        zmin=0.5,
        zmax=1,
        colorscale=style.SHARE_SCALE,
        colorbar=style.colour_bar("The probe's AUC"),
    )
    figure.update_yaxes(tickvals=by_layer.layer_ticks(len(mixers)), showgrid=False)
    figure.update_layout(margin_b=110)
    best = max(rows, key=lambda cell: cell["value"])
    caption = (
        f"A probe for each position and layer. Layer {reply.layer} does best over all positions. "
        f"The highest AUC is {best['value']:.2f}, and the best before the reply is "
        f"{words.peak(reply.auc[0])}."
    )
    source = f"{reply.counts['used']:,} replies."
    return Chart("reply_map", "Layer against position", caption, figure, rows, source=source)


def _readers(reply: OverReply, level: float) -> Chart:
    figure, names = _canvas(reply, "AUC"), reply_findings.position_names(reply)
    figure.update_layout(hovermode="x unified", showlegend=True)
    lines = style.lines(reply.readers) | {"shuffled": {"color": style.MUTED, "dash": "dot"}}
    rows: list[Row] = []
    for key, curve in reply.readers.items():
        band = reply.reader_interval[key]
        by_layer.add_curve(figure, words.label(key), curve, lines[key], band)
        rows += [
            {"series": key, "position": name, "value": value, "low": low, "high": high}
            for name, value, low, high in zip(names, curve, band.low, band.high, strict=True)
        ]
    by_layer.add_level(figure, level)
    by_layer.fit_auc_axis(figure, rows)
    source = f"{reply.counts['used']:,} replies. {INTERVALS}"
    caption = reply_findings.headline(reply)
    return Chart("reply_readers", "The readers", caption, figure, rows, source=source)
