"""A figure with its words and its numbers."""

import csv
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from plotly.graph_objects import Figure

from endlens.figures import style
from endlens.text import spreadsheet_cell

Curves = Mapping[str, Sequence[float]]
Row = dict[str, Any]

INTERVALS = "With 95% intervals."

# 6.5 inches, a page's text width, at which the lettering is 9 to 10 points.
_IMAGE_WIDTH, _HEADING_HEIGHT = 624, 64


@dataclass(frozen=True, eq=False)
class Chart:
    name: str
    """Fit for a file name, and unique among a result's charts."""
    title: str
    caption: str
    figure: Figure = field(repr=False)
    rows: Sequence[Row] = field(repr=False)
    least_width: int = 0
    """In pixels. On a narrower screen the chart scrolls sideways."""
    source: str = ""
    """The model and the count of prompts. It heads the figure, which may be seen alone."""

    def __post_init__(self) -> None:
        if self.source:
            self.figure.update_layout(title=style.heading(self.source))

    def from_run(self, model: str) -> Self:
        """With the model's name at the start of its source."""
        return replace(self, source=f"{model}. {self.source}".strip())

    def csv(self) -> str:
        text = io.StringIO()
        writer = csv.DictWriter(text, list({column: 0 for row in self.rows for column in row}))
        writer.writeheader()
        writer.writerows({k: spreadsheet_cell(v) for k, v in row.items()} for row in self.rows)
        # A prompt may hold a lone surrogate, which no file can.
        return text.getvalue().encode(errors="backslashreplace").decode()

    def image_options(self, form: str) -> dict[str, Any]:
        """For plotly's renderer, in a page or in kaleido."""
        return {
            "format": form,
            "width": max(_IMAGE_WIDTH, self.least_width),
            "height": self.figure.layout.height + _HEADING_HEIGHT,
            "scale": 4 if form == "png" else 1,
        }
