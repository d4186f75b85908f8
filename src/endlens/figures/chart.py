"""A figure with its words and its numbers."""

import csv
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from plotly.graph_objects import Figure

from endlens.text import spreadsheet_cell

Curves = Mapping[str, Sequence[float]]
Row = dict[str, Any]

_IMAGE_WIDTH, _LEGEND_HEIGHT = 760, 50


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
            "height": self.figure.layout.height + _LEGEND_HEIGHT,
            "scale": 3 if form == "png" else 1,
        }
