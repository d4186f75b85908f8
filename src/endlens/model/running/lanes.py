"""What a lane is, and the two that leave attention to the model's own code."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from endlens.model.parts.hooks import evaluating
from endlens.model.running.pool import KeyPool
from endlens.model.running.runner import CACHE_NAMES, Pass, Runner, require_finite
from endlens.model.running.segments import Segment, padded_batches, padded_rows


class Lane(Protocol):
    shares: bool
    """Whether it can go on from another request's prefix, and take a prompt in chunks."""
    together: bool
    """Whether requests can share a pass."""
    recurrent: bool
    """Whether going on from a prefix needs the state after it, besides its keys."""

    def batches(self, segments: Sequence[Segment]) -> Iterator[Sequence[Segment]]:
        """The segments of a step, cut into passes."""

    def run(self, work: Pass, pool: KeyPool) -> Tensor | None:
        """The logits of the segments that need them."""


@contextmanager
def attending_with(runner: Runner, implementation: str) -> Iterator[None]:
    usual = runner.config._attn_implementation
    runner.config._attn_implementation = implementation
    try:
        yield
    finally:
        runner.config._attn_implementation = usual


class PaddedLane:
    """A row for each segment: its prefix's keys padded on the left, and its tokens on the right."""

    shares, together, recurrent = True, True, False

    def __init__(self, runner: Runner, unembed: Any) -> None:
        self._runner, self._unembed = runner, unembed

    def batches(self, segments: Sequence[Segment]) -> Iterator[Sequence[Segment]]:
        waves = defaultdict(list)
        for segment in segments:
            waves[segment.wave].append(segment)
        for _, wave in sorted(waves.items()):
            # In tokens. A key costs far less than a token, but each row has its own copy.
            yield from padded_batches(
                wave, lambda s: (len(s), len(s.slots)), lambda n, keys: n + keys / 16, 96, 2048
            )

    @torch.inference_mode()
    def run(self, work: Pass, pool: KeyPool) -> Tensor | None:
        runner, segments = self._runner, work.segments
        ids = padded_rows([each.ids for each in segments])
        before = [each.slots[: -len(each)] for each in segments]
        longest = max(before, key=len)
        padding = np.array([len(longest) - len(slots) for slots in before])
        cache = DynamicCache()
        if len(longest):
            slots = np.stack(
                [np.append(longest[:n], s) for n, s in zip(padding, before, strict=True)]
            )
            for layer in range(work.depth):
                cache.update(*pool.read(layer, runner.tensor(slots)), layer)
        arguments = runner.arguments(ids, padded_rows([s.positions for s in segments]), cache)
        mask = np.arange(len(longest) + ids.shape[1]) >= padding[:, None]
        arguments["attention_mask"] = runner.tensor(mask.astype(np.int64))
        endpoints = runner.run(work, range(0, ids.size, ids.shape[1]), arguments, narrow=False)
        is_real = np.arange(ids.shape[1]) < np.array([len(each) for each in segments])[:, None]
        written = runner.tensor(np.concatenate([s.slots[-len(s) :] for s in segments]))
        for layer, held in enumerate(cache.layers):
            new = (each[:, :, len(longest) :].transpose(1, 2) for each in (held.keys, held.values))
            pool.write(layer, written, *(each[torch.from_numpy(is_real)] for each in new))
        return None if endpoints is None else self._unembed(endpoints)


class PlainLane:
    """Each request by itself, as `generate` runs it: the whole prompt, then a token at a time."""

    shares = together = recurrent = False

    def __init__(self, runner: Runner, restart_past: int) -> None:
        self._runner, self._restart_past = runner, restart_past

    def batches(self, segments: Sequence[Segment]) -> Iterator[Sequence[Segment]]:
        return ([segment] for segment in segments)

    def run(self, work: Pass, pool: KeyPool) -> Tensor | None:
        runner, [segment] = self._runner, work.segments
        # The cache changes in place, so after a pass that fails there is none.
        cache, segment.node.state = segment.node.state, None
        if segment.start == self._restart_past:
            cache = None
        first = 0 if cache is None else segment.start
        ids, places = segment.node.ids[None, first : segment.stop], [segment.start - first]
        arguments = runner.arguments(ids, np.arange(first, segment.stop)[None], cache)
        with evaluating(runner.network):
            if not segment.needs_logits:
                return runner.run(work, places, arguments, narrow=False)
            arguments |= runner.last_logits_only | {"use_cache": True}
            output = runner.run_whole(work, places, arguments)
        segment.state = next((output[name] for name in CACHE_NAMES if name in output), None)
        return require_finite(output.logits[:, -1].float().clamp_min(-1e30))
