"""Attention for segments that lie side by side in one row.

A tile is some queries and the keys that they can see. Segments with a long common prefix share a
tile, so that its keys are fetched once. Tiles of like shape run as one padded batch.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from endlens.batching import Ids, shared_length
from endlens.model.running.pool import KeyPool
from endlens.model.running.segments import Segment, padded_batches, padded_rows

Attend = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""From queries, keys and values as [row, head, token, size] and a bias, to [row, token, ...]."""

_MOST_QUERIES = 128
# In query-key pairs: the cost of fetching a key, of one more call, and of the largest batch.
_KEY_COST, _CALL_COST, _MOST_COST = 12, 4000, 1 << 17


def _cost(queries: int, keys: int) -> int:
    return (queries + _KEY_COST) * keys


@dataclass
class _Tile:
    first: int
    """Its first query's place in the row. The others follow it."""
    queries: int = 0
    keys: int = 0
    slots: list[Ids] = field(default_factory=list)
    members: list[tuple[int, Ids]] = field(default_factory=list)
    """Of each: how many queries it has, and the column of each key that its last query sees."""

    def add(self, queries: int, slots: Ids, shared: int) -> None:
        columns = np.arange(self.keys - shared, self.keys - shared + len(slots))
        if shared:
            columns[:shared] = self.members[-1][1][:shared]
        self.members.append((queries, columns))
        self.slots.append(slots[shared:])
        self.queries += queries
        self.keys += len(slots) - shared


class Tiles:
    def __init__(self, segments: Sequence[Segment], window: int | None, like: Tensor) -> None:
        batches = list(
            padded_batches(
                _tiles(segments, window),
                lambda tile: (tile.queries, tile.keys),
                _cost,
                _CALL_COST,
                _MOST_COST,
            )
        )
        self._batches = [_Batch(batch, window, like) for batch in batches]
        # Where each query of the row lies among the padded batches' results.
        order, done = np.empty(like.shape[2], dtype=np.int64), 0
        for batch in batches:
            for tile in batch:
                order[tile.first : tile.first + tile.queries] = range(done, done + tile.queries)
                done += batch[-1].queries
        self._in_order = done == len(order) and bool((order == np.arange(done)).all())
        self._order = torch.from_numpy(order).to(like.device)

    def attend(self, queries: Tensor, pool: KeyPool, layer: int, attend: Attend) -> Tensor:
        """[token, head, size], from the same."""
        parts = []
        for batch in self._batches:
            keys, values = pool.read(layer, batch.slots)
            asked = (
                queries[batch.span] if batch.span else queries.index_select(0, batch.queries)
            ).unflatten(0, (len(keys), -1))
            parts.append(attend(asked.transpose(1, 2), keys, values, batch.bias).flatten(0, 1))
        joined = parts[0] if len(parts) == 1 else torch.cat(parts)
        return joined if self._in_order else joined.index_select(0, self._order)


class _Batch:
    def __init__(self, tiles: list[_Tile], window: int | None, like: Tensor) -> None:
        slots = padded_rows([np.concatenate(tile.slots) for tile in tiles])
        queries = padded_rows([np.arange(t.first, t.first + t.queries) for t in tiles])
        sees = np.zeros((*queries.shape, slots.shape[1]), dtype=bool)
        for seen, tile in zip(sees, tiles, strict=True):
            row = 0
            for count, columns in tile.members:
                behind = np.arange(len(columns) - count, len(columns))[:, None]
                behind = behind - np.arange(len(columns))
                seen[row : row + count, columns] = (behind >= 0) & (behind < (window or np.inf))
                row += count
        flat = queries.ravel()
        is_run = bool((np.diff(flat) == 1).all())
        self.span = slice(int(flat[0]), int(flat[-1]) + 1) if is_run else None
        self.slots, self.queries = (torch.from_numpy(x).to(like.device) for x in (slots, flat))
        hidden = torch.from_numpy(~sees[:, None]).to(like.device)
        self.bias = like.new_zeros(hidden.shape).masked_fill_(hidden, torch.finfo(like.dtype).min)


def _tiles(segments: Sequence[Segment], window: int | None) -> list[_Tile]:
    tiles: list[_Tile] = []
    previous, place = segments[0].slots[:0], 0
    for count, slots in _pieces(segments, window):
        shared = shared_length(previous, slots)
        tile = tiles[-1] if tiles else None
        if not (
            tile
            and tile.queries + count <= _MOST_QUERIES
            and _cost(tile.queries + count, tile.keys + len(slots) - shared)
            <= _cost(tile.queries, tile.keys) + _cost(count, len(slots))
        ):
            tiles.append(tile := _Tile(place))
            shared = 0
        tile.add(count, slots, shared)
        previous, place = slots, place + count
    return tiles


def _pieces(segments: Sequence[Segment], window: int | None) -> Iterator[tuple[int, Ids]]:
    """Runs of queries, each with the slots that it can see."""
    for segment in segments:
        total = len(segment.slots)
        for first in range(total - len(segment), total, _MOST_QUERIES):
            stop = min(first + _MOST_QUERIES, total)
            yield stop - first, segment.slots[max(first + 1 - window, 0) if window else 0 : stop]
