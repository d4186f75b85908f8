"""A result's warnings, written on its figures."""

from collections.abc import Sequence
from textwrap import wrap

from plotly.graph_objects import Figure

from endlens.figures import findings, words

_LINE_PIXELS, _LINE_CHARACTERS = 16, 42
_WARNING = "#9a4200"


def write_above(figure: Figure, notes: Sequence[str]) -> None:
    """Doubts go on the figure itself, since it will be seen without its caption."""
    lines = [
        words.literal(line)
        for headline in dict.fromkeys(map(findings.headline, notes))
        for line in wrap(headline, _LINE_CHARACTERS, max_lines=3)
    ]
    if not lines:
        return
    room, height = _LINE_PIXELS * len(lines) + 12, figure.layout.height
    bottom = (figure.layout.yaxis.domain or (0, 1))[0]
    figure.update_layout(
        height=height + room, yaxis_domain=[bottom, 1 - room / (height + room - 110)]
    )
    figure.update_annotations({"yref": "y domain"}, {"yref": "paper"})  # they stay with the plot
    figure.add_annotation(
        name="doubts",
        text="<br>".join(lines),
        align="left",
        xref="paper",
        x=0,
        xanchor="left",
        yref="paper",
        y=1,
        yanchor="top",
        showarrow=False,
        bgcolor="#fdf1e3",
        borderpad=3,
        font={"size": 12, "color": _WARNING, "weight": 600},
    )
