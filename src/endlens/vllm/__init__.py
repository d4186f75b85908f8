"""The guard inside vLLM, on the states that vLLM computes anyway.

The front end marks each request with where its messages lie. The worker turns states into rows of
scores, and the scheduler lets a token leave only once all before it have passed.
"""

import lazy_loader

# Each of vLLM's processes imports only its own part.
__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submod_attrs={"seam.offline": ["LLM"]})
