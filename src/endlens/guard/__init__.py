"""A model and a detector, at run time."""

from endlens.guard.guard import Guard, ReplyStream
from endlens.guard.verdict import Reply, Span, Verdict

__all__ = ["Guard", "Reply", "ReplyStream", "Span", "Verdict"]
