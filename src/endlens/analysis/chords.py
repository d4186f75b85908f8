"""How much of the way to the endpoint the mixers cover, and how much the MLPs."""

import numpy as np
import torch

from endlens.errors import InputError
from endlens.results.geometry import ByBlock, BySublayer, Chords, Ordering
from endlens.stats import Array, Estimate, resampling_weights
from endlens.trace import Trace


def chords(trace: Trace, *, seed: int = 0) -> Chords:
    trace.require_whole_flights("chords")
    if trace.mid is None:
        raise InputError("chords needs the states between sublayers. Trace with sublayers=True.")
    measured = map(_measure, trace.states.split(64), trace.mid.split(64))
    left, steps = (np.concatenate(parts) for parts in zip(*measured, strict=True))
    gains = -np.diff(left)
    weights = resampling_weights(range(len(trace)), seed)
    moved = steps > 0
    ratios = np.divide(gains, steps, out=np.zeros_like(gains), where=moved)
    mixer = np.arange(gains.shape[1]) % 2 == 0
    early = np.arange(gains.shape[1]) < max(gains.shape[1] - 2, 2)

    def per_unit(above: Array, below: Array, chosen: Array) -> Array:
        totals = [weights @ part[:, chosen].sum(axis=1) for part in (above, below)]
        return totals[0] / np.maximum(totals[1], 1e-300)  # type: ignore[no-any-return]

    def ordering(above: Array, below: Array, kept: Array) -> Ordering:
        first, second = (per_unit(above, below, kept & side) for side in (mixer, ~mixer))
        return Ordering(Estimate.of(first), Estimate.of(second), Estimate.of(first - second))

    every = np.ones_like(early)
    orderings = {
        "pooled": ordering(gains, steps, every),
        "pooled_without_last_block": ordering(gains, steps, early),
        "mean_of_ratios": ordering(ratios, moved, every),
        "mean_of_ratios_without_last_block": ordering(ratios, moved, early),
    }
    kinds, mean = np.repeat(trace.mixers, 2), gains.mean(axis=0)
    return Chords(
        prompts=len(trace),
        mixers=list(trace.mixers),
        parallel_blocks=trace.parallel_blocks,
        total=BySublayer(float(mean[mixer].sum()), float(mean[~mixer].sum())),
        per_unit=BySublayer(orderings["pooled"].mixer.value, orderings["pooled"].mlp.value),
        per_unit_by_mixer={
            kind: Estimate.of(per_unit(gains, steps, mixer & (kinds == kind)))
            for kind in sorted(set(trace.mixers) - {"none"})
        },
        by_layer=ByBlock(mean[mixer].tolist(), mean[~mixer].tolist()),
        left=left.mean(axis=0).tolist(),
        orderings=orderings,
        provenance=trace.provenance(seed),
    )


def _measure(states: torch.Tensor, mid: torch.Tensor) -> tuple[Array, Array]:
    """The chord at each point of the flight, and the length of each step."""
    later = torch.stack([mid, states[:, 1:]], dim=2).flatten(1, 2)
    flight = torch.cat([states[:, :1], later], dim=1).double()
    return (flight - flight[:, -1:]).norm(dim=-1).numpy(), flight.diff(dim=1).norm(dim=-1).numpy()
