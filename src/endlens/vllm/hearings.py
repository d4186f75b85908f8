"""In the front end: one prompt's way through the engine, for the server and for `LLM` alike."""

import math
from collections import OrderedDict
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from weakref import WeakValueDictionary

from endlens.errors import ArtifactError, EndlensError, ModelError
from endlens.fitting import Case
from endlens.model import Encoder, Located
from endlens.prompts.messages import Prompt, as_rendered
from endlens.scoring import Finding, Judge, Verdict
from endlens.scoring.judge import REFERENCE_TEXT
from endlens.vllm.marks import REPORTS, Mark, Report

_ASIDES_KEPT = 256

Findings = Sequence[Finding]


@dataclass(eq=False)
class Errand:
    """A request to the engine. Its first report comes with its first output."""

    mark: Mark
    ids: list[int] | None
    """None for raw text, which goes as vLLM has split it."""
    text: str = ""
    reports: list[Report] = field(default_factory=list)


class Desk:
    """The guard, as one front end has it."""

    def __init__(self, judge: Judge, encoder: Encoder, monitor: bool, trust_system: bool) -> None:
        judge.model.require_template(replace(judge.model, template=encoder.digest), "guard")
        self.judge, self.encoder = judge, encoder
        self.monitor, self.trust_system = monitor, trust_system
        self.asides: OrderedDict[tuple[str | None, str], Findings] = OrderedDict()
        """By cache salt and text. An agent sends the same tools with every request."""
        self._tickets = count()
        self._errands: WeakValueDictionary[int, Errand] = WeakValueDictionary()

    @property
    def held_back(self) -> int:
        """How many of a reply's newest tokens lie in a window that is not yet scored."""
        is_held = self.judge.reply_calibration and not self.monitor
        return (self.judge.scorer.window or 0) if is_held else 0

    def errand(self, mark: Mark, ids: list[int] | None, text: str = "") -> Errand:
        errand = Errand(replace(mark, ticket=next(self._tickets)), ids, text)
        self._errands[errand.mark.ticket] = errand
        return errand

    def receive(self, reports: bytes) -> None:
        for report in REPORTS.validate_json(reports):
            if errand := self._errands.get(report.ticket):
                errand.reports.append(report)

    def checking(self) -> Iterator[Errand]:
        """Raises unless the engine gives the guard's reference states."""
        ids = self.encoder.split(REFERENCE_TEXT).tolist()
        yield (errand := self.errand(Mark("reference", is_fresh=True), ids))
        try:
            _findings(errand)
        except ModelError as error:
            raise ArtifactError(f"vLLM can't run this guard. {error}") from None


class Hearing:
    """Raises InputError at once for a prompt that can't be read. With no prompt, it lets a request
    through unjudged, as a trial does. Raw text is judged as a user's message, and then goes on
    with no template."""

    def __init__(
        self,
        desk: Desk,
        prompt: Prompt | None,
        record: Callable[[Verdict], None],
        is_raw: bool = False,
    ) -> None:
        self._desk, self._record, self._is_raw = desk, record, is_raw or prompt is None
        self.case = (
            None if prompt is None else Case(desk.encoder, desk.judge, prompt, desk.trust_system)
        )
        self.messages = [] if prompt is None else as_rendered(prompt)
        self.answer: Errand | None = None
        """The errand whose output is the reply. None if the prompt is blocked."""
        self.verdict: Verdict | None = None
        """The first that flagged, or else the prompt's."""

    def errands(self, salt: str | None, limit: int | None) -> Iterator[Errand]:
        """Ask for the next once this one has an output. With no limit, it only screens."""
        monitor, replying = self._desk.monitor, None
        if limit is not None:
            is_scored = self.case and self._desk.judge.reply_calibration
            replying = Mark("reply", limit=limit if is_scored else None, monitor=monitor)
        if case := self.case:
            try:
                yield from self._judging(case, salt, replying)
            except EndlensError as error:
                case.error = error
            verdict = case.verdict(of_all=limit is None)
            self._conclude(replace(verdict, left_out=()) if monitor else verdict)
        passes = monitor or (self.verdict and not self.verdict.flagged)
        if replying and passes and self.answer is None:
            place = None if self._is_raw or case is None else case.located
            self.answer = yield from self._sending(replying, place)

    def hear_reply(self) -> None:
        """Take what the engine has said of the reply, once it has ended."""
        judge, verdict = self._desk.judge, self.verdict
        if self.answer is None or verdict is None or verdict.flagged:
            return
        gates = self.answer.mark.gates
        for report in self.answer.reports:
            if report.reply:
                text = self._desk.encoder.decode(report.window)
                return self._conclude(judge.reply_verdict(report.reply, text, verdict))
            # One of several choices may land on the other side of the threshold, by rounding.
            gated = (each for each in report.findings or () if each.extent in gates)
            if report.fault or report.is_cache_miss or any(each.flagged for each in gated):
                cause = f"ModelError: {report.fault or 'The choices of one prompt scored apart.'}"
                return self._conclude(replace(verdict, flagged=True, score=math.inf, error=cause))

    def _judging(self, case: Case, salt: str | None, replying: Mark | None) -> Iterator[Errand]:
        monitor = self._desk.monitor
        reads_all = monitor or replying is None
        replying = None if self._is_raw else replying
        for index, aside in case.asides.items():
            findings = yield from self._of_aside(aside, salt)
            case.take_aside(index, findings)
            if any(each.flagged for each in findings) and not monitor:
                replying = None  # the scheduler knows nothing of this flag
        while case.is_open and (reads_all or not case.review.blocks):
            mark = Mark("screening")
            if replying and self.answer is None:
                mark = replace(replying, gates=() if monitor else case.awaited)
            errand = yield from self._sending(mark, case.located)
            if monitor and mark.purpose == "reply":
                self.answer = errand
            case.take(_findings(errand))
            if mark.purpose == "reply" and not (case.is_open or case.review.blocks):
                self.answer = errand

    def _of_aside(self, aside: Located, salt: str | None) -> Generator[Errand, None, Findings]:
        known, name = self._desk.asides, (salt, aside.tokens.text)
        if (findings := known.pop(name, None)) is None:
            findings = _findings((yield from self._sending(Mark("screening"), aside)))
        known[name] = findings
        if len(known) > _ASIDES_KEPT:
            known.popitem(last=False)
        return findings

    def _sending(self, mark: Mark, place: Located | None) -> Generator[Errand, None, Errand]:
        ids, text = None, ""
        if place:
            mark, text = replace(mark, extents=place.extents), place.tokens.text
            needed = self._desk.judge.scorer.tokens_needed(place.extents)
            ids = place.tokens.ids[: None if mark.purpose == "reply" else needed].tolist()
        yield (errand := self._desk.errand(mark, ids, text))
        if any(report.is_cache_miss for report in errand.reports):
            yield (errand := self._desk.errand(replace(mark, is_fresh=True), ids, text))
        return errand

    def _conclude(self, verdict: Verdict) -> None:
        self.verdict = verdict
        self._record(verdict)


def _findings(errand: Errand) -> Findings:
    report = errand.reports[0] if errand.reports else Report(0)
    if report.findings is None:
        raise ModelError(report.fault or "vLLM's scheduler gave no verdict.")
    return report.findings
