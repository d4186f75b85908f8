"""The only code that touches transformers: text to tokens, and tokens to states."""

from endlens.model.model import Model

__all__ = ["Model"]
