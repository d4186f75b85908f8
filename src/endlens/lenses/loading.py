"""Opening a lens file of any kind."""

from pathlib import Path

from endlens import artifacts
from endlens.lenses.endpoint import EndpointLens
from endlens.lenses.lens import Lens, LogitLens
from endlens.lenses.tuned import TunedLens

KINDS: dict[str, type[Lens]] = {kind.name: kind for kind in (LogitLens, TunedLens, EndpointLens)}


def load_lens(path: str | Path) -> Lens:
    tensors, fields = artifacts.load(path, "lens")
    return KINDS[fields["lens"]].restore(tensors, fields)
