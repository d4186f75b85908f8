"""The endlens command: parse, call, print. Heavy imports wait until a command runs."""

import atexit
import gc
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from endlens.cli import (
    allocator,
    causes,
    decide,
    failures,
    fitting,
    guards,
    lenses,
    reports,
    serve,
    study,
    trace,
    trial,
)

app = typer.Typer(
    name="endlens",
    help="Read a language model's residual stream as a flight toward its final state.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    decide.decide,
    decide.compare,
    causes.patch,
    causes.nudge,
    study.study,
    reports.report,
    lenses.inspect,
    lenses.fit_lens,
    trace.trace,
    fitting.fit_guard,
    fitting.recalibrate,
    guards.screen,
    guards.evaluate,
    serve.serve,
    trial.thresholds,
    trial.set_threshold,
):
    app.command()(failures.explained(command))
_PASSING_ON = {"allow_extra_args": True, "ignore_unknown_options": True}
app.command(context_settings=_PASSING_ON)(failures.explained(serve.vllm))


def _show_version(asked: bool) -> None:
    if asked:
        print(f"endlens {version('endlens')}")
        raise typer.Exit


@app.callback()
def _common(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    allocator.keep_freed_memory()
    atexit.register(gc.freeze)  # a last collection of torch's modules takes a second or more
    app(_spread(sys.argv[1:]), prog_name="endlens")


def _spread(arguments: list[str]) -> list[str]:
    """`--attacks a b` as `--attacks a --attacks b`, so that a shell's wildcard works."""
    if arguments[:1] != ["evaluate"]:
        return arguments
    spread: list[str] = []
    for argument in arguments:
        follows_file = spread[-2:-1] in (["--attacks"], ["--benign"])
        spread += [spread[-2], argument] if follows_file and argument[:2] != "--" else [argument]
    return spread
