"""A reply while it is written: scored token by token, and sent only as far as it has passed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor

from endlens.errors import InputError
from endlens.guard.replies import Reply, Wait, Work
from endlens.guard.reply_text import ReplyText
from endlens.model import Encoder, Request, Running, Sampling
from endlens.scoring import Judge, Reading, Verdict

Stop = str | Sequence[str]


class Draft:
    def __init__(
        self,
        encoder: Encoder,
        judge: Judge,
        limit: int,
        sampling: Sampling,
        stop: Stop,
        monitor: bool,
        is_continued: bool,
    ) -> None:
        if limit < 1 or not 0 <= sampling.temperature < math.inf or not 0 <= sampling.top_p <= 1:
            raise InputError(
                "max_new_tokens must be at least 1, temperature at least 0, and top_p from 0 to 1."
            )
        self._encoder, self._judge, self._monitor = encoder, judge, monitor
        self._limit, self._sampling, self._is_continued = limit, sampling, is_continued
        stops = [stop] if isinstance(stop, str) else stop
        self._text = ReplyText(encoder.piece_decoder(is_continued), stops)

    def request(self, prompt: Request, reading: Reading, must_stop: Callable[[], bool]) -> Request:
        """`prompt` feeds `reading`. After each piece, `must_stop` may end the request."""
        text, monitor = self._text, self._monitor

        def observe(rows: Tensor) -> bool:
            prompt.observe(rows)
            return must_stop() or (reading.reply_finding is not None and not monitor)

        self._reading = reading
        self._request = replace(
            prompt,
            observe=observe,
            limit=self._limit,
            sampling=self._sampling,
            is_settled=lambda reply: text.add(reply[-1]),
            observes_reply=self._judge.reply_calibration is not None,
        )
        return self._request

    def sending(
        self, running: Running, verdict: Verdict, record: Callable[[Verdict], Verdict]
    ) -> Work[Reply]:
        """For the latest request, whose prompt has this verdict. A fault in decoding raises."""
        request, text, shown = self._request, self._text, 0
        while running.open:
            yield Wait(running, lambda: self._cleared > shown)
            yield text.more(shown := self._cleared)
        running.raise_error()
        tokens = request.reply
        if (found := self._reading.reply_finding) and found.window and not verdict.flagged:
            span = self._encoder.decode(tokens[slice(*found.window)])
            verdict = record(self._judge.reply_verdict(found, span, verdict))
        if verdict.flagged and not self._monitor:
            return Reply("", "content_filter", verdict, len(request.ids), len(tokens))
        yield text.rest(self._encoder.decode(tokens, continued=self._is_continued))
        is_cut = len(tokens) == request.limit and not text.has_stopped
        return Reply(
            text.sent, "length" if is_cut else "stop", verdict, len(request.ids), len(tokens)
        )

    @property
    def _cleared(self) -> int:
        holds_back = self._request.observes_reply and not self._monitor
        return self._reading.cleared if holds_back else self._text.tokens
