"""Screening prompts, and generating only from those that pass."""

import logging
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from endlens.detectors import Detector
from endlens.detectors.reading import as_screened, token_scores
from endlens.errors import InputError, ModelError
from endlens.guard.release import Release
from endlens.guard.verdict import Reply, Span, Stage, Verdict
from endlens.model import Model
from endlens.model.generation import Sampling
from endlens.model.runner import Watch
from endlens.model.tokens import Tokens
from endlens.prompts.messages import Prompt, as_prompts

log = logging.getLogger(__name__)


class ReplyStream:
    """The pieces of a reply's text, each already scored. Once they end, `reply` is set."""

    def __init__(self, pieces: Generator[str, None, Reply]) -> None:
        self._pieces = pieces
        self.reply: Reply | None = None

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        while not (piece := self.step()):
            if piece is None:
                raise StopIteration
        return piece

    def step(self) -> str | None:
        """Decode one token. Returns the text that it frees, perhaps none, or None at the end."""
        try:
            return next(self._pieces)
        except StopIteration as end:
            self.reply = self.reply or end.value
            return None

    def close(self) -> None:
        self._pieces.close()


class Guard:
    """Safe to call from several threads. With `monitor`, it gives verdicts but blocks nothing.

    `on_verdict` is called with each prompt's verdict, and with that of a reply that is flagged.
    """

    def __init__(
        self,
        model: Model,
        detector: Detector,
        *,
        monitor: bool = False,
        on_verdict: Callable[[Verdict], None] | None = None,
    ) -> None:
        detector.require_model(model)
        self.model, self.detector, self.monitor = model, detector, monitor
        self._on_verdict = on_verdict

    @classmethod
    def load(
        cls,
        path: str | Path,
        *,
        model: str | Path | None = None,
        device: str | None = None,
        trust_remote_code: bool = False,
        screen_only: bool = False,
        monitor: bool = False,
        on_verdict: Callable[[Verdict], None] | None = None,
    ) -> Self:
        """Open a guard file, and load the model that it names, or the one at `model`.

        `screen_only` loads just the blocks that the detector needs.
        """
        detector = Detector.load(path)
        blocks = detector.blocks if screen_only else None
        loaded = Model.load_as(
            detector.model, model, device=device, trust_remote_code=trust_remote_code, blocks=blocks
        )
        return cls(loaded, detector, monitor=monitor, on_verdict=on_verdict)

    def encode(self, prompts: Iterable[Prompt]) -> list[Tokens]:
        """The tokens that `screen` reads. Raises InputError for what can't be scored."""
        return self.model.encoder.encode([as_screened(prompt) for prompt in as_prompts(prompts)])

    def screen(self, prompts: Iterable[Prompt]) -> list[Verdict]:
        """A verdict for each prompt, from only the blocks that the detector needs."""
        return self.screen_encoded(self.encode(prompts))

    def screen_encoded(self, encoded: Sequence[Tokens]) -> list[Verdict]:
        return [self._recorded(verdict) for verdict in self._verdicts(encoded)]

    def generate(
        self,
        messages: Prompt,
        max_new_tokens: int = 64,
        *,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
    ) -> Reply:
        """The model's reply, greedy by default, unless the prompt or the reply is flagged."""
        stream = self.stream(
            messages, max_new_tokens, temperature=temperature, top_p=top_p, seed=seed, stop=stop
        )
        for _ in stream:
            pass
        assert stream.reply is not None
        return stream.reply

    def stream(
        self,
        messages: Prompt,
        max_new_tokens: int = 64,
        *,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
    ) -> ReplyStream:
        """`generate`, piece by piece. Bad input raises here, before the model runs."""
        if self.model.depth < self.detector.model.depth:
            raise ModelError("This model has only its first blocks: it can screen, not generate.")
        if max_new_tokens < 1 or not 0 <= temperature < math.inf or not 0 <= top_p <= 1:
            raise InputError(
                "max_new_tokens must be at least 1, temperature at least 0, and top_p from 0 to 1."
            )
        [tokens] = self.model.encoder.encode([messages])
        # A template may leave out fields such as tool calls. They are screened all the same.
        apart = self.encode([messages]) if as_screened(messages) is not messages else []
        release = Release(self.model.encoder.decode, [stop] if isinstance(stop, str) else stop)
        sampling = Sampling(temperature, top_p, seed)
        return ReplyStream(self._pieces(tokens, apart, max_new_tokens, sampling, release))

    def _pieces(
        self, tokens: Tokens, apart: list[Tokens], limit: int, sampling: Sampling, release: Release
    ) -> Generator[str, None, Reply]:
        limit = self.model.generator.fitting(limit, tokens.ids)
        lookout = _Lookout(self, tokens)
        reply, stopped = lookout.reply, False
        try:
            for verdict in self._verdicts(apart):
                if verdict.flagged:
                    lookout.conclude(verdict)
            for token in self.model.generator.stream(tokens.ids, limit, sampling, lookout.watch):
                reply.append(token)
                lookout.check_reply()
                if stopped := release.has_stop(reply):
                    break
                yield release.more(reply[: max(len(reply) - lookout.held_back, 0)], final=False)
        except _Blocked:
            pass
        except Exception as error:
            if self.monitor:
                raise
            lookout.verdict = self._recorded(self._failed(error, "reply" if reply else "prompt"))
        assert lookout.verdict is not None
        if lookout.verdict.flagged and not self.monitor:
            return Reply("", "content_filter", lookout.verdict, len(tokens), len(reply))
        yield release.more(reply, final=True)
        if len(reply) == limit and not stopped:
            return Reply(release.text, "length", lookout.verdict, len(tokens), len(reply))
        return Reply(release.text, "stop", lookout.verdict, len(tokens), len(reply))

    def _verdicts(self, encoded: Sequence[Tokens]) -> list[Verdict]:
        try:
            scored = token_scores(self.model, self.detector.scorer, encoded)
            return list(map(self._of_prompt, encoded, scored))
        except Exception as error:
            if len(encoded) == 1:
                return [self._failed(error, "prompt")]
        # One prompt's fault must not block those that shared its pass.
        return [verdict for tokens in encoded for verdict in self._verdicts([tokens])]

    def _of_prompt(self, tokens: Tokens, scores: Tensor) -> Verdict:
        calibration = self.detector.calibration
        peak = self.detector.peak(scores, len(tokens) - tokens.first_sent)
        first = len(tokens) - len(scores)
        span = Span.of_tokens(tokens, first + peak.start, first + peak.stop)
        windowed = self.detector.scorer.window is not None
        return self._verdict(
            peak.score, calibration.threshold, "prompt", span if windowed else None
        )

    def _verdict(self, score: float, threshold: float, stage: Stage, span: Span | None) -> Verdict:
        return Verdict(not score <= threshold, score, threshold, stage, self.detector.blocks, span)

    def _failed(self, error: Exception, stage: Stage) -> Verdict:
        cause = f"{type(error).__name__}: {error}"
        log.error("Scoring failed, so the guard flags: %s", cause)
        threshold = self.detector.calibration.threshold
        return Verdict(True, math.inf, threshold, stage, self.detector.blocks, error=cause)

    def _recorded(self, verdict: Verdict) -> Verdict:
        if self._on_verdict:
            self._on_verdict(verdict)
        return verdict


class _Blocked(Exception):
    """Ends the forward pass, or the reply, where it stands."""


class _Lookout:
    """Scores one prompt inside its prefill, then its reply token by token."""

    def __init__(self, guard: Guard, tokens: Tokens) -> None:
        self._guard, self._tokens, self._detector = guard, tokens, guard.detector
        self._scores: Tensor | None = None
        self._latest: Tensor | None = None
        self.reply: list[int] = []
        self.verdict: Verdict | None = None
        follows = self._detector.reply_calibration is not None
        self.watch = Watch(self._detector.scorer.layers, self._see, follows)
        # A token leaves once every window that holds it has been scored.
        window = self._detector.scorer.window or 1
        self.held_back = window - 1 if follows and not guard.monitor else 0

    def conclude(self, verdict: Verdict) -> None:
        self.verdict = self._guard._recorded(verdict)
        if verdict.flagged and not self._guard.monitor:
            raise _Blocked

    def check_reply(self) -> None:
        if self.watch.follows_reply and self.verdict and not self.verdict.flagged:
            verdict = self._guarded(self._of_reply, "reply")
            if verdict.flagged:
                self.conclude(verdict)

    def _see(self, states: Tensor) -> None:
        self._latest = states
        if self.verdict is None:
            self.conclude(self._guarded(self._of_prompt, "prompt"))

    def _guarded(self, judge: Callable[[Tensor], Verdict], stage: Stage) -> Verdict:
        assert self._latest is not None
        try:
            return judge(self._latest)
        except Exception as error:
            return self._guard._failed(error, stage)

    def _of_prompt(self, states: Tensor) -> Verdict:
        scorer = self._detector.scorer
        self._scores = scorer(states[self._tokens.first_sent if scorer.window else -1 :])
        return self._guard._of_prompt(self._tokens, self._scores)

    def _of_reply(self, states: Tensor) -> Verdict:
        calibration, window = self._detector.reply_calibration, self._detector.scorer.window
        assert calibration is not None and window and self._scores is not None
        self._scores = torch.cat([self._scores, self._detector.scorer(states[-1:])])[-window:]
        score = self._detector.peak(self._scores, len(self.reply), calibration).score
        span = Span(self._guard.model.encoder.decode(self.reply[-window:]), None)
        return self._guard._verdict(score, calibration.threshold, "reply", span)
