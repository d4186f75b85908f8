"""The fast path for models that a mask can't steer: recurrent mixers, windows, ALiBi.

A shared prefix is computed once, and its cache is forked for the sequences that go on from it.
The model makes its own masks. Batches hold similar lengths and are padded on the right, where
padding can't reach a state that is read.
"""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from endlens.model.packing import shared_length
from endlens.model.recorder import Recorder, Wanted
from endlens.model.runner import Feed, Watch
from endlens.model.tokens import Ids
from endlens.progress import Advance

_MAX_PADDING = 0.1
_MAX_FORKED_TOKENS = 16  # in packs: each row of a batch holds its own copy of the prefix's cache


def read_forks(
    recorder: Recorder, wanted: Sequence[Wanted], pack_size: int, advance: Advance, cached: bool
) -> None:
    pending: list[tuple[Sequence[Wanted], int, Any]] = [(wanted, 0, None)]
    while pending:
        group, done, cache = pending.pop()
        shared = _common_length(group) if cached and len(group) > 1 else done
        if shared > done:
            cache = _fork(cache, 1) if cache is not None else _new_cache(recorder)
            _read_batch(recorder, group, done, shared, cache, shared=True)
        branches = defaultdict(list)
        for item in group:
            branches[item.ids[shared : shared + 1].tobytes()].append(item)
        advance(len(branches.pop(b"", ())))
        rest: list[Wanted] = []
        for branch in branches.values():
            saved = (len(branch) - 1) * (_common_length(branch) - shared)
            # A pass of its own costs about an eighth of a full pack, however short it is.
            if cached and saved > pack_size // 8:
                pending.append((branch, shared, cache))
            else:
                rest += branch
        for batch in _similar_lengths(rest, shared, pack_size):
            forked = None if cache is None else _fork(cache, len(batch))
            _read_batch(recorder, batch, shared, len(batch[-1].ids), forked, shared=False)
            advance(len(batch))


class Lockstep:
    """Sequences decoded at one common position, so that no padding or mask exists.

    All are prefilled to the length of the shortest. A longer one is then fed the rest of its
    prompt while the others are fed their replies.
    """

    def __init__(
        self,
        recorder: Recorder,
        wanted: Sequence[Wanted],
        cached: bool,
        restart_at: int | None,
        watch: Watch | None = None,
    ) -> None:
        self._recorder, self._wanted, self._watch = recorder, list(wanted), watch
        self._cached, self._restart_at = cached, restart_at
        shortest = min(len(item.ids) for item in wanted)
        self._ids = np.stack([item.ids[:shortest] for item in wanted])
        self._cache: Any = None

    @property
    def length(self) -> int:
        return int(self._ids.shape[1])

    def prefill(self) -> Tensor:
        """The endpoints at the current length, computed from the start."""
        self._cache = _new_cache(self._recorder) if self._cached else None
        shared = min(_common_length(self._wanted), self.length - 1)
        if not (self._cached and len(self._ids) > 1 and shared):
            return self._feed(0)
        _read_batch(self._recorder, self._wanted, 0, shared, self._cache, shared=True)
        self._cache = _fork(self._cache, len(self._ids))
        return self._feed(shared)

    def keep(self, rows: Ids) -> None:
        self._ids, self._wanted = self._ids[rows], [self._wanted[row] for row in rows]
        if self._cache is not None and len(rows):
            self._cache.reorder_cache(torch.from_numpy(rows))

    def step(self, tokens: Ids) -> Tensor:
        self._ids = np.concatenate([self._ids, tokens[:, None]], axis=1)
        if self._cache is None or self.length == self._restart_at:
            return self.prefill()
        return self._feed(self.length - 1)

    def _feed(self, first: int) -> Tensor:
        ids = self._ids[:, first:]
        picks = np.arange(1, len(ids) + 1) * ids.shape[1] - 1
        rows = np.array([w.row if len(w.ids) == self.length else -1 for w in self._wanted])
        return self._recorder.run(_feed(ids, picks, first, self._cache), rows, self._watch)


def _read_batch(
    recorder: Recorder, batch: Sequence[Wanted], first: int, stop: int, cache: Any, shared: bool
) -> None:
    """Run tokens [first, stop): once for the whole batch if they are `shared`, else a row each."""
    rows_in = batch[:1] if shared else batch
    padded = [np.pad(w.ids[first:stop], (0, max(stop - len(w.ids), 0)), "edge") for w in rows_in]
    spans = [item.between(first, stop) for item in batch]
    stride = 0 if shared else stop - first
    picks = np.concatenate([at - first + i * stride for i, (at, _) in enumerate(spans)])
    rows = np.concatenate([rows for _, rows in spans])
    recorder.run(_feed(np.stack(padded), picks, first, cache), rows)


def _feed(ids: Ids, picks: Ids, first: int, cache: Any) -> Feed:
    if cache is None:
        return Feed(ids, picks)
    return Feed(ids, picks, cache, np.tile(np.arange(first, first + ids.shape[1]), (len(ids), 1)))


def _similar_lengths(items: list[Wanted], done: int, pack_size: int) -> Iterator[list[Wanted]]:
    batch: list[Wanted] = []
    real = 0
    for item in sorted(items, key=lambda item: len(item.ids)):
        rows, width = len(batch) + 1, len(item.ids) - done
        padding = rows * width - real - width
        if batch and (
            rows * width > pack_size
            or rows * len(item.ids) > _MAX_FORKED_TOKENS * pack_size
            or padding > _MAX_PADDING * pack_size
        ):
            yield batch
            batch, real = [], 0
        batch.append(item)
        real += width
    if batch:
        yield batch


def _common_length(group: Sequence[Wanted]) -> int:
    return min(shared_length(group[0].ids, item.ids) for item in group)


def _new_cache(recorder: Recorder) -> DynamicCache:
    return DynamicCache(config=recorder.runner.config)


def _fork(cache: Any, rows: int) -> Any:
    forked = copy.deepcopy(cache)  # recurrent caches change in place
    if rows > 1:
        forked.reorder_cache(torch.zeros(rows, dtype=torch.long))
    return forked
