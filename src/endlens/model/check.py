"""Holding each fast path, and the head, against the model's plain forward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from endlens.errors import ModelError
from endlens.model.forks import Lockstep, read_forks
from endlens.model.head import Head
from endlens.model.recorder import Recorder
from endlens.model.runner import Runner, Taps
from endlens.model.tokens import Ids
from endlens.model.tree import TreeDecoder

PROBE_LENGTH = 16
_SHARED = 4


@dataclass(frozen=True)
class Reference:
    """Two sequences with a common prefix, and their states from passes of their own."""

    runner: Runner
    sequences: Sequence[Ids]
    states: Sequence[Tensor]
    logits: Tensor

    @classmethod
    def measure(cls, runner: Runner, probe: Ids, longest: int) -> Self:
        first = probe[: min(longest, 9)]
        second = np.concatenate([first[: min(_SHARED, len(first) // 2)], probe[9:]])
        sequences = [first, second[: min(longest, 11)]]
        passes = [_plain_pass(runner, ids) for ids in sequences]
        return cls(runner, sequences, [states for states, _ in passes], passes[0][1])

    def require_head(self, head: Head) -> None:
        advice = "Name the final norm and the head with Layout(head=...)."
        try:
            with self.runner.lender.lend():
                logits = head(self.states[0][None, :, -1])[0].float().cpu()
        except (RuntimeError, TypeError) as error:
            raise ModelError(f"The head can't be run on the endpoint. {advice}") from error
        error_size = float((logits - self.logits).norm() / self.logits.norm())
        if not error_size <= max(1e-4, 2 * torch.finfo(head.dtype).eps):
            raise ModelError(
                "The unembedded endpoint differs from the model's own logits by a relative "
                f"{error_size:.2g}: the final norm or the head does more than was found. {advice}"
            )

    def fault_of_tree(self) -> str | None:
        def read(recorder: Recorder) -> Tensor:
            decoder = TreeDecoder(recorder, pack_size=max(len(self.sequences[0]) - 1, 1))
            decoder.admit(recorder.wanted)
            return decoder.step(np.array([ids[-1] for ids in self.sequences]))

        return self._fault_of_decoding(read)

    def fault_of_forks(self, cached: bool) -> str | None:
        def read(recorder: Recorder) -> Tensor:
            read_forks(recorder, recorder.wanted, 4096, lambda _: None, cached)
            if not cached:
                return torch.stack([states[-1, -1] for states in self.states])
            lockstep = Lockstep(recorder, recorder.wanted[:1], cached, None)
            lockstep.prefill()
            return torch.cat([lockstep.step(self.sequences[0][-1:]).cpu(), self.states[1][-1:, -1]])

        return self._fault_of_decoding(read)

    def _fault_of_decoding(self, read: Callable[[Recorder], Tensor]) -> str | None:
        """Read all but the last tokens, then step on to the last. None if all agrees."""
        prompts = [ids[:-1] for ids in self.sequences]
        taps = Taps(tuple(range(self.runner.depth + 1)))
        recorder = Recorder(self.runner, prompts, [len(ids) - 1 for ids in prompts], taps)
        try:
            stepped = read(recorder)
        except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
            return f"the pass fails ({type(error).__name__}: {error})"
        expected = torch.stack([states[-2] for states in self.states])
        for layer in taps.layers:
            if not self._agree(recorder.states[:, layer], expected[:, layer], layer):
                return f"the states at layer {layer} differ"
        endpoints = torch.stack([states[-1, -1] for states in self.states])
        return None if self._agree(stepped, endpoints, taps.layers[-1]) else "decoding differs"

    def _agree(self, found: Tensor, expected: Tensor, layer: int) -> bool:
        found, expected = found.cpu().float(), expected.cpu().float()
        error = ((found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-30)).max()
        # Rounding differs with a batch's shape, and grows from layer to layer.
        rounding = 4 * torch.finfo(self.runner.dtype).eps * (1 + layer) ** 0.5
        return bool(error <= max(1e-4, rounding))


def _plain_pass(runner: Runner, ids: Ids) -> tuple[Tensor, Tensor]:
    states: list[Tensor] = []
    blocks = [block.module for block in runner.anatomy.blocks]
    with runner.lender.lend() as hooks:
        hooks.before(blocks[0], lambda state: states.append(state[0].to("cpu", copy=True)))
        for block in blocks:
            hooks.after(block, lambda state: states.append(state[0].to("cpu", copy=True)))
        output = runner.network(
            input_ids=torch.from_numpy(ids[None]).to(runner.device), use_cache=False
        )
    return torch.stack(states, dim=1), output.logits[0].float().cpu()
