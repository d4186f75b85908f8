"""How the read-out responds to steps along a probe's direction, beside random directions.

This only measures. Nothing is generated from a changed state.
"""

from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from endlens import artifacts, progress, stats
from endlens.analysis.answers import SAMPLE_PROMPTS
from endlens.analysis.readout import Named, Readout, against_the_rest, sides_of
from endlens.errors import InputError
from endlens.model import Model, Patch
from endlens.prompts.messages import Prompt
from endlens.results.causes import DirectionResponse
from endlens.results.held_out import Label
from endlens.results.probe import Probe
from endlens.stats import Band, Estimate
from endlens.text import listed
from endlens.trace import Trace

STEPS = (-8.0, -4.0, -2.0, 0.0, 2.0, 4.0, 8.0)
_PROMPTS_AT_ONCE = 16


def direction_response(
    model: Model,
    probe: Probe,
    prompts: Iterable[Prompt],
    readout: Named | None = None,
    *,
    toward: Label | None = None,
    steps: Sequence[float] = STEPS,
    random: int = 8,
    chat: bool | None = None,
    seed: int = 0,
) -> DirectionResponse:
    """Move the last token's state along a probe's direction, and along random ones as far.

    readout: each class's answers, as `decision_gap` takes them. By default, those of the probe's
        own decision, or else the classes' names.
    toward: the class whose direction and log-odds are taken. By default, the last.
    chat: by default, as the prompts were that the probe learned from.
    """
    probe.model.require_weights(model.identity, "probe")
    toward, sizes = probe.classes[-1] if toward is None else toward, np.array(steps, dtype=float)
    if toward not in probe.classes:
        raise InputError(f"toward must be one of {listed(probe.classes)}, not {toward!r}.")
    if random < 1 or not sizes.any() or not np.isfinite(sizes).all():
        raise InputError("Give a step that is not 0, and at least one random direction.")
    chat = probe.chat is not False if chat is None else chat
    if readout is None and probe.readout:
        readout = dict(zip(probe.classes, probe.readout, strict=True))
    if readout is None and not all(isinstance(each, str) for each in probe.classes):
        raise InputError(f"Name the answers for the classes {listed(probe.classes)}.")
    place = probe.classes.index(toward)
    moves = torch.tensor(sizes).float()[:, None] * _directions(probe, place, random, seed)[:, None]
    trace = model.trace(prompts, layers=sorted({probe.layer, model.depth}), chat=chat)
    named = {each: str(each) for each in probe.classes} if readout is None else readout
    reading = Readout.named(model, trace, sides_of(named, probe.classes), readout is None)
    if reading.shared:
        raise InputError("Two answers begin with the same token. Name some that differ at once.")
    if readout is None:
        _require_spoken(model, trace, reading, probe.classes)
    moves = torch.cat([torch.zeros(1, model.width), moves.flatten(0, 1)])  # first, no step
    states, encoded, odds = trace.at(probe.layer), model.encoder.encode(trace.prompts, chat), []
    with progress.step("Stepping", len(trace)) as advance:
        for start in range(0, len(trace), _PROMPTS_AT_ONCE):
            part = range(start, min(start + _PROMPTS_AT_ONCE, len(trace)))
            patches = [
                Patch(probe.layer, len(encoded[i]) - 1, moved, unpatched=states[i][None])
                for i in part
                for moved in states[i] + moves
            ]
            with progress.part_of(advance, len(part)):
                ends = model.patched([encoded[i].ids for i in part for _ in moves], patches)
            odds.append(against_the_rest(reading.logits(model, ends), place))
    by_prompt = np.concatenate(odds).reshape(len(trace), -1)
    changes = (by_prompt[:, 1:] - by_prompt[:, :1]).reshape(len(trace), 1 + random, len(sizes))
    along = stats.resampling_weights(range(len(trace)), seed) @ changes[:, 0] / len(trace)
    others, fit = changes[:, 1:].mean(axis=0), sizes / (sizes @ sizes)
    has_interval = len(trace) >= stats.FEWEST_TO_RESAMPLE
    return DirectionResponse(
        layer=probe.layer,
        toward=toward,
        prompts=len(trace),
        steps=sizes.tolist(),
        step_share=float(
            moves.norm(dim=1).max() / abs(sizes).max() / states.float().norm(dim=1).mean()
        ),
        along_probe=along[0].tolist(),
        along_probe_interval=Band.of(along.T) if has_interval else None,
        along_random=others.tolist(),
        slope=float(along[0] @ fit),
        slope_interval=Estimate.of(along @ fit) if has_interval else None,
        random_slopes=(others @ fit).tolist(),
        provenance=trace.provenance(
            seed, probe=artifacts.digest({"": probe.weight.contiguous()}), readout=reading.tokens
        ),
    )


def _require_spoken(model: Model, trace: Trace, reading: Readout, classes: Sequence[Label]) -> None:
    likeliest = model.unembed(trace.endpoints[:SAMPLE_PROMPTS]).argmax(dim=-1).tolist()
    if set(likeliest).isdisjoint(chain(*reading.tokens)):
        raise InputError(
            f"The model does not answer with the classes' names, {listed(classes)}. Name the "
            "words that it uses for them."
        )


def _directions(probe: Probe, place: int, random: int, seed: int) -> Tensor:
    """The shortest step that raises the class's score by 1, then random ones of its length."""
    weight = probe.weight[place] if probe.weight.ndim == 2 else probe.weight * (2 * place - 1)
    if not weight.any():
        raise InputError(f"The probe of layer {probe.layer} has no direction. Take a later one.")
    noise = torch.randn(random, len(weight), generator=torch.Generator().manual_seed(seed))
    units = torch.nn.functional.normalize(torch.cat([weight[None].float(), noise]), dim=1)
    return torch.as_tensor(units / weight.norm())
