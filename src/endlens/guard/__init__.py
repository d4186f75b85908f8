"""A model and a detector, at run time."""

from endlens.guard.guard import Guard
from endlens.guard.replies import Reply, ReplyStream, Wait, Work
from endlens.scoring import Span, Verdict

__all__ = ["Guard", "Reply", "ReplyStream", "Span", "Verdict", "Wait", "Work"]
