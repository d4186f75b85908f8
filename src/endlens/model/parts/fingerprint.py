"""Digests that tell one set of weights from another."""

import hashlib
from collections.abc import Iterable, Sequence

import torch
from accelerate.utils import align_module_device
from torch import nn

from endlens.model.parts.anatomy import own_weights

_STRIDE = 251  # a prime below any real width, so that the sample meets every row and column
_WHOLE_BELOW = 1 << 16


def weight_digests(outside: Sequence[nn.Module], blocks: Sequence[nn.Module]) -> tuple[str, ...]:
    return (_digest(outside), *(_digest([block]) for block in blocks))


def _digest(roots: Iterable[nn.Module]) -> str:
    signs, values = hashlib.sha256(), hashlib.sha256()
    for module in (module for root in roots for module in root.modules()):
        with align_module_device(module):  # brings back offloaded weights
            for weight in own_weights(module):
                flat = weight.detach().flatten()
                sample = flat[:: _STRIDE if len(flat) > _WHOLE_BELOW else 1].cpu()
                if sample.dtype == torch.int32:  # several weights each, which rounding would lose
                    sample = sample.contiguous().view(torch.int8)
                sample = sample.bfloat16()
                signs.update(sample.signbit().numpy().data)
                values.update(sample.contiguous().view(torch.int16).numpy().data)
    return f"{signs.hexdigest()[:12]}-{values.hexdigest()[:12]}"
