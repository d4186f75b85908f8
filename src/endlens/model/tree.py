"""The fast path for softmax attention: many sequences as one row, with a tree-shaped mask.

The trie is cut into packs. Between packs the cache keeps only the ancestors of the nodes still
to come, so every node is computed exactly once and no padding exists.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from endlens.model.cache import keep_keys, roomy_cache
from endlens.model.packing import Trie
from endlens.model.recorder import Recorder, Wanted
from endlens.model.runner import Feed
from endlens.model.tokens import Ids
from endlens.progress import Advance

OnPack = Callable[[DynamicCache, int], None]


def read_tree(
    recorder: Recorder,
    wanted: Sequence[Wanted],
    pack_size: int,
    advance: Advance,
    on_pack: OnPack | None = None,
) -> Trie:
    trie = Trie.of([item.ids for item in wanted])
    nodes = np.concatenate(
        [path[item.start :] for path, item in zip(trie.paths, wanted, strict=True)]
    )
    rows = np.concatenate([item.between(0, len(item.ids))[1] for item in wanted])
    order = np.argsort(nodes, kind="stable")
    nodes, rows = nodes[order], rows[order]
    leaves = np.sort([path[-1] for path in trie.paths])
    cache = DynamicCache() if on_pack or len(trie) > pack_size else None
    keys = np.empty(0, dtype=np.int64)
    for start, stop in trie.packs(pack_size):
        queries = np.arange(start, stop)
        keys = np.concatenate([keys, queries])
        first, last = np.searchsorted(nodes, [start, stop])
        feed = Feed(
            trie.tokens[None, start:stop],
            nodes[first:last] - start,
            cache,
            trie.depths[None, start:stop],
            torch.from_numpy(trie.sees(queries, keys)),
        )
        recorder.run(feed, rows[first:last])
        if cache is not None:
            if on_pack:
                on_pack(cache, stop - start)
            needed = np.flatnonzero(trie.ends[keys] > stop)
            if len(needed) < len(keys):
                keys = keys[needed]
                keep_keys(cache, needed)
        advance(int(np.diff(np.searchsorted(leaves, [start, stop]))[0]))
    return trie


class TreeDecoder:
    """Live sequences over one flat cache. They can join and leave at any step."""

    def __init__(self, recorder: Recorder, pack_size: int) -> None:
        self._recorder, self._pack_size = recorder, pack_size
        self._cache = roomy_cache()
        self._sees = torch.zeros(0, 0, dtype=torch.bool)

    @property
    def cached_tokens(self) -> int:
        return int(self._sees.any(dim=0).sum())

    def admit(self, wanted: Sequence[Wanted]) -> Tensor:
        """Prefill more sequences, after the live ones. Returns their endpoints."""
        self._drop_unseen_keys()

        def stash(pack: DynamicCache, count: int) -> None:
            for i, layer in enumerate(pack.layers):
                self._cache.update(layer.keys[:, :, -count:], layer.values[:, :, -count:], i)

        trie = read_tree(self._recorder, wanted, self._pack_size, lambda _: None, stash)
        leaves = np.array([path[-1] for path in trie.paths])
        sees = torch.from_numpy(trie.sees(leaves, np.arange(len(trie))))
        self._sees = torch.block_diag(self._sees, sees)
        return self._recorder.states[[item.row for item in wanted], -1]

    def keep(self, rows: Ids) -> None:
        self._sees = self._sees[rows]
        if self.cached_tokens < 0.75 * self._sees.shape[1]:
            self._drop_unseen_keys()

    def step(self, tokens: Ids) -> Tensor:
        """Append one token to each live sequence. Returns their endpoints."""
        positions = self._sees.sum(dim=1).numpy()
        self._sees = torch.cat([self._sees, torch.eye(len(tokens), dtype=torch.bool)], dim=1)
        feed = Feed(tokens[None], np.arange(len(tokens)), self._cache, positions[None], self._sees)
        return self._recorder.run(feed, np.full(len(tokens), -1))

    def _drop_unseen_keys(self) -> None:
        seen = np.flatnonzero(self._sees.any(dim=0).numpy())
        self._sees = self._sees[:, seen]
        keep_keys(self._cache, seen)
