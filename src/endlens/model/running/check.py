"""Holding each lane, and the head, against the model's plain forward pass."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from endlens.batching import Ids
from endlens.errors import ModelError
from endlens.model.parts.head import Head
from endlens.model.parts.hooks import evaluating, hooking
from endlens.model.running.jobs import Job, Kind
from endlens.model.running.lanes import Lane
from endlens.model.running.requests import Reader, Request, Taps
from endlens.model.running.runner import Runner
from endlens.model.running.sampling import ReplySettings
from endlens.model.running.scheduler import Limits, Scheduler

PROBE_LENGTH = 16
_SHARED = 4


@dataclass(frozen=True)
class Reference:
    """Two sequences with a common prefix, and their states from passes of their own."""

    runner: Runner
    sequences: Sequence[Ids]
    states: Sequence[Tensor]

    @classmethod
    def measure(cls, runner: Runner, probe: Ids, longest: int) -> Self:
        first = probe[: min(longest, 9)]
        second = np.concatenate([first[: min(_SHARED, len(first) // 2)], probe[9:]])
        sequences = [first, second[: min(longest, 11)]]
        return cls(runner, sequences, [_plain_pass(runner, ids)[0] for ids in sequences])

    def require_causal(self) -> None:
        first, second = (states[: min(_SHARED, len(self.states[0]) // 2)] for states in self.states)
        if (layer := self._first_difference(first, second)) is not None:
            raise ModelError(
                f"When later tokens change, the states at layer {layer} differ. The model is not "
                "causal, so endlens can't read it."
            )

    def agrees_with(self, lane: Lane) -> bool:
        """Run both together, with a chunk that ends within one, and go on to a token of reply."""
        depth = self.runner.depth
        found: list[list[Tensor]] = [[], []]
        requests = [
            Request(ids, 0, rows.append, limit=1, observes_reply=True)
            for ids, rows in zip(self.sequences, found, strict=True)
        ]
        kind = Kind(lane, Reader(Taps(tuple(range(depth + 1)))), depth)
        tokens = len(self.sequences[0]) + 2
        scheduler = Scheduler(Limits(tokens, tokens, 2, 1 << 20, 0), threading.RLock())
        scheduler.submit(job := Job(requests, kind, ReplySettings((), 1), None))
        scheduler.run_until(lambda: not job.open)
        if job.error:  # a lane may fail in any way on a model that it does not suit
            return False
        replied = _plain_pass(self.runner, np.append(requests[1].ids, requests[1].reply))[0][-1:]
        ours = torch.cat([found[0][0], *found[1]])
        return self._first_difference(ours, torch.cat([*self.states, replied])) is None

    def _first_difference(self, found: Tensor, expected: Tensor) -> int | None:
        found, expected = found.float(), expected.float()
        errors = ((found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-30)).amax(0)
        # Rounding differs with a batch's shape, and grows from layer to layer.
        rounding = 4 * torch.finfo(self.runner.dtype).eps * (1 + torch.arange(len(errors))).sqrt()
        differing = (~(errors <= rounding.clamp_min(1e-4))).nonzero()
        return int(differing[0]) if len(differing) else None


def require_head(runner: Runner, head: Head, ids: Ids) -> None:
    advice = "Name the final norm and the head with Layout(head=...)."
    states, expected = _plain_pass(runner, ids)
    try:
        with torch.no_grad():
            logits = head(states[None, :, -1])[0].float().cpu()
    except (RuntimeError, TypeError) as error:
        raise ModelError(f"The head can't be run on the endpoint. {advice}") from error
    error_size = float((logits - expected).norm() / expected.norm())
    if not error_size <= max(1e-4, 2 * torch.finfo(head.dtype).eps):
        raise ModelError(
            "The unembedded endpoint differs from the model's own logits by a relative "
            f"{error_size:.2g}: the final norm or the head does more than was found. {advice}"
        )


def _plain_pass(runner: Runner, ids: Ids) -> tuple[Tensor, Tensor]:
    states: list[Tensor] = []
    blocks = [block.module for block in runner.anatomy.blocks]
    with hooking() as hooks, evaluating(runner.network):
        hooks.before(blocks[0], lambda state: states.append(state[0].to("cpu", copy=True)))
        for block in blocks:
            hooks.after(block, lambda state: states.append(state[0].to("cpu", copy=True)))
        output = runner.network(input_ids=runner.tensor(ids[None]), use_cache=False)
    return torch.stack(states, dim=1), output.logits[0].float().cpu()
