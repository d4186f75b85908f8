"""The map that a lens applies. Guard files hold one too, and are scored without `lenses`."""

from collections.abc import Mapping

from torch import Tensor
from torch.nn.functional import gelu


def predicted_endpoints(states: Tensor, parts: Mapping[str, Tensor]) -> Tensor:
    """An affine map, plus an MLP if it has one. With no parts, the identity."""
    if "weight" not in parts:
        return states
    affine = states + states @ parts["weight"] + parts["bias"]
    if "up" not in parts:
        return affine
    return affine + gelu(states @ parts["up"] + parts["up_bias"]) @ parts["down"]
