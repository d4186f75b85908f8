"""The look that all charts share."""

from collections.abc import Iterable, Sequence
from textwrap import wrap
from typing import Any

from plotly.graph_objects import Figure

from endlens.figures.words import clipped, literal
from endlens.stats import Estimate

INK, MUTED, RULE, GRID = "#1b2130", "#5d6678", "#c5cad4", "#eceef2"

# Okabe and Ito's colours, which stay apart under the common kinds of colour blindness.
BLUE, VERMILION, GREEN, PINK = "#0072b2", "#d55e00", "#009e73", "#cc79a7"
ORANGE, SKY = "#e69f00", "#56b4e9"
_PALETTE = (BLUE, VERMILION, GREEN, PINK, ORANGE, SKY, INK)
_DASHES = ("solid", "dash", "dot", "dashdot")

# The scales darken steadily, so they can be read without their hue.
DEPTH_SCALE = [[0, "#22d3ee"], [0.5, "#3b76e0"], [1, "#5b14b0"]]
SHARE_SCALE = [[0, "#f4f7fb"], [0.3, "#b5d5ee"], [0.65, "#3d8cc7"], [1, "#0b3568"]]
TINT_SCALE = [[0, "#f4f7fb"], [1, "#4ba3e3"]]
"""Light enough to carry dark text."""

MIXER_SYMBOLS = {"softmax": "square", "recurrent": "circle-open", "none": "x"}

_HEADING_CHARACTERS = 104
_FONT = {"family": "Inter, Helvetica Neue, Arial, sans-serif", "size": 13, "color": INK}
_AXIS = {
    "automargin": True,
    "gridcolor": GRID,
    "linecolor": RULE,
    "tickcolor": RULE,
    "tickfont": {"size": 12, "color": MUTED},
    "title": {"font": {"size": 13, "color": MUTED}, "standoff": 10},
    "zeroline": False,
}
_TEMPLATE = {
    "layout": {
        "font": _FONT,
        "paper_bgcolor": "white",
        "plot_bgcolor": "white",
        "margin": {"l": 8, "r": 12, "t": 12, "b": 8},
        "hoverlabel": {"bgcolor": "white", "bordercolor": RULE, "font": _FONT, "namelength": -1},
        "legend": {"orientation": "h", "y": 1.03, "yanchor": "bottom", "font": {"size": 12}},
        "xaxis": _AXIS | {"showgrid": False, "showline": True, "ticks": "outside"},
        "yaxis": _AXIS | {"ticklabelstandoff": 6, "ticks": ""},
    }
}


def canvas(x: str = "", y: str = "", height: int = 360) -> Figure:
    """An empty figure with these axis titles."""
    axes = {"xaxis": {"title": {"text": x}}, "yaxis": {"title": {"text": y}}}
    legend = {"traceorder": "normal"}
    return Figure(layout={"template": _TEMPLATE, "height": height, "legend": legend, **axes})


def heading(source: str) -> dict[str, Any]:
    """Small, since a paper sets its own caption."""
    first, *rest = map(literal, wrap(clipped(source, 300), _HEADING_CHARACTERS))
    font = {"size": 11.5, "color": MUTED}
    return {
        "text": first,
        "font": font,
        # plotly lifts a title of several lines off the figure.
        "subtitle": {"text": "<br>".join(rest), "font": font},
        "x": 0,
        "y": 1,
        "yref": "container",
        "yanchor": "top",
        "pad": {"l": 4, "t": 6, "b": 8},
        "automargin": True,
    }


def lines(keys: Iterable[str], first: Sequence[str] = ()) -> dict[str, dict[str, Any]]:
    """A line style for each key. Those named in `first` get the strongest colours."""
    order = enumerate(dict.fromkeys([*first, *keys]))
    return {
        key: {
            "color": _PALETTE[index % len(_PALETTE)],
            "dash": _DASHES[index // len(_PALETTE) % len(_DASHES)],
        }
        for index, key in order
    }


def faded(colour: str, opacity: float) -> str:
    red, green, blue = bytes.fromhex(colour[1:])
    return f"rgba({red},{green},{blue},{opacity})"


def colour_bar(title: str) -> dict[str, Any]:
    """Under the plot, where it takes none of a phone's width."""
    return {
        "title": {"text": title, "side": "bottom", "font": {"size": 12, "color": MUTED}},
        "tickfont": {"size": 11, "color": MUTED},
        "tickangle": 0,
        "orientation": "h",
        "lenmode": "pixels",
        "len": 230,
        "thickness": 8,
        "outlinewidth": 0,
        "yref": "container",
        "y": 0,
        "yanchor": "bottom",
    }


def whiskers(estimates: Sequence[Estimate]) -> dict[str, Any]:
    return {
        "array": [each.high - each.value for each in estimates],
        "arrayminus": [each.value - each.low for each in estimates],
        "thickness": 1.2,
        "width": 0,
    }


def name_rows(figure: Figure, names: Sequence[str], above: float) -> None:
    """Row i lies at y = -i. Its name goes over it, since a phone has no room beside it."""
    figure.update_yaxes(showticklabels=False, tickvals=[-row for row in range(len(names))])
    for row, name in enumerate(names):
        figure.add_annotation(
            text=literal(name, 44),
            xref="paper",
            x=0,
            xanchor="left",
            y=above - row,
            showarrow=False,
            font={"size": 12},
            bgcolor="rgba(255,255,255,0.8)",
        )
