"""Screening conversations, and generating only from those that pass."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

from endlens import progress
from endlens.batching import Ids
from endlens.errors import InputError, ModelError
from endlens.fitting import Case, Detector
from endlens.guard.draft import Draft, Stop
from endlens.guard.replies import Reply, ReplyStream, Wait, Work, finished
from endlens.model import Model, Reader, Request, Running, Sampling, Taps, Tokens
from endlens.prompts.messages import Prompt, as_prompts
from endlens.scoring import Reading, Verdict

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
        encoder, self._is_customised = self.model.encoder, self.model.is_customised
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
        yield from self._running(cases, self._screening_request, salt, advance)
        yield from self._rereading(cases, salt)
        return [self._concluded(case, of_all) for case in cases]

    def replying(
        self, case: Case, limit: int, sampling: Sampling, stop: Stop, salt: str | None
    ) -> Work[Reply]:
        return self._replying(case, self._draft(case.located.tokens, limit, sampling, stop), salt)

    def continuing(
        self, case: Case, text: str, limit: int, sampling: Sampling, stop: Stop, salt: str | None
    ) -> Work[Reply]:
        """Raw text is judged as a user's message, in `case`, and then goes on with no template."""
        [tokens] = self.model.encoder.encode([text], chat=False)
        return self._continuing(case, tokens.ids, self._draft(tokens, limit, sampling, stop), salt)

    def _draft(self, prompt: Tokens, limit: int, sampling: Sampling, stop: Stop) -> Draft:
        if self.model.depth < self.detector.model.depth:
            raise ModelError("This model has only its first blocks: it can screen, not generate.")
        encoder, is_continued = self.model.encoder, prompt.is_continued
        return Draft(encoder, self.detector, limit, sampling, stop, self.monitor, is_continued)

    def _replying(self, case: Case, draft: Draft, salt: str | None) -> Work[Reply]:
        def must_stop() -> bool:
            return not self.monitor and (case.is_open or case.review.blocks)

        yield from self._running([case], Case.aside_requests, salt)
        while case.is_open and (self.monitor or not case.review.blocks):
            request = draft.request(case.request(whole=True), case.reading, must_stop)
            with self._submit([request], salt) as running:
                yield Wait(running, partial(getattr, request, "was_observed"))
                if not request.was_observed:
                    case.error = request.error
                elif not must_stop():
                    yield from self._rereading([case], salt)
                    verdict = self._concluded(case, of_all=False)
                    return (yield from draft.sending(running, verdict, self._recorded))
        if case.error and self.monitor:
            raise case.error
        verdict = self._concluded(case, of_all=False)
        return Reply("", "content_filter", verdict, len(case.located.tokens), 0)

    def _continuing(self, case: Case, ids: Ids, draft: Draft, salt: str | None) -> Work[Reply]:
        [verdict] = yield from self.screening([case], salt, of_all=False)
        if verdict.flagged and not self.monitor:
            return Reply("", "content_filter", verdict, len(ids), 0)
        reading = Reading(self.detector, (), len(ids))
        request = draft.request(Request(ids, 0, reading.feed_rows), reading, lambda: False)
        with self._submit([request], salt) as running:
            return (yield from draft.sending(running, verdict, self._recorded))

    def _screening_request(self, case: Case) -> list[Request]:
        return [case.request(whole=self._is_customised)]  # a hook may act on the last token

    def _rereading(self, cases: Sequence[Case], salt: str | None) -> Work[None]:
        while cases := [case for case in cases if case.is_open]:
            yield from self._running(cases, self._screening_request, salt)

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
