"""One forward pass of the model's own code, read at chosen tokens and stopped when all is read."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from endlens.batching import Ids
from endlens.errors import ModelError
from endlens.model.parts.anatomy import Anatomy, Block
from endlens.model.parts.hooks import Hooks, hooking
from endlens.model.running.requests import Site, Taps
from endlens.model.running.segments import Segment

CACHE_NAMES = ("cache", "cache_params", "past_key_values", "state")


@dataclass(frozen=True)
class Pass:
    segments: Sequence[Segment]
    taps: Taps
    depth: int
    """How many blocks must run."""
    on_read: Callable[[Tensor], None]
    """Gets [token, site, width] as soon as the deepest tap has run, and may raise."""


class _AllRead(Exception):
    """Ends the pass: nothing deeper is needed."""


class Runner:
    def __init__(self, network: Any, anatomy: Anatomy, device: torch.device) -> None:
        self.network, self.anatomy, self.device = network, anatomy, device
        self.config = network.config.get_text_config(decoder=True)
        self.dtype: torch.dtype = network.dtype
        self.depth = len(anatomy.blocks)
        self.takes = set(inspect.signature(type(network).forward).parameters)
        self.last_logits_only = {"logits_to_keep": 1} if "logits_to_keep" in self.takes else {}
        self.cache_name = next((n for n in CACHE_NAMES if n in self.takes), "past_key_values")

    def arguments(self, ids: Ids, positions: Ids, cache: Any = None) -> dict[str, Any]:
        arguments = {"input_ids": self.tensor(ids), "use_cache": cache is not None}
        if "position_ids" in self.takes:
            arguments["position_ids"] = self.tensor(positions)
        return arguments if cache is None else arguments | {self.cache_name: cache}

    def tensor(self, values: Ids) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(values)).to(self.device)

    def run(
        self, work: Pass, places: Sequence[int], arguments: dict[str, Any], narrow: bool
    ) -> Tensor | None:
        """The endpoints of the segments that need logits, if any do.

        `places` has each segment's first token, as an index into the flattened ids. With `narrow`,
        the last MLP runs on just the tokens that are read.
        """
        with hooking() as hooks, suppress(_AllRead):
            tapped = _Tapped(self, work, places, hooks)
            if narrow and work.depth and (work.depth, "mlp") not in tapped.patches:
                tapped.narrow_mlp(
                    self.anatomy.blocks[work.depth - 1], arguments["input_ids"].numel()
                )
            tapped.at(work.depth, tapped.finish)
            self.network(**arguments)
        return tapped.endpoints

    def run_whole(self, work: Pass, places: Sequence[int], arguments: dict[str, Any]) -> Any:
        """The model's own output."""
        with hooking() as hooks:
            _Tapped(self, work, places, hooks)
            return self.network(**arguments)


def require_finite(values: Tensor) -> Tensor:
    if not values.sum(dtype=torch.float32).isfinite():  # one pass, and no mask of their size
        raise ModelError(
            f"The model's states are not finite in {values.dtype}. "
            "Load it in bfloat16 or float32, and check its weights."
        )
    return values


class _Tapped:
    """The hooks of one pass. At any one layer they patch, then read."""

    def __init__(self, runner: Runner, work: Pass, places: Sequence[int], hooks: Hooks) -> None:
        self._runner, self._work, self._hooks = runner, work, hooks
        placed = list(zip(work.segments, places, strict=True))
        reads = [np.arange(at + each.first_read, at + len(each)) for each, at in placed]
        ends = [at + len(each) - 1 for each, at in placed if each.needs_logits]
        self._reads = runner.tensor(np.concatenate(reads))
        self._ends = runner.tensor(np.array(ends, dtype=np.int64))
        self._states: dict[int, Tensor] = {}
        self._mids: dict[int, Tensor] = {}
        self.endpoints: Tensor | None = None
        self.patches: dict[tuple[int, Site], dict[int, Tensor]] = defaultdict(dict)
        for each, at in placed:
            if (patch := each.patch) and patch.position in each.positions:
                place = at + patch.position - int(each.positions[0])
                self.patches[patch.layer, patch.site][place] = patch.vector
        for (layer, site), vectors in self.patches.items():
            if site == "stream":
                self.at(layer, partial(_patched, vectors))
            else:
                sublayer = getattr(runner.anatomy.blocks[layer - 1], site)
                hooks.after(sublayer, partial(_patched, vectors))
        if len(self._reads):
            for layer in work.taps.blocks:
                self._tap_mid(runner.anatomy.blocks[layer - 1], layer)
            for layer in work.taps.layers:
                self.at(layer, partial(self._read, layer))

    def at(self, layer: int, edit: Callable[[Tensor], Tensor | None]) -> None:
        attach = self._hooks.after if layer else self._hooks.before
        attach(self._runner.anatomy.blocks[max(layer - 1, 0)].module, edit)

    def finish(self, stream: Tensor) -> None:
        if len(self._ends):
            self.endpoints = require_finite(_pick(stream, self._ends))
        raise _AllRead

    def narrow_mlp(self, block: Block, tokens: int) -> None:
        if block.mlp is None or 2 * (len(self._reads) + len(self._ends)) >= tokens:
            return
        picks = torch.cat([self._reads.new_zeros(1), self._reads, self._ends]).unique()
        shapes: list[torch.Size] = []

        def narrow(stream: Tensor) -> Tensor:
            shapes.append(stream.shape[:-1])
            return _pick(stream, picks).view(*[1] * (stream.ndim - 2), len(picks), -1)

        def widen(step: Tensor) -> Tensor:
            whole = step.new_zeros(tokens, step.shape[-1])
            whole[picks.to(step.device)] = step.flatten(0, -2)
            return whole.view(*shapes[0], -1)

        self._hooks.before(block.mlp, narrow)
        self._hooks.after(block.mlp, widen)

    def _read(self, layer: int, stream: Tensor) -> None:
        taps = self._work.taps
        self._states[layer] = _pick(stream, self._reads)
        if layer == taps.layers[-1]:
            sites = [*map(self._states.pop, taps.layers), *map(self._mids.pop, taps.blocks)]
            stacked = torch.stack([site.to(self._runner.device) for site in sites], dim=1)
            self._work.on_read(require_finite(stacked))

    def _tap_mid(self, block: Block, layer: int) -> None:
        def keep(stream: Tensor) -> None:
            self._mids[layer] = _pick(stream, self._reads)

        def add(step: Tensor) -> None:
            self._mids[layer] = self._mids[layer].to(step.device) + _pick(step, self._reads)

        hooks = self._hooks
        if block.midpoint is not None:
            hooks.before(block.midpoint, keep)
        elif block.parallel and block.mixer is not None:
            hooks.before(block.module, keep)
            hooks.after(block.mixer, add)
        else:
            (hooks.before if block.kind == "none" else hooks.after)(block.module, keep)


def _pick(stream: Tensor, picks: Tensor) -> Tensor:
    return stream.reshape(-1, stream.shape[-1]).index_select(0, picks.to(stream.device))


def _patched(vectors: dict[int, Tensor], stream: Tensor) -> Tensor:
    flat = stream.reshape(-1, stream.shape[-1]).clone()
    flat[list(vectors)] = torch.stack(list(vectors.values())).to(flat)
    return flat.view(stream.shape)
