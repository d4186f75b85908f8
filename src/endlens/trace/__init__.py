"""The central value, and its store on disk."""

from endlens.trace.trace import MixerKind, Positions, Trace, Written

__all__ = ["MixerKind", "Positions", "Trace", "Written"]
