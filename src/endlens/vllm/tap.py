"""In the worker: from each step's states to rows of scores, outside the compiled graph."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from endlens.scoring import Judge
from endlens.vllm.marks import Delivery, Order

_SCORED_AT_ONCE = 1024  # vLLM has given all the memory that it could to its cache


class Tap:
    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self._states: list[Tensor] = []
        self._places: dict[int, dict[str, tuple[int, int]]] = {}
        self._count = 0

    def take(
        self, order: Order, requests: Sequence[str], edges: Sequence[int], layers: Sequence[Tensor]
    ) -> Callable[[], Delivery] | None:
        """`edges` part each layer's [token, width] among the requests. The call that is returned
        waits for the device, so this one need not."""
        total = edges[-1]
        # Sequence parallelism would leave each worker a part. Then the scores are missing.
        if len(layers) == len(self._judge.scorer.layers) and len(layers[0]) >= total:
            spans = pairwise(self._count + edge for edge in edges)
            self._places[order.step] = dict(zip(requests, spans, strict=True))
            self._states.append(torch.stack([each[:total] for each in layers], dim=1))
            self._count += total
        if not (order.is_due and self._states):
            return None
        states, places = torch.cat(self._states), self._places
        self._states, self._places, self._count = [], {}, 0
        rows = torch.cat(list(map(self._judge.scorer, states.split(_SCORED_AT_ONCE))))
        wanted = rows, states[: None if order.wants_states else 0, -1:]
        copies = [each.float().to("cpu", non_blocking=each.is_cuda) for each in wanted]
        done = torch.cuda.current_stream().record_event() if states.is_cuda else None

        def deliver() -> Delivery:
            if done:
                done.synchronize()
            return Delivery(self._judge.digest, places, *(each.numpy() for each in copies))

        return deliver
