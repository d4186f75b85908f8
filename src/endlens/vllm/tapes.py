"""Each request's rows of scores, and those of the blocks in vLLM's prefix cache."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.float32]


class Memo:
    """Rows by vLLM's hash of a block, which covers its whole prefix and the cache salt."""

    def __init__(self, block_size: int, blocks: int) -> None:
        self.block_size, self._capacity = block_size, blocks
        self._rows: OrderedDict[Hashable, Rows] = OrderedDict()

    def get(self, name: Hashable) -> Rows | None:
        return self._rows.get(name)

    def put(self, name: Hashable, rows: Rows) -> None:
        self._rows[name] = rows
        self._rows.move_to_end(name)
        if len(self._rows) > self._capacity:
            self._rows.popitem(last=False)


class Tape:
    """A row for each token from the first on, with no gap."""

    def __init__(self, memo: Memo, hashes: Sequence[Hashable]) -> None:
        self._memo, self._hashes = memo, hashes
        self._rows: Rows = np.empty(0, np.float32)
        self.length = self._remembered = 0

    def __getitem__(self, span: slice) -> Rows:
        return self._rows[: self.length][span]

    def write(self, start: int, rows: Rows) -> None:
        """Tokens before `start` that have no row came from the prefix cache. If the memo has lost
        one of them, nothing is written."""
        size = self._memo.block_size
        while self.length < start:
            block, known = divmod(self.length, size)
            kept = self._memo.get(self._hashes[block]) if block < len(self._hashes) else None
            if kept is None:
                return
            self._append(kept[known:])
        self._append(rows[self.length - start :])  # after preemption, tokens are read again
        for block in range(self._remembered, min(self.length // size, len(self._hashes))):
            self._memo.put(self._hashes[block], self[block * size : (block + 1) * size].copy())
            self._remembered += 1

    def _append(self, rows: Rows) -> None:
        stop = self.length + len(rows)
        if stop > len(self._rows):
            self._rows = np.resize(self._rows, (2 * stop, *rows.shape[1:]))
        if len(rows):
            self._rows[self.length : stop] = rows
        self.length = stop
