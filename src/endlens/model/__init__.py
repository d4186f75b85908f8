"""The only code that touches transformers: text to tokens, and tokens to states."""

from endlens.model.model import Model
from endlens.model.parts.loading import multiplies_bfloat16
from endlens.model.running.engine import Running
from endlens.model.running.requests import Reader, Request, Sampling, Taps
from endlens.model.text.tokens import Tokens

__all__ = ["Model", "Reader", "Request", "Running", "Sampling", "Taps", "Tokens", "multiplies_bfloat16"]
