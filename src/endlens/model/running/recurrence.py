"""Recurrent mixers for segments that lie side by side in one row.

The mixer's own code runs on a few segments at a time, a row each, from the states that their
prefixes left. A segment that nothing goes on from may be padded on the right.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from endlens.model.running.runner import Runner
from endlens.model.running.segments import Segment, padded_batches, padded_rows

Mix = Callable[[Tensor, Tensor, Any], Tensor]
"""From the places of some rows' tokens, as [row, token], their inputs and a cache, to outputs."""

# In tokens: what a row's state costs, what one more call does, and the largest batch.
_ROW_COST, _CALL_COST, _MOST_COST = 16, 32, 512


class Recurrence:
    def __init__(self, runner: Runner, segments: Sequence[Segment], places: Sequence[int]) -> None:
        self._config = runner.config
        at = dict(zip(segments, places, strict=True))
        self._batches: list[tuple[list[Segment], Tensor]] = []
        order, done = np.empty(sum(map(len, segments)), dtype=np.int64), 0
        for batch in _batches(segments):
            rows = padded_rows([np.arange(at[each], at[each] + len(each)) for each in batch])
            self._batches.append((batch, runner.tensor(rows)))
            for each in batch:
                order[at[each] : at[each] + len(each)] = range(done, done + len(each))
                done += rows.shape[1]
        self._order = runner.tensor(order)
        for segment in segments:
            segment.state = {}

    def mix(self, layer: int, stream: Tensor, mix: Mix) -> Tensor:
        parts = []
        for batch, rows in self._batches:
            rows = rows.to(stream.device)
            resumes = len(batch[0].slots) > len(batch[0])
            cache = DynamicCache(config=self._config) if resumes or batch[0].keeps_state else None
            if resumes:
                _restore(cache, layer, [each.state_before for each in batch])
            parts.append(mix(rows, stream[0, rows], cache).flatten(0, 1))
            if batch[0].keeps_state:
                _save(cache, layer, [each.state for each in batch])
        return torch.cat(parts).index_select(0, self._order.to(stream.device))[None]


def _batches(segments: Sequence[Segment]) -> Iterator[list[Segment]]:
    groups: dict[tuple[int, int, bool], list[Segment]] = defaultdict(list)
    last_wave = max(each.wave for each in segments) + 1
    for each in segments:
        place = (each.wave, len(each)) if each.keeps_state else (last_wave, 0)
        groups[*place, len(each.slots) > len(each)].append(each)
    for _, group in sorted(groups.items()):
        yield from padded_batches(
            group, lambda each: (len(each), 0), lambda n, _: n + _ROW_COST, _CALL_COST, _MOST_COST
        )


def _restore(cache: Any, layer: int, states: list[dict[Any, Tensor]]) -> None:
    for key in (key for key in states[0] if key[0] == layer):
        _, kind, index = key
        joined = torch.cat([state[key] for state in states])
        update = cache.update_conv_state if kind == "conv" else cache.update_recurrent_state
        update(joined, layer, index)


def _save(cache: Any, layer: int, states: list[dict[Any, Tensor]]) -> None:
    held = cache.layers[layer]
    for kind, tensors in (("conv", held.conv_states), ("recurrent", held.recurrent_states)):
        for index, tensor in tensors.items():
            for state, row in zip(states, () if tensor is None else tensor.split(1), strict=False):
                # A view would keep the whole batch's state alive.
                state[layer, kind, index] = row.clone() if len(states) > 1 else row
