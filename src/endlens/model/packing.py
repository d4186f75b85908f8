"""Token sequences as a trie, so that each shared prefix is computed once.

Nodes are numbered depth first. A node's descendants are then the nodes after it and before its
`end`, so "j is an ancestor of i" is two comparisons, and any run of nodes can be a pack.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.typing import NDArray

from endlens.model.tokens import Ids


def shared_length(first: Ids, second: Ids) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length


def prefix_order(sequences: Sequence[Ids]) -> list[int]:
    """Indices in an order that puts sequences with a common prefix side by side."""
    return sorted(range(len(sequences)), key=lambda i: sequences[i].tobytes())


def batches_by_size(order: Sequence[int], sizes: Sequence[int], budget: int) -> Iterator[list[int]]:
    """Runs of `order` whose sizes stay within the budget. One larger item is a run of its own."""
    batch: list[int] = []
    used = 0
    for index in order:
        if batch and used + sizes[index] > budget:
            yield batch
            batch, used = [], 0
        batch.append(index)
        used += sizes[index]
    if batch:
        yield batch


@dataclass(frozen=True, eq=False)
class Trie:
    tokens: Ids
    depths: Ids
    ends: Ids
    paths: list[Ids]
    """For each sequence, in the order given, the node of each of its tokens."""

    @classmethod
    def of(cls, sequences: Sequence[Ids]) -> Self:
        nothing = np.empty(0, dtype=np.int64)
        paths = [nothing] * len(sequences)
        tokens, depths = [], []
        ends = np.empty(sum(map(len, sequences)), dtype=np.int64)
        previous, path, size = nothing, nothing, 0
        for index in prefix_order(sequences):
            sequence = sequences[index]
            shared = shared_length(previous, sequence)
            fresh = np.arange(size, size + len(sequence) - shared)
            size += len(fresh)
            paths[index] = path = np.concatenate([path[:shared], fresh])
            ends[path] = size
            tokens.append(sequence[shared:])
            depths.append(np.arange(shared, len(sequence)))
            previous = sequence
        return cls(np.concatenate(tokens), np.concatenate(depths), ends[:size], paths)

    def __len__(self) -> int:
        return len(self.tokens)

    def sees(self, queries: Ids, keys: Ids) -> NDArray[np.bool_]:
        """[query, key]: whether the key is the query or one of its ancestors."""
        return (keys <= queries[:, None]) & (queries[:, None] < self.ends[keys])

    def packs(self, size: int) -> Iterator[tuple[int, int]]:
        """Runs of at most `size` nodes, evenly long, since a short last pack runs slowly."""
        count = -(-len(self) // size)
        return pairwise(len(self) * i // count for i in range(count + 1))
