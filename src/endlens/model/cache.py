"""The flat key-value cache of the tree lane."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, DynamicLayer

from endlens.model.tokens import Ids

_SPARE_TOKENS = 256


def roomy_cache() -> DynamicCache:
    """A cache that appends in place. The usual one copies all that it holds at every step."""
    cache = DynamicCache()
    cache.layer_class_to_replicate = _RoomyLayer
    return cache


def keep_keys(cache: DynamicCache, kept: Ids) -> None:
    index = torch.from_numpy(kept)
    for layer in cache.layers:
        index = index.to(layer.keys.device)
        layer.keys = layer.keys.index_select(-2, index)
        layer.values = layer.values.index_select(-2, index)


class _RoomyLayer(DynamicLayer):  # type: ignore[misc]
    keys: Tensor
    values: Tensor

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        self.keys, self.values = _appended(self.keys, keys), _appended(self.values, values)
        return self.keys, self.values


def _appended(held: Tensor, new: Tensor) -> Tensor:
    """`held` is the first tokens of a contiguous [1, head, token, size] buffer, or all of it."""
    _, heads, count, size = new.shape
    length = held.numel() // (heads * size)
    room = held.untyped_storage().nbytes() // (heads * size * held.itemsize)
    if length + count <= room:
        buffer = held.as_strided((room * heads * size,), (1,)).view(1, heads, room, size)
    else:
        buffer = new.new_empty(1, heads, length + count + _SPARE_TOKENS, size)
        buffer[:, :, :length] = held.view(1, heads, length, size)
    buffer[:, :, length : length + count] = new
    return buffer[:, :, : length + count]
