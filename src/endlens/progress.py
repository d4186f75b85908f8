"""Progress of long steps. Silent unless the caller is inside `shown()`, as the command is."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial

from rich.console import Console
from rich.progress import Progress, TextColumn, TimeElapsedColumn

Advance = Callable[[float], None]
Draw = Callable[[str, int], AbstractContextManager[Advance]]

_LOG_SECONDS = 20
_draw: ContextVar[Draw | None] = ContextVar("draw", default=None)


def shown(console: Console | None = None) -> AbstractContextManager[None]:
    console = console or Console(stderr=True)
    return _drawing_with(partial(_bar if console.is_terminal else _log, console))


@contextmanager
def step(title: str, total: int) -> Iterator[Advance]:
    """A step of `total` units. Steps inside it stay silent, so that one bar shows at a time."""
    draw = _draw.get()
    if draw is None:
        yield lambda units: None
        return
    with _drawing_with(None), draw(title, total) as advance:
        yield advance


@contextmanager
def part_of(advance: Advance, units: int) -> Iterator[None]:
    """Work worth `units` of an outer step, which the steps inside it move along as they go."""
    left = float(units)

    @contextmanager
    def forward(title: str, total: int) -> Iterator[Advance]:
        def move(done: float) -> None:
            nonlocal left
            share = min(done * units / max(total, 1), left)
            left -= share
            advance(share)

        yield move

    with _drawing_with(forward):
        yield
    advance(left)


@contextmanager
def _drawing_with(draw: Draw | None) -> Iterator[None]:
    token = _draw.set(draw)
    try:
        yield
    finally:
        _draw.reset(token)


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
    done = 0.0

    def advance(units: float) -> None:
        nonlocal done, logged
        done += units
        if time.monotonic() - logged > _LOG_SECONDS:
            logged = time.monotonic()
            console.print(f"{title}: {done / max(total, 1):.0%}", markup=False)

    yield advance
    if (seconds := time.monotonic() - started) > 1:
        console.print(f"{title}: done in {seconds:.0f} s", markup=False)
