"""The keys and values of every token in use or cached. A token has one slot in each layer."""

import numpy as np
from torch import Tensor

from endlens.batching import Ids

_FEWEST_SLOTS = 512


class KeyPool:
    def __init__(self) -> None:
        self._capacity = 0
        self._free: list[int] = []
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}
        """Keys and values, as [slot, head, size]."""

    @property
    def spare_slots(self) -> int:
        return len(self._free)

    @property
    def slots_in_use(self) -> int:
        return self._capacity - len(self._free)

    def take(self, count: int) -> Ids:
        if count > len(self._free):
            grown = max(self._capacity + count, self._capacity * 3 // 2, _FEWEST_SLOTS)
            self._free[:0] = range(grown - 1, self._capacity - 1, -1)
            self._capacity = grown
        rest = len(self._free) - count
        taken = np.array(self._free[rest:][::-1], dtype=np.int64)
        del self._free[rest:]
        return taken

    def give_back(self, slots: Ids) -> None:
        self._free += slots[::-1].tolist()
        if not self.slots_in_use:
            self._capacity, self._free, self.layers = 0, [], {}

    def write(self, layer: int, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        held = self.layers.get(layer, (keys[:0], values[:0]))
        if len(held[0]) < self._capacity:
            held = self.layers[layer] = self._grown(held[0]), self._grown(held[1])
        slots = slots.to(keys.device)
        held[0].index_copy_(0, slots, keys)
        held[1].index_copy_(0, slots, values)

    def read(self, layer: int, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Keys and values as [row, head, token, size], from slots as [row, token]."""
        keys, values = self.layers[layer]
        flat = slots.view(-1).to(keys.device)
        return (
            keys.index_select(0, flat).view(*slots.shape, *keys.shape[1:]).transpose(1, 2),
            values.index_select(0, flat).view(*slots.shape, *values.shape[1:]).transpose(1, 2),
        )

    def _grown(self, buffer: Tensor) -> Tensor:
        grown = buffer.new_empty(self._capacity, *buffer.shape[1:])
        grown[: len(buffer)] = buffer
        return grown
