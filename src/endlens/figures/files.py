"""Charts as PDF, SVG, PNG or CSV files."""

import asyncio
import shutil
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from endlens import writing
from endlens.errors import InputError, MissingExtraError, ResourceError
from endlens.figures.chart import Chart

_FORMS = ("pdf", "svg", "png", "csv")


def export(chart: Chart, path: str | Path) -> None:
    """Write the figure as .pdf, .svg or .png, or its data as .csv."""
    _write([chart], [Path(path)], Path(path).suffix.lower().removeprefix("."))


def export_all(charts: Iterable[Chart], folder: str | Path, form: str) -> list[Path]:
    """One file for each chart, named after it."""
    charts = list(charts)
    paths = [Path(folder) / f"{chart.name}.{form}" for chart in charts]
    _write(charts, paths, form)
    return paths


def _write(charts: Sequence[Chart], paths: Sequence[Path], form: str) -> None:
    if form not in _FORMS:
        raise InputError(f"A chart can't be written as {form!r}. Choose .pdf, .svg, .png or .csv.")
    for path in paths:
        writing.require_writable(path)
    if form == "csv":
        contents = [chart.csv().encode() for chart in charts]
    else:
        with ThreadPoolExecutor(1) as thread:  # a notebook's own event loop is already running
            contents = thread.submit(asyncio.run, _images(charts, form)).result()
    for path, content in zip(paths, contents, strict=True):
        with writing.replacing(path) as scratch:
            scratch.write_bytes(content)


async def _images(charts: Sequence[Chart], form: str) -> list[bytes]:
    try:
        from kaleido import Kaleido
        from kaleido.errors import BrowserFailedError, ChromeNotFoundError
    except ImportError as error:
        raise MissingExtraError(f"Writing {form.upper()}", "export") from error
    try:
        # Left on, MathJax is fetched from the network.
        async with Kaleido(mathjax=False, path=shutil.which("chromium")) as browser:
            return [await browser.calc_fig(c.figure, opts=c.image_options(form)) for c in charts]
    except (BrowserFailedError, ChromeNotFoundError) as error:
        raise ResourceError(
            f"Writing {form.upper()} needs Chromium or Chrome, and neither could be started. "
            "Install one, or use the download buttons in the report."
        ) from error
