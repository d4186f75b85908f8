"""What commands write. They replace only an earlier run's files, so never an input or a model."""

import json
import re
import shlex
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from endlens import artifacts, writing
from endlens.cli.terminal import say
from endlens.errors import InputError

if TYPE_CHECKING:
    from endlens.results import Result

R = TypeVar("R", bound="Result")

_OPENINGS = {
    "guard": rb'.{8}\{"__metadata__".*\\"kind\\": \\"guard\\", \\"format_version',
    "lens": rb'.{8}\{"__metadata__".*\\"kind\\": \\"lens\\", \\"format_version',
    "results file": rb'\{\s*"kind": "results",\s*"format_version"',
    "report": rb"<!doctype html>.*? endlens [^<]*</title>",
}


def require_room(path: Path, kind: str) -> None:
    writing.require_writable(path)
    if path.exists():
        with path.open("rb") as file:
            opening = file.read(2**24)
        if opening and not re.match(_OPENINGS[kind], opening, re.DOTALL):
            raise InputError(
                f"{path} exists, and is not a {kind} that endlens wrote. "
                "Choose another place for the output, or delete it."
            )


def require_folder(out: Path, inputs: Iterable[Path] = ()) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file, and --out takes a folder.")
    require_room(results := out / artifacts.RESULTS_FILE, "results file")
    require_room(out / "report.html", "report")
    if results.exists() and any(map(results.samefile, map(artifacts.results_file, inputs))):
        raise InputError(f"{results} is an input of this run. Choose another --out.")


def as_run(result: R) -> R:
    """With this command line in its provenance, so that its page can say how to repeat it."""
    command = shlex.join(["endlens", *sys.argv[1:]])
    made = result.provenance and replace(result.provenance, command=command)
    return replace(result, provenance=made)


def write_folder(result: "Result", out: Path) -> None:
    from endlens import report

    result, results, page = as_run(result), out / artifacts.RESULTS_FILE, out / "report.html"
    data, html = json.dumps(result.to_dict(), allow_nan=False) + "\n", report.page(result)
    # Both are on disk before either goes in, and the old page leaves before the new results come.
    with writing.replacing(page) as new_page, writing.replacing(results) as new_results:
        writing.fill(new_page, html)
        writing.fill(new_results, data)
        page.resolve().unlink(missing_ok=True)
    say(f"Wrote {page} and {results}")
