"""The central value, and its store on disk."""

from endlens.trace.trace import MixerKind, Positions, Trace

__all__ = ["MixerKind", "Positions", "Trace"]
