"""Work on several layers at once. Their matrices are too small for threads to share one well."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

T = TypeVar("T")

_MOST_AT_ONCE = 4  # each holds a layer's states


def each_layer(work: Callable[[int], T], layers: Sequence[int]) -> Iterator[T]:
    """`map`, with torch's threads divided among a few calls."""
    threads = torch.get_num_threads()
    workers = min(threads, len(layers), _MOST_AT_ONCE)
    if workers < 2:
        yield from map(work, layers)
        return

    def take_a_share() -> None:
        torch.get_num_threads()  # a thread's first call sets it up, which would undo the next
        torch.set_num_threads(threads // workers)

    try:
        with ThreadPoolExecutor(workers, initializer=take_a_share) as pool:
            yield from pool.map(work, layers)
    finally:
        torch.set_num_threads(threads)  # it is also what new threads start with
