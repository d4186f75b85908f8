"""Read a language model's residual stream as a flight toward its final state."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from endlens._api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    # Lazy, so that `endlens --help` and the file readers load no torch.
    if name in _HOMES:
        return getattr(import_module(f"endlens.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'endlens' has no attribute {name!r}")

_HOMES = {"Model": "model", "Layout": "model", "is_refusal": "prompts.refusal"}
