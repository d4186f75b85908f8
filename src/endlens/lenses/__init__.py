"""Maps from a state and its layer to a predicted endpoint."""

from endlens.lenses.endpoint import EndpointLens
from endlens.lenses.lens import Lens, LogitLens
from endlens.lenses.loading import load_lens
from endlens.lenses.tuned import TunedLens

__all__ = ["EndpointLens", "Lens", "LogitLens", "TunedLens", "load_lens"]
