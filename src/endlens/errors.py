"""Failures that a user can act on. Each has a one-line message and the command's exit code."""

from collections.abc import Iterator
from contextlib import contextmanager


class EndlensError(Exception):
    exit_code = 1


class InputError(EndlensError, ValueError):
    """A prompt, file, label or option can't be used as given."""

    exit_code = 2


class PromptError(InputError):
    """One prompt of a batch can't be used. The arguments are its number, from 1, and why."""

    def __str__(self) -> str:
        return f"Prompt {self.args[0]} {self.args[1]}"


class TemplateRefusalError(PromptError):
    """The chat template does not take the messages in this form."""


@contextmanager
def among(kind: str) -> Iterator[None]:
    """An error about one prompt says which set it is in."""
    try:
        yield
    except PromptError as error:
        raise InputError(f"Among the {kind} prompts: {error}") from error


class ModelError(EndlensError, ValueError):
    """A model can't be loaded, or can't be read exactly."""

    exit_code = 3


class ArtifactError(EndlensError, ValueError):
    """A trace, lens, guard or result is damaged, foreign, or made for another model."""

    exit_code = 4


class ResourceError(EndlensError, OSError):
    """The machine lacks something: network, memory, disk space or a writable folder."""

    exit_code = 5


class MissingExtraError(EndlensError, ImportError):
    exit_code = 6

    def __init__(self, feature: str, extra: str) -> None:
        super().__init__(feature, extra)

    def __str__(self) -> str:
        feature, extra = self.args
        return (
            f"{feature} needs the '{extra}' extra. "
            f'In a clone of endlens, run: pip install ".[{extra}]"'
        )
