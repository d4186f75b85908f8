"""Read a language model's residual stream as a flight toward its final state."""

import lazy_loader

# The public names are in __init__.pyi. Each is imported on first use, so `--help` loads no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
