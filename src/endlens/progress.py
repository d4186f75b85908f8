"""Progress of long steps. Silent unless the caller is inside `shown()`, as the command is."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.progress import Progress, TextColumn, TimeElapsedColumn

Advance = Callable[[int], None]

_LOG_SECONDS = 20
_console: ContextVar[Console | None] = ContextVar("console", default=None)


@contextmanager
def shown(console: Console | None = None) -> Iterator[None]:
    with _drawing_on(console or Console(stderr=True)):
        yield


@contextmanager
def step(title: str, total: int) -> Iterator[Advance]:
    """A step of `total` units. Steps inside it stay silent, so that one bar shows at a time."""
    console = _console.get()
    if console is None:
        yield lambda units: None
        return
    draw = _bar if console.is_terminal else _log
    with _drawing_on(None), draw(console, title, total) as advance:
        yield advance


@contextmanager
def _drawing_on(console: Console | None) -> Iterator[None]:
    token = _console.set(console)
    try:
        yield
    finally:
        _console.reset(token)


@contextmanager
def _bar(console: Console, title: str, total: int) -> Iterator[Advance]:
    name = TextColumn("{task.description}", markup=False)
    columns = (name, *Progress.get_default_columns()[1:], TimeElapsedColumn())
    with Progress(*columns, console=console, refresh_per_second=1, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total)
        yield lambda units: bar.advance(task, units)


@contextmanager
def _log(console: Console, title: str, total: int) -> Iterator[Advance]:
    """A line now and then, for a log file, where a bar would appear only at the end."""
    started = logged = time.monotonic()
    done = 0

    def advance(units: int) -> None:
        nonlocal done, logged
        done += units
        if time.monotonic() - logged > _LOG_SECONDS:
            logged = time.monotonic()
            console.print(f"{title}: {done / max(total, 1):.0%}", markup=False)

    yield advance
    if (seconds := time.monotonic() - started) > 1:
        console.print(f"{title}: done in {seconds:.0f} s", markup=False)
