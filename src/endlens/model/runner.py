"""One forward pass of the model's own code, read at chosen tokens and stopped when all is read."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from endlens.model.anatomy import Anatomy, Block
from endlens.model.hooks import Hooks, Lender
from endlens.model.kernels import CpuKernels
from endlens.model.tokens import Ids

TAG = 1 << 32
"""Adding a multiple of this to an id keeps the token but stops it being shared."""


@dataclass(frozen=True)
class Watch:
    """Is shown [token, layer, width] as soon as its deepest layer has run, and may raise."""

    layers: tuple[int, ...]
    inspect: Callable[[Tensor], None]
    follows_reply: bool
    """Whether it must also see a reply's last token, which decoding would not feed back."""


@dataclass(frozen=True)
class Patches:
    """For each picked token, a state that takes the place of its own at one layer."""

    layers: Ids
    states: Tensor

    def take(self, rows: Ids) -> "Patches":
        return Patches(self.layers[rows], self.states[rows])


@dataclass(frozen=True)
class Taps:
    layers: tuple[int, ...]
    mid: bool = False

    @property
    def blocks(self) -> tuple[int, ...]:
        """The blocks whose midpoints are read, counted from 1."""
        return tuple(layer for layer in self.layers if layer and self.mid)


@dataclass(frozen=True)
class Feed:
    ids: Ids
    """[batch, token]"""
    picks: Ids
    """The tokens to read, as indices into the flattened ids."""
    cache: Any = None
    positions: Ids | None = None
    sees: Tensor | None = None
    """[query, key], in place of the causal mask."""


class _AllRead(Exception):
    """Ends the pass: nothing deeper is needed."""


@dataclass
class _Reading:
    picks: Tensor
    states: dict[int, Tensor] = field(default_factory=dict)
    mids: dict[int, Tensor] = field(default_factory=dict)

    def pick(self, stream: Tensor) -> Tensor:
        return stream.reshape(-1, stream.shape[-1])[self.picks.to(stream.device)]


class Runner:
    def __init__(
        self, network: nn.Module, lender: Lender, anatomy: Anatomy, device: torch.device
    ) -> None:
        self.network, self.lender, self.anatomy, self.device = network, lender, anatomy, device
        self.config = network.config.get_text_config(decoder=True)  # type: ignore[operator, union-attr]
        self.dtype: torch.dtype = network.dtype  # type: ignore[assignment]
        self.depth = len(anatomy.blocks)
        parameters = inspect.signature(network.forward).parameters
        self.takes_positions = "position_ids" in parameters
        self._cache_name = next(
            (name for name in ("cache", "cache_params") if name in parameters), "past_key_values"
        )

    def run(
        self,
        feed: Feed,
        taps: Taps,
        patches: Patches | None = None,
        watch: Watch | None = None,
        packed: dict[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """[pick, site, width] on the model's device: the layers, then the midpoints."""
        reading = _Reading(torch.from_numpy(feed.picks).to(self.device))
        watched: list[Tensor] = []
        deepest = max(taps.layers)

        def visit(layer: int, stream: Tensor) -> Tensor | None:
            patched = _patched(stream, feed.picks, patches, layer) if patches else None
            if layer in taps.layers:
                reading.states[layer] = reading.pick(stream if patched is None else patched)
            if watch and layer in watch.layers:
                watched.append(stream[0].to(self.device, copy=True))
                if layer == watch.layers[-1]:
                    watch.inspect(torch.stack(watched, dim=1))
            if layer == deepest:
                raise _AllRead
            return patched

        blocks = self.anatomy.blocks
        visited = (
            range(deepest + 1) if patches else {*taps.layers, *(watch.layers if watch else ())}
        )
        with self.lender.lend() as hooks, suppress(_AllRead):
            for layer in taps.blocks:
                _tap_mid(hooks, blocks[layer - 1], layer, reading)
            for layer in visited:
                attach = hooks.after if layer else hooks.before
                attach(blocks[max(layer - 1, 0)].module, partial(visit, layer))
            if feed.sees is not None and deepest and 2 * len(feed.picks) < feed.ids.size:
                _narrow_mlp(hooks, blocks[deepest - 1], reading)
            arguments = self._arguments(feed)
            bias = arguments.get("attention_mask")
            faster = self.device.type == "cpu" and (packed or bias is not None)
            with CpuKernels(packed or {}, bias) if faster else nullcontext():
                self.network(**arguments)
        sites = [*(reading.states[i] for i in taps.layers), *(reading.mids[i] for i in taps.blocks)]
        return torch.stack([site.to(self.device) for site in sites], dim=1)

    def _arguments(self, feed: Feed) -> dict[str, Any]:
        arguments: dict[str, Any] = {
            "input_ids": torch.from_numpy(feed.ids % TAG).to(self.device),
            "use_cache": feed.cache is not None,
        }
        if feed.cache is not None:
            arguments[self._cache_name] = feed.cache
        if feed.positions is not None and self.takes_positions:
            arguments["position_ids"] = torch.from_numpy(feed.positions).to(self.device)
        if feed.sees is not None:
            bias = torch.zeros(feed.sees.shape, dtype=self.dtype, device=self.device)
            bias.masked_fill_(~feed.sees.to(self.device), torch.finfo(self.dtype).min)
            arguments["attention_mask"] = bias[None, None]
        return arguments


def _patched(stream: Tensor, picks: Ids, patches: Patches, layer: int) -> Tensor | None:
    chosen = np.flatnonzero(patches.layers == layer)
    if not len(chosen):
        return None
    flat = stream.reshape(-1, stream.shape[-1]).clone()
    flat[picks[chosen]] = patches.states[chosen].to(flat)
    return flat.view(stream.shape)


def _tap_mid(hooks: Hooks, block: Block, layer: int, reading: _Reading) -> None:
    def keep(stream: Tensor) -> None:
        reading.mids[layer] = reading.pick(stream)

    def add(step: Tensor) -> None:
        reading.mids[layer] = reading.mids[layer].to(step.device) + reading.pick(step)

    if block.midpoint is not None:
        hooks.before(block.midpoint, keep)
    elif block.parallel and block.mixer is not None:
        hooks.before(block.module, keep)
        hooks.after(block.mixer, add)
    else:
        (hooks.before if block.kind == "none" else hooks.after)(block.module, keep)


def _narrow_mlp(hooks: Hooks, block: Block, reading: _Reading) -> None:
    """Run the last MLP on the picked tokens alone: nothing reads its other outputs."""
    if block.mlp is None:
        return
    shapes: list[torch.Size] = []

    def narrow(stream: Tensor) -> Tensor:
        shapes.append(stream.shape)
        picked = reading.pick(stream) if len(reading.picks) else stream.flatten(0, -2)[:1]
        return picked.view(*stream.shape[:-2], *picked.shape)

    def widen(step: Tensor) -> Tensor:
        whole = step.new_zeros(shapes[0].numel() // shapes[0][-1], step.shape[-1])
        whole[reading.picks.to(step.device)] = step.flatten(0, -2)[: len(reading.picks)]
        return whole.view(*shapes[0][:-1], -1)

    hooks.before(block.mlp, narrow)
    hooks.after(block.mlp, widen)
