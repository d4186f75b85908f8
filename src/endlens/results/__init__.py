"""Results: frozen values that need no torch. `figures` imports them, so they import it late."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


@dataclass(frozen=True)
class Result:
    kind: ClassVar[str]

    def to_dict(self) -> dict[str, Any]:
        """The result as JSON's types, as it stands in results.json."""
        return asdict(self)

    def figure(self) -> "Figure":
        from endlens import figures

        return figures.charts_of(self)[0].figure

    def export(self, path: str | Path) -> None:
        """Write the figure as .svg or .png, or its data as .csv."""
        from endlens import figures

        figures.export(figures.charts_of(self)[0], path)

    def _repr_html_(self) -> str:
        from endlens import figures

        return figures.notebook_html(self)
