"""Every failure that a user can act on ends as one line and a documented exit code."""

import logging
import os
import sys
from collections.abc import Callable
from functools import wraps
from io import TextIOWrapper
from typing import Any

import typer

from endlens import progress
from endlens.cli.terminal import messages, say
from endlens.errors import EndlensError, ResourceError

INTERRUPTED, PIPE_CLOSED = 130, 141
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "cannot allocate memory", "bad_alloc")


def explained(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def run(*args: Any, **kwargs: Any) -> None:
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        os.environ.setdefault("HF_HUB_VERBOSITY", "error")
        if not messages().is_terminal:
            os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        if isinstance(sys.stdout, TextIOWrapper):  # its encoding may lack a character
            sys.stdout.reconfigure(errors="backslashreplace")
        logging.basicConfig(format="endlens: %(message)s")
        try:
            with progress.shown(messages()):
                command(*args, **kwargs)
            sys.stdout.flush()
        except KeyboardInterrupt:
            say("endlens: Interrupted. No output was harmed; run the command again to go on.")
            raise typer.Exit(INTERRUPTED) from None
        except BrokenPipeError:  # the reader has had enough, as `head` does
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise typer.Exit(PIPE_CLOSED) from None
        except (EndlensError, MemoryError, OSError, RuntimeError) as error:
            failure = _as_failure(error)
            say(f"endlens: {' '.join(str(failure).split())}")
            raise typer.Exit(failure.exit_code) from None

    return run


def _as_failure(error: Exception) -> EndlensError:
    if isinstance(error, EndlensError):
        return error
    if isinstance(error, MemoryError) or any(x in str(error).lower() for x in _OUT_OF_MEMORY):
        return ResourceError(
            "There is too little memory. Close other programs, use --dtype bfloat16, or choose a "
            "smaller model."
        )
    if isinstance(error, OSError):
        return ResourceError(f"{error}. Check the path, its permissions and the free space.")
    raise error
