"""What made a result."""

import hashlib
import json
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from typing import Self

from endlens.identity import Identity

_LIBRARIES = ("endlens", "torch", "transformers", "scikit-learn", "numpy")


@dataclass(frozen=True)
class Provenance:
    model: Identity
    seed: int | None
    """None if nothing was drawn at random."""
    versions: dict[str, str]
    inputs: dict[str, str]
    """A digest of each."""
    command: str | None = None

    @classmethod
    def of(cls, model: Identity, seed: int | None, **inputs: object) -> Self:
        digests = {name: digest(value) for name, value in inputs.items() if value is not None}
        return cls(model, seed, dict(_versions()), digests)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:16]


@cache
def _versions() -> dict[str, str]:
    return {name: version(name) for name in _LIBRARIES}
