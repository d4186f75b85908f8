"""The only code that touches transformers: text to tokens, and tokens to states."""

from endlens.model.forcing import Forced, with_forced_answers
from endlens.model.model import Model
from endlens.model.parts.loading import multiplies_bfloat16
from endlens.model.replying import Decoding, Writing
from endlens.model.running.engine import Running
from endlens.model.running.requests import Patch, Reader, Request, Sampling, Site, Taps
from endlens.model.running.sites import Sites
from endlens.model.text.extents import Located, located
from endlens.model.text.tokens import Encoder, Tokens
from endlens.model.weighing import exclusive_chances

__all__ = [
    "Decoding",
    "Encoder",
    "Forced",
    "Located",
    "Model",
    "Patch",
    "Reader",
    "Request",
    "Running",
    "Sampling",
    "Site",
    "Sites",
    "Taps",
    "Tokens",
    "Writing",
    "exclusive_chances",
    "located",
    "multiplies_bfloat16",
    "with_forced_answers",
]
