"""Enough of a model to tell, in a few milliseconds, whether its owner has changed it."""

from collections import defaultdict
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
    samples: list[bytes]
    """An edit through `.data` leaves a tensor's version as it was."""
    settings: list[object]
    """Such as a config's fields, and whether an adapter is on."""

    @classmethod
    def of(cls, network: nn.Module) -> Self:
        modules = list(network.modules())
        held = (t for m in modules for t in (*m._parameters.values(), *m._buffers.values()))
        tensors = [tensor for tensor in held if tensor is not None]
        owners: list[Any] = [network.config, network.config.get_text_config(decoder=True)]  # type: ignore[operator, union-attr]
        # A user's module may count its calls. It runs as it is, so its settings act anyway.
        owners += [m for m in modules if type(m).__module__.startswith(("transformers", "peft"))]
        settings = [
            (name, repr(value))
            for owner in owners
            for name, value in vars(owner).items()
            if name not in _BUILT_IN and _is_plain(value)
        ]
        return cls(modules, list(map(_marks, tensors)), _samples(tensors), [*settings])


def _is_plain(value: object) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, _PLAIN)


def _is_ordinary(tensor: Tensor) -> bool:
    return not tensor.is_meta and type(tensor) in (Tensor, nn.Parameter)


def _marks(tensor: Tensor) -> tuple[object, ...]:
    if not _is_ordinary(tensor):
        return tensor.shape, tensor.dtype, tensor.device, tensor.is_meta or id(tensor)
    return tensor.data_ptr(), tensor.dtype, 0 if tensor.is_inference() else tensor._version


def _samples(tensors: list[Tensor]) -> list[bytes]:
    alike = defaultdict(list)  # so that a GPU is waited for once
    for tensor in filter(_is_ordinary, tensors):
        flat = tensor.detach().reshape(-1)
        alike[flat.device, flat.dtype].append(flat[:: len(flat) // _SAMPLES + 1])
    return [torch.cat(each).cpu().view(torch.uint8).numpy().tobytes() for each in alike.values()]
