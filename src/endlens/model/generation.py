"""Decoding: greedy for many prompts at once, or token by token for one."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import RepetitionPenaltyLogitsProcessor, TopPLogitsWarper

from endlens import progress
from endlens.model.engine import Engine
from endlens.model.forks import Lockstep
from endlens.model.packing import prefix_order, shared_length
from endlens.model.recorder import Recorder, Wanted
from endlens.model.runner import Runner, Taps, Watch
from endlens.model.tokens import Ids
from endlens.model.tree import TreeDecoder

IsSettled = Callable[[int, list[int]], bool]
"""Given a prompt's index and its reply so far, whether to stop."""

_LOCKSTEP_SPREAD = 16
_MOST_CACHED = 1 << 15  # tokens: the mask grows with them


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    """Zero is greedy."""
    top_p: float = 1.0
    seed: int | None = None


@dataclass
class _Reply:
    wanted: Wanted
    limit: int
    tokens: list[int] = field(default_factory=list)

    @property
    def to_come(self) -> int:
        """How many more tokens to keep room for. Most replies end before their limit."""
        return (self.limit - len(self.tokens)) // 2


class Generator:
    def __init__(self, engine: Engine, tokenizer: Any) -> None:
        self._engine, self._tokenizer = engine, tokenizer
        on_cpu = engine.runner.device.type == "cpu"
        self._max_rows, cache_bytes = (192, 1 << 30) if on_cpu else (512, 1 << 32)
        self._max_cached = min(cache_bytes // _cache_bytes(engine.runner), _MOST_CACHED)

    @property
    def stop_ids(self) -> set[int]:
        stops = self._setting("eos_token_id")
        stops = self._tokenizer.eos_token_id if stops is None else stops
        return set(stops) if isinstance(stops, list | tuple) else {stops} - {None}

    @property
    def repetition_penalty(self) -> float:
        return float(self._setting("repetition_penalty") or 1)

    def fitting(self, limit: int, prompt: Ids) -> int:
        """The limit on a reply, cut to what the context has room for."""
        return min(limit, self._engine.context_length - len(prompt))

    def greedy(self, recorder: Recorder, limit: int, is_settled: IsSettled) -> list[list[int]]:
        """A reply for each wanted sequence. The recorder gets its states from the same prefill."""
        self._engine.prepare(recorder, limit)
        replies = [_Reply(w, self.fitting(limit, w.ids)) for w in recorder.wanted]
        with progress.step("Generating", len(replies)) as advance:

            def extend(live: Sequence[_Reply], endpoints: Tensor) -> list[bool]:
                going = self._extend(live, endpoints, is_settled)
                advance(going.count(False))
                return going

            for lane, wanted in self._engine.lanes(recorder.wanted, limit):
                members = [replies[item.row] for item in wanted]
                if lane == "tree" and len(members) > 1:
                    self._decode_tree(recorder, members, extend)
                    continue
                for batch in self._lockstep_batches(members, alone=lane == "alone"):
                    self._decode_lockstep(recorder, batch, extend)
        return [reply.tokens for reply in replies]

    def stream(self, ids: Ids, limit: int, sampling: Sampling, watch: Watch) -> Iterator[int]:
        """One reply's tokens, each yielded once the watch has seen its states."""
        runner = self._engine.runner
        recorder = Recorder(runner, [ids], [len(ids) - 1], Taps((runner.depth,)))
        lockstep = self._lockstep(recorder, recorder.wanted, watch)
        random = torch.Generator()
        random.seed() if sampling.seed is None else random.manual_seed(sampling.seed % 2**63)
        reply = _Reply(recorder.wanted[0], self.fitting(limit, ids))
        endpoints = lockstep.prefill()
        while len(reply.tokens) < reply.limit:
            token = _sample(self._logits([reply], endpoints), sampling, random)
            if token in self.stop_ids:
                return
            reply.tokens.append(token)
            if len(reply.tokens) < reply.limit:
                endpoints = lockstep.step(np.array([token]))
            elif watch.follows_reply:
                recorder.taps = Taps(watch.layers)  # no token follows, so nothing deeper is needed
                lockstep.step(np.array([token]))
            yield token

    def _extend(
        self, live: Sequence[_Reply], endpoints: Tensor, is_settled: IsSettled
    ) -> list[bool]:
        stops, going = self.stop_ids, []
        for reply, token in zip(
            live, self._logits(live, endpoints).argmax(-1).tolist(), strict=True
        ):
            if token not in stops:
                reply.tokens.append(token)
            ended = token in stops or len(reply.tokens) >= reply.limit
            going.append(not (ended or is_settled(reply.wanted.row, reply.tokens)))
        return going

    def _logits(self, live: Sequence[_Reply], endpoints: Tensor) -> Tensor:
        with self._engine.runner.lender.lend():
            logits = self._engine.head(endpoints[:, None])[:, 0].float()
        if self.repetition_penalty != 1:
            penalise = RepetitionPenaltyLogitsProcessor(self.repetition_penalty)
            for row, reply in enumerate(live):
                seen: Any = torch.tensor([[*reply.wanted.ids, *reply.tokens]], device=logits.device)
                logits[row] = penalise(seen, logits[None, row])[0]
        return logits

    def _decode_tree(
        self,
        recorder: Recorder,
        replies: list[_Reply],
        extend: Callable[[Sequence[_Reply], Tensor], list[bool]],
    ) -> None:
        waiting = deque(replies[i] for i in prefix_order([r.wanted.ids for r in replies]))
        decoder = TreeDecoder(recorder, self._engine.pack_size)
        live: list[_Reply] = []
        endpoints = recorder.states[:0, -1]
        while waiting or live:
            # Refill before the batch thins out: a step costs much the same for few rows as many.
            room = self._max_cached - decoder.cached_tokens - sum(r.to_come for r in live)
            if waiting and len(live) <= self._max_rows // 2 and room > self._max_cached // 4:
                joining = _take(waiting, self._max_rows - len(live), room)
                fresh = decoder.admit([reply.wanted for reply in joining])
                live, endpoints = live + joining, torch.cat([endpoints.cpu(), fresh])
            going = np.flatnonzero(extend(live, endpoints))
            live = [live[row] for row in going]
            decoder.keep(going)
            tokens = np.array([reply.tokens[-1] for reply in live])
            endpoints = decoder.step(tokens) if live else endpoints[:0]

    def _decode_lockstep(
        self,
        recorder: Recorder,
        live: list[_Reply],
        extend: Callable[[Sequence[_Reply], Tensor], list[bool]],
    ) -> None:
        lockstep = self._lockstep(recorder, [reply.wanted for reply in live])
        endpoints = lockstep.prefill()
        while True:
            at = lockstep.length
            going = np.array([len(reply.wanted.ids) > at for reply in live])
            if len(ready := np.flatnonzero(~going)):
                going[ready] = extend([live[row] for row in ready], endpoints[ready])
            if not going.any():
                return
            if not going.all():
                live = [live[row] for row in np.flatnonzero(going)]
                lockstep.keep(np.flatnonzero(going))
            tokens = [r.tokens[-1] if r.tokens else r.wanted.ids[at] for r in live]
            endpoints = lockstep.step(np.array(tokens))

    def _lockstep(
        self, recorder: Recorder, wanted: Sequence[Wanted], watch: Watch | None = None
    ) -> Lockstep:
        engine = self._engine
        return Lockstep(recorder, wanted, engine.caches, engine.rope_switch + 1, watch)

    def _lockstep_batches(self, replies: list[_Reply], alone: bool) -> Iterator[list[_Reply]]:
        batch: list[_Reply] = []
        for reply in sorted(replies, key=lambda reply: len(reply.wanted.ids)):
            length = len(reply.wanted.ids)
            if batch and (
                alone
                or len(batch) >= self._max_rows // 4
                or len(batch) * (length + reply.to_come) > self._max_cached
                or length > len(batch[0].wanted.ids) + _LOCKSTEP_SPREAD
            ):
                yield batch
                batch = []
            batch.append(reply)
        yield batch

    def _setting(self, name: str) -> Any:
        return getattr(getattr(self._engine.runner.network, "generation_config", None), name, None)


def _cache_bytes(runner: Runner) -> int:
    """About what one token's keys and values take."""
    heads = getattr(runner.config, "num_attention_heads", None) or 1
    share = (getattr(runner.config, "num_key_value_heads", None) or heads) / heads
    return int(2 * runner.depth * runner.anatomy.width * share * runner.dtype.itemsize)


def _take(waiting: deque[_Reply], rows: int, tokens: int) -> list[_Reply]:
    taken = [waiting.popleft()]
    tokens -= len(taken[0].wanted.ids) + taken[0].to_come
    while waiting and len(taken) < rows:
        ids = waiting[0].wanted.ids
        tokens -= len(ids) - shared_length(ids, taken[-1].wanted.ids) + waiting[0].to_come
        if tokens < 0:
            break
        taken.append(waiting.popleft())
    return taken


def _sample(logits: Tensor, sampling: Sampling, random: torch.Generator) -> int:
    if sampling.temperature < 1e-5 or sampling.top_p == 0:
        return int(logits.argmax())
    scores: Any = logits.cpu() / sampling.temperature
    if sampling.top_p < 1:
        scores = TopPLogitsWarper(sampling.top_p)(None, scores)
    return int(torch.multinomial(scores.softmax(dim=-1), 1, generator=random))
