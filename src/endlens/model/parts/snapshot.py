"""Enough of a model to tell, in a few milliseconds, whether its owner has changed it."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

_SAMPLES = 16
_BUILT_IN = frozenset(vars(nn.Module())) | {"_output_capturing_hooks_installed"}
_PLAIN = (bool, int, float, str, type(None))


@dataclass(frozen=True)
class Snapshot:
    modules: list[nn.Module]
    tensors: list[tuple[object, ...]]
    settings: list[object]
    """Such as a config's fields, and whether an adapter is on."""

    @classmethod
    def of(cls, network: nn.Module) -> Self:
        modules = list(network.modules())
        held = (t for m in modules for t in (*m._parameters.values(), *m._buffers.values()))
        owners: list[Any] = [network.config, network.config.get_text_config(decoder=True)]  # type: ignore[operator, union-attr]
        # A user's module may count its calls. It runs as it is, so its settings act anyway.
        owners += [m for m in modules if type(m).__module__.startswith(("transformers", "peft"))]
        settings = [
            (name, repr(value))
            for owner in owners
            for name, value in vars(owner).items()
            if name not in _BUILT_IN and _is_plain(value)
        ]
        return cls(modules, [_marks(tensor) for tensor in held if tensor is not None], [*settings])


def _is_plain(value: object) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, _PLAIN)


def _marks(tensor: Tensor) -> tuple[object, ...]:
    if tensor.is_meta or type(tensor) not in (Tensor, nn.Parameter):
        return tensor.shape, tensor.dtype, tensor.device, tensor.is_meta or id(tensor)
    # An edit through `.data` leaves the version as it was.
    flat = tensor.detach().reshape(-1)
    sample = flat[:: len(flat) // _SAMPLES + 1].clone(memory_format=torch.contiguous_format)
    version = 0 if tensor.is_inference() else tensor._version
    return tensor.data_ptr(), tensor.dtype, version, sample.view(torch.uint8).tolist()
