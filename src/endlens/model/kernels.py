"""Two faster ways to do, on a CPU, what the model's own code asks of torch.

Matrix products use copies of the weights in oneDNN's layout, which it would otherwise rebuild
on every call. Attention under a tree mask runs on a few queries at a time, over only the keys
that those can see. Both are swapped in for the calling thread alone; the model is not touched.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

MAX_PACKED_BYTES = 1 << 30
_TILE_HEIGHTS = (4, 8, 16, 32, 64, 192)
# In query-key pairs: the cost of fetching a key, and of one more call.
_KEY_COST, _CALL_COST = 4, 800


def multiplies_bfloat16() -> bool:
    return bool(torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported())


class PackedWeights:
    def __init__(self, blocks: Sequence[nn.Module]) -> None:
        self._blocks = blocks
        self._copies: dict[Tensor, tuple[int, Tensor]] = {}

    def refreshed(self, depth: int) -> dict[Tensor, Tensor]:
        """The packed copy of each weight that has one, in the first `depth` blocks."""
        packed, budget = {}, MAX_PACKED_BYTES if multiplies_bfloat16() else 0
        for module in (module for block in self._blocks[:depth] for module in block.modules()):
            if not _can_pack(module) or module.weight.nbytes > budget:  # type: ignore[operator]
                continue
            weight: Any = module.weight
            budget -= weight.nbytes
            # An edit through `.data` leaves no other sign, and a stale copy would be silent.
            checksum = int(weight.detach().view(torch.int64).sum()) + weight._version
            if self._copies.get(weight, (None,))[0] != checksum:
                copy = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 256)
                self._copies[weight] = checksum, copy
            packed[weight] = self._copies[weight][1]
        return packed

    def release(self) -> None:
        self._copies = {}


def _can_pack(module: nn.Module) -> bool:
    return (
        isinstance(module, nn.Linear)
        and type(module.weight) is nn.Parameter
        and not module.weight.is_inference()
        and module.weight.dtype == torch.bfloat16
        and module.weight.is_cpu
        and module.weight.is_contiguous()
        and module.weight.shape[1] % 4 == 0
        and module.weight.numel() >= 1 << 16
    )


@dataclass(frozen=True)
class _Tile:
    queries: slice
    keys: slice | Tensor
    bias: Tensor
    _rows: dict[tuple[int, int], Tensor] = field(default_factory=dict)
    _biases: dict[int, Tensor] = field(default_factory=dict)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        """[1, query, head, size]. Heads that share their keys go as one taller head."""
        heads, shared = query.shape[1], key.shape[1]
        if (group := heads // shared) not in self._biases:
            self._biases[group] = self.bias.repeat(1, 1, group, 1)
        read = functional.scaled_dot_product_attention(
            query[:, :, self.queries].reshape(1, shared, -1, query.shape[-1]),
            self._keys_of(key),
            self._keys_of(value),
            **{**options, "attn_mask": self._biases[group]},
        )
        return read.reshape(1, heads, -1, read.shape[-1]).transpose(1, 2)

    def _keys_of(self, tensor: Tensor) -> Tensor:
        if isinstance(self.keys, slice):
            return tensor[:, :, self.keys]
        # Gathering whole rows of a matrix is twice as fast as gathering along an inner axis.
        _, heads, length, size = tensor.shape
        pitch = tensor.stride(1) // size
        if (heads, pitch) not in self._rows:
            self._rows[heads, pitch] = (torch.arange(heads)[:, None] * pitch + self.keys).flatten()
        matrix = tensor.as_strided(((heads - 1) * pitch + length, size), (size, 1))
        return matrix.index_select(0, self._rows[heads, pitch]).view(1, heads, -1, size)


def _in_rows(tensor: Tensor) -> Tensor:
    """The same values, with each head's keys side by side. There may be room between heads."""
    fits = tensor[0, 0].is_contiguous() and tensor.stride(1) % tensor.shape[-1] == 0
    return tensor if fits else tensor.contiguous()


class CpuKernels(TorchFunctionMode):
    def __init__(self, packed: dict[Tensor, Tensor], bias: Tensor | None) -> None:
        super().__init__()
        self._packed, self._bias = packed, bias
        self._unrepeated = WeakTensorKeyDictionary()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear and len(args) == 3:
            given, weight, bias = args
            if (copy := self._packed.get(weight)) is not None and given.dtype == weight.dtype:
                return torch.ops.mkldnn._linear_pointwise(given, copy, bias, "none", [], "")
        elif func is functional.scaled_dot_product_attention and self._is_tree(args, kwargs):
            query, key, value = args
            # Regrouping copies the queries to read fewer keys, which pays when decoding.
            few_queries = 2 * query.shape[2] < key.shape[2]
            if few_queries and key in self._unrepeated and value in self._unrepeated:
                key, value = self._unrepeated[key], self._unrepeated[value]
            key, value = _in_rows(key), _in_rows(value)
            parts = [tile.attend(query, key, value, kwargs) for tile in self._tiles]
            return torch.cat(parts, dim=1).transpose(1, 2)
        elif func is Tensor.reshape and args[0].ndim == 5 and args[0].stride(2) == 0:
            # Grouped-query attention is copying each head's keys for every head of its group.
            repeated = func(*args, **kwargs)
            if repeated.shape[2:] == args[0].shape[3:]:
                self._unrepeated[repeated] = args[0][:, :, 0]
            return repeated
        return func(*args, **kwargs)

    def _is_tree(self, args: Any, kwargs: dict[str, Any]) -> bool:
        return self._bias is not None and len(args) == 3 and kwargs.get("attn_mask") is self._bias

    @cached_property
    def _tiles(self) -> list[_Tile]:
        assert self._bias is not None
        sees = (self._bias[0, 0] == 0).numpy()

        def keys_by_tile(height: int) -> Any:
            return np.logical_or.reduceat(sees, np.arange(0, len(sees), height))

        def cost(height: int) -> int:
            keys = keys_by_tile(height)
            return int(keys.sum()) * (min(height, len(sees)) + _KEY_COST) + len(keys) * _CALL_COST

        height = min(_TILE_HEIGHTS, key=cost)
        tiles = []
        for i, seen in enumerate(map(np.flatnonzero, keys_by_tile(height))):
            span = slice(int(seen[0]), int(seen[-1]) + 1)
            dense = len(seen) > 0.8 * (span.stop - span.start)
            queries, keys = (
                slice(i * height, (i + 1) * height),
                span if dense else torch.tensor(seen),
            )
            tiles.append(_Tile(queries, keys, self._bias[:, :, queries, keys]))
        return tiles
