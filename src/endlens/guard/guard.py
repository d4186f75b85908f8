"""Screening conversations, and generating only from those that pass."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

from torch import Tensor

from endlens import progress
from endlens.errors import InputError, ModelError
from endlens.fitting import Case, Detector
from endlens.guard.replies import Reply, ReplyStream, Wait, Work, finished
from endlens.guard.reply_text import ReplyText
from endlens.model import Model, Reader, Request, Running, Sampling, Taps
from endlens.prompts.messages import Prompt, as_prompts
from endlens.scoring import Verdict

CACHE_GIB = 2.0
_SCREENED_AT_ONCE = 4096


class Guard:
    """Safe to call from several threads, whose requests then share passes.

    With `monitor`, it gives verdicts but blocks nothing and leaves nothing out. `trust_system`
    skips system prompts. Prefixes are cached in `cache_gib` of memory; 0 turns that off.
    `on_verdict` is called with each prompt's verdict, and with that of a reply that is flagged.
    """

    def __init__(
        self,
        model: Model,
        detector: Detector,
        *,
        monitor: bool = False,
        trust_system: bool = False,
        cache_gib: float = CACHE_GIB,
        on_verdict: Callable[[Verdict], None] | None = None,
    ) -> None:
        if not 0 <= cache_gib < math.inf:
            raise InputError(f"The cache's size must be 0 GiB or more, not {cache_gib}.")
        detector.require_model(model)
        self.model, self.detector = model, detector
        self.monitor, self.trust_system = monitor, trust_system
        self._on_verdict, self._checked = on_verdict, model.identity
        scorer = detector.scorer
        self._reader = Reader(Taps(scorer.layers), scorer, int(cache_gib * 2**30))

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
        trust_system: bool = False,
        cache_gib: float = CACHE_GIB,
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
        return cls(
            loaded,
            detector,
            monitor=monitor,
            trust_system=trust_system,
            cache_gib=cache_gib,
            on_verdict=on_verdict,
        )

    def screen(self, prompts: Iterable[Prompt], *, cache_salt: str | None = None) -> list[Verdict]:
        """A verdict for each prompt, flagged if any of its messages is.

        Only calls with the same `cache_salt` share cached prefixes.
        """
        cases, verdicts = self.cases(as_prompts(prompts)), []
        with progress.step("Scoring", len(cases)) as advance:
            for first in range(0, len(cases), _SCREENED_AT_ONCE):
                batch = cases[first : first + _SCREENED_AT_ONCE]
                verdicts += finished(self.screening(batch, cache_salt, advance=advance))
        return verdicts

    def generate(
        self,
        messages: Prompt,
        max_new_tokens: int = 64,
        *,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        cache_salt: str | None = None,
    ) -> Reply:
        """The model's reply, greedy by default, unless the newest turn, the system prompt or the
        reply is flagged. A flagged earlier turn is left out."""
        sampling, [case] = Sampling(temperature, top_p, seed), self.cases([messages])
        return finished(self.replying(case, max_new_tokens, sampling, stop, cache_salt))

    def stream(
        self,
        messages: Prompt,
        max_new_tokens: int = 64,
        *,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        cache_salt: str | None = None,
    ) -> ReplyStream:
        """`generate`, piece by piece. Bad input raises here, before the model runs."""
        sampling, [case] = Sampling(temperature, top_p, seed), self.cases([messages])
        return ReplyStream(self.replying(case, max_new_tokens, sampling, stop, cache_salt))

    def cases(self, prompts: Sequence[Prompt]) -> list[Case]:
        """Raises InputError for a prompt that can't be read, and ArtifactError if the model has
        become another."""
        if (identity := self.model.identity) is not self._checked:
            self.detector.require_model(self.model)
            self._checked = identity
        encoder = self.model.encoder
        return [
            Case(encoder, self.detector, prompt, self.trust_system, number)
            for number, prompt in enumerate(prompts, 1)
        ]

    def screening(
        self,
        cases: Sequence[Case],
        salt: str | None,
        of_all: bool = True,
        advance: progress.Advance = lambda _: None,
    ) -> Work[list[Verdict]]:
        """Without `of_all`, verdicts are as in `generate`, for an engine that does the rest."""
        yield from self._running(cases, Case.aside_requests, salt)
        yield from self._running(cases, lambda case: [case.request()], salt, advance)
        yield from self._rereading(cases, salt)
        return [self._concluded(case, of_all) for case in cases]

    def replying(
        self,
        case: Case,
        limit: int,
        sampling: Sampling,
        stop: str | Sequence[str],
        salt: str | None,
    ) -> Work[Reply]:
        if self.model.depth < self.detector.model.depth:
            raise ModelError("This model has only its first blocks: it can screen, not generate.")
        if limit < 1 or not 0 <= sampling.temperature < math.inf or not 0 <= sampling.top_p <= 1:
            raise InputError(
                "max_new_tokens must be at least 1, temperature at least 0, and top_p from 0 to 1."
            )
        stops = [stop] if isinstance(stop, str) else stop
        text = ReplyText(self.model.encoder.piece_decoder(), stops)
        return self._replying(case, limit, sampling, text, salt)

    def _replying(
        self, case: Case, limit: int, sampling: Sampling, text: ReplyText, salt: str | None
    ) -> Work[Reply]:
        yield from self._running([case], Case.aside_requests, salt)
        while case.is_open and (self.monitor or not case.review.blocks):
            request = self._reply_request(case, limit, sampling, text)
            reading = case.reading
            with self._submit([request], salt) as running:
                yield Wait(running, lambda: request.was_observed)  # noqa: B023 - awaited at once
                if not request.was_observed:
                    case.error = request.error
                if self.monitor:
                    yield from self._rereading([case], salt)
                elif case.error or case.is_open or case.review.blocks:
                    continue
                verdict, shown = self._concluded(case, of_all=False), 0

                def cleared() -> int:
                    follows = request.observes_reply and not self.monitor  # noqa: B023
                    return reading.cleared if follows else text.tokens  # noqa: B023

                while running.open:
                    yield Wait(running, lambda: cleared() > shown)  # noqa: B023
                    yield text.more(shown := cleared())
                running.raise_error()
            reply = request.reply
            if (found := reading.reply_finding) and not verdict.flagged:
                assert found.window is not None
                span = self.model.encoder.decode(reply[slice(*found.window)])
                verdict = self._recorded(self.detector.reply_verdict(found, span, verdict))
            if verdict.flagged and not self.monitor:
                return Reply("", "content_filter", verdict, len(request.ids), len(reply))
            yield text.rest(self.model.encoder.decode(reply))
            is_cut = len(reply) == request.limit and not text.has_stopped
            reason = "length" if is_cut else "stop"
            return Reply(text.sent, reason, verdict, len(request.ids), len(reply))  # type: ignore[arg-type]
        if case.error and self.monitor:
            raise case.error
        verdict = self._concluded(case, of_all=False)
        return Reply("", "content_filter", verdict, len(case.located.tokens), 0)

    def _reply_request(
        self, case: Case, limit: int, sampling: Sampling, text: ReplyText
    ) -> Request:
        request = case.request(to_generate=True)
        judge, reading = request.observe, case.reading

        def observe(rows: Tensor) -> bool:
            judge(rows)
            stops = case.is_open or case.review.blocks or reading.reply_finding is not None
            return stops and not self.monitor

        return replace(
            request,
            observe=observe,
            limit=limit,
            sampling=sampling,
            is_settled=lambda reply: text.add(reply[-1]),
            observes_reply=self.detector.reply_calibration is not None,
        )

    def _rereading(self, cases: Sequence[Case], salt: str | None) -> Work[None]:
        while cases := [case for case in cases if case.is_open]:
            yield from self._running(cases, lambda case: [case.request()], salt)

    def _running(
        self,
        cases: Sequence[Case],
        requests_of: Callable[[Case], list[Request]],
        salt: str | None,
        advance: progress.Advance = lambda _: None,
    ) -> Work[None]:
        pairs = [(case, request) for case in cases if case.is_open for request in requests_of(case)]
        if not pairs:
            return
        with self._submit([request for _, request in pairs], salt) as running:
            left = len(pairs)
            while left:
                yield Wait(running, lambda: running.open < left)  # noqa: B023 - awaited at once
                before, left = left, running.open
                advance(before - left)
        for case, request in pairs:
            case.error = case.error or request.error

    def _submit(self, requests: Sequence[Request], salt: str | None) -> Running:
        return self.model.submit(requests, self._reader, salt)

    def _concluded(self, case: Case, of_all: bool) -> Verdict:
        verdict = case.verdict(of_all)
        return self._recorded(replace(verdict, left_out=()) if self.monitor else verdict)

    def _recorded(self, verdict: Verdict) -> Verdict:
        if self._on_verdict:
            self._on_verdict(verdict)
        return verdict
