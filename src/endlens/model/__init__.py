"""The only code that touches transformers: text to tokens, and tokens to states."""

from endlens.model.model import Model
from endlens.model.parts.loading import multiplies_bfloat16
from endlens.model.running.engine import Running
from endlens.model.running.requests import Reader, Request, Sampling, Taps
from endlens.model.text.extents import Located, located
from endlens.model.text.tokens import Encoder, Tokens

__all__ = [
    "Encoder",
    "Located",
    "Model",
    "Reader",
    "Request",
    "Running",
    "Sampling",
    "Taps",
    "Tokens",
    "located",
    "multiplies_bfloat16",
]
