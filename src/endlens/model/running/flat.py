"""The fast lane: a step's segments side by side in one row, with no padding.

Everything that treats tokens one by one is the model's own code, on the whole row. Only what
crosses tokens is routed here: softmax attention to `tiles`, and recurrent mixers to `recurrence`.
"""

import copy
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from itertools import accumulate, count
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, DynamicCache

from endlens.model.parts.hooks import first_tensor, swapped
from endlens.model.running.lanes import attending_with
from endlens.model.running.pool import KeyPool
from endlens.model.running.products import Products
from endlens.model.running.recurrence import Recurrence
from endlens.model.running.runner import CACHE_NAMES, Pass, Runner
from endlens.model.running.segments import Segment
from endlens.model.running.tiles import Tiles

_NAME = "endlens"
_row: ContextVar["_Row | None"] = ContextVar("row", default=None)


class FlatLane:
    shares = together = True

    def __init__(self, runner: Runner, products: Products) -> None:
        self.runner, self.products = runner, products
        self.eager = runner.config._attn_implementation == "eager"
        layers = DynamicCache(config=runner.config).layers
        self.windows = [getattr(layer, "sliding_window", None) for layer in layers]
        mixers = {i: b.mixer for i, b in enumerate(runner.anatomy.blocks) if b.kind == "recurrent"}
        self.recurrent = bool(mixers)
        for layer, mixer in mixers.items():
            assert mixer is not None
            mixer.forward = partial(_mix, layer, mixer, mixer.forward)

    def without_sharing(self) -> Self:
        """For a mixer that can go on from a state only a token at a time, as Mamba's does."""
        lane = copy.copy(self)
        lane.shares = False
        return lane

    def batches(self, segments: Sequence[Segment]) -> Iterator[Sequence[Segment]]:
        for skip in sorted({segment.skip for segment in segments}):
            yield [segment for segment in segments if segment.skip == skip]

    @torch.inference_mode()
    def run(self, work: Pass, pool: KeyPool) -> Tensor | None:
        row = _Row(self, work.segments, pool)
        ids = np.concatenate([segment.ids for segment in work.segments])
        positions = np.concatenate([segment.positions for segment in work.segments])
        arguments = self.runner.arguments(ids[None], positions[None])
        token = _row.set(row)
        try:
            with attending_with(self.runner, _NAME), _skipping(self.runner, work.segments):
                endpoints = self.runner.run(work, row.places, arguments, narrow=True)
        finally:
            _row.reset(token)
        return None if endpoints is None else self.products.unembed(endpoints)


class _Row:
    """One pass's layout, which every layer uses."""

    def __init__(self, lane: FlatLane, segments: Sequence[Segment], pool: KeyPool) -> None:
        self.lane, self._segments, self._pool = lane, segments, pool
        self.places = [0, *accumulate(map(len, segments))][:-1]
        self._slots = lane.runner.tensor(np.concatenate([s.slots[-len(s) :] for s in segments]))
        skipped = lane.runner.anatomy.blocks[: segments[0].skip]
        self._calls = count(sum(block.kind == "softmax" for block in skipped))
        self._tiles: dict[tuple[int | None, torch.device], Tiles] = {}

    @cached_property
    def recurrence(self) -> Recurrence:
        return Recurrence(self.lane.runner, self._segments, self.places)

    def attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]
    ) -> Tensor:
        layer, windows = next(self._calls), self.lane.windows
        window = windows[module.layer_idx] if any(windows) else None
        window = options.get("sliding_window") or window
        if (window, query.device) not in self._tiles:
            self._tiles[window, query.device] = Tiles(self._segments, window, query)
        self._pool.write(layer, self._slots, key[0].transpose(0, 1), value[0].transpose(0, 1))
        attend = partial(_eager, module, options) if self.lane.eager else partial(_fused, options)
        tiles = self._tiles[window, query.device]
        return tiles.attend(query[0].transpose(0, 1), self._pool, layer, attend)[None]


@contextmanager
def _skipping(runner: Runner, segments: Sequence[Segment]) -> Iterator[None]:
    """The blocks before a patch give the states that are known, in place of working them out."""
    known = []
    for segment in segments:
        if (patch := segment.patch) and patch.skip and patch.unpatched is not None:
            first = int(segment.positions[0]) - patch.position
            known.append(patch.unpatched[first : first + len(segment)])
    states = torch.cat(known)[None] if known else None

    def give(outputs: int, *args: Any, **kwargs: Any) -> Any:
        given = first_tensor(args or kwargs)
        assert states is not None and given is not None
        stream = states.to(given.device)
        return (stream, *[None] * (outputs - 1)) if outputs else stream

    with ExitStack() as undoing:
        for block in runner.anatomy.blocks[: segments[0].skip]:
            fields = vars(block.module)
            if "forward" in fields:  # accelerate's
                undoing.callback(fields.update, forward=fields["forward"])
            else:
                undoing.callback(fields.pop, "forward")
            fields["forward"] = partial(give, block.outputs)
        yield


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
) -> tuple[Tensor, None]:
    row = _row.get()
    assert row is not None
    options.pop("attention_mask", None)
    return row.attend(module, query, key, value, options).contiguous(), None


AttentionInterface.register(_NAME, _attend)


def _fused(
    options: dict[str, Any], query: Tensor, key: Tensor, value: Tensor, bias: Tensor
) -> Tensor:
    rows, heads, length, size = query.shape
    # Heads that share their keys go as one taller head, which every kernel takes with a mask.
    group = heads // key.shape[1]
    if group > 1:
        query = query.reshape(rows, -1, group * length, size)
        bias = bias if length == 1 else bias.repeat(1, 1, group, 1)
    dtype = query.dtype
    if query.is_cpu and query.shape[2] == 1:  # for one query, the 16-bit kernel is 4 times slower
        query, key, value, bias = (each.float() for each in (query, key, value, bias))
    read = scaled_dot_product_attention(query, key, value, bias, scale=options.get("scaling"))
    return read.to(dtype).reshape(rows, heads, length, -1).transpose(1, 2)


def _eager(module: nn.Module, options: dict[str, Any], *tensors: Tensor) -> Tensor:
    """The family's own function, which may cap the scores or add a sink."""
    family = sys.modules[type(module).__module__]
    return family.eager_attention_forward(module, *tensors, **options)[0]  # type: ignore[no-any-return]


def _mix(
    layer: int, mixer: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    if (row := _row.get()) is None:
        return forward(*args, **kwargs)
    stream = first_tensor(args or kwargs)
    assert stream is not None
    cache_name = next(name for name in CACHE_NAMES if name in kwargs)
    project = row.lane.products.hoisted(mixer, stream)
    # The reference delta rule pads each row to a multiple of 64 tokens, unless it is told less.
    chunks = stream.is_cpu and "torch_chunk_gated_delta_rule" in vars(sys.modules[mixer.__module__])

    def mix(places: Tensor, given: Tensor, cache: Any) -> Tensor:
        named = swapped(kwargs, stream, given) | {cache_name: cache}
        if chunks:
            named["chunk_size"] = -(-given.shape[1] // -(-given.shape[1] // 64))
        project(places, given)
        return forward(*swapped(args, stream, given), **named)  # type: ignore[no-any-return]

    return row.recurrence.mix(layer, stream, mix)
