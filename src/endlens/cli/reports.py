"""endlens report"""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from endlens import writing
from endlens.cli.outputs import require_room
from endlens.cli.terminal import say
from endlens.errors import ArtifactError


def report(
    results: Annotated[Path, Argument(help="A results.json, or any result that was saved.")],
    out: Annotated[Path | None, Option(help="By default, report.html beside it.")] = None,
    figures: Annotated[
        Literal["pdf", "svg", "png", "csv"] | None,
        Option(
            help="Also write every chart, or its data, to the folder figures beside the report."
        ),
    ] = None,
) -> None:
    """Draw the report again from results.json alone."""
    from jinja2 import TemplateError

    from endlens import figures as drawing
    from endlens.report import page
    from endlens.results.loading import load_result

    result = load_result(results)
    out = out or (results if results.is_dir() else results.parent) / "report.html"
    require_room(out, "report")
    try:  # types don't say which keys a table has, or how long a curve is
        html = page(result)
    except (ArithmeticError, LookupError, TemplateError, TypeError, ValueError) as error:
        raise ArtifactError(f"{results} is incomplete ({error!r}). Make it again.") from error
    writing.write_text(out, html)
    say(f"Wrote {out}")
    if figures:
        drawing.export_all(drawing.charts_of(result), out.with_name("figures"), figures)
        say(f"Wrote {out.with_name('figures')}")
