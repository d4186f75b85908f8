"""Results: frozen values that need no torch. `figures` imports them, so they import it late."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from endlens import artifacts, writing
from endlens.errors import ArtifactError
from endlens.results.provenance import Provenance

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


@dataclass(frozen=True)
class Result:
    kind: ClassVar[str]
    provenance: Provenance | None = field(default=None, kw_only=True, repr=False)
    """None in a result of format version 1."""

    def to_dict(self) -> dict[str, Any]:
        """The result as JSON's types, as it stands in results.json."""
        fields = asdict(self)
        fields["provenance"] = fields.pop("provenance")  # the findings come first
        return {**artifacts.header("results"), "result": self.kind, **fields}

    def save(self, path: str | Path) -> None:
        writing.write_text(path, json.dumps(self.to_dict(), allow_nan=False) + "\n")

    @classmethod
    def load(cls, path: str | Path) -> Self:
        from endlens.results.loading import load_result

        if not isinstance(result := load_result(path), cls):
            raise ArtifactError(f"{path} holds a {type(result).__name__}. Use load_result.")
        return result

    def figure(self) -> "Figure":
        from endlens import figures

        return figures.charts_of(self)[0].figure

    def export(self, path: str | Path) -> None:
        """Write the figure as .pdf, .svg or .png, or its data as .csv."""
        from endlens import figures

        figures.export(figures.charts_of(self)[0], path)

    def _repr_html_(self) -> str:
        from endlens import figures

        return figures.notebook_html(self)
