"""`vllm.LLM` with the guard inside."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import vllm
from vllm.sampling_params import RequestOutputKind

from endlens.errors import InputError
from endlens.prompts.requests import other_text
from endlens.scoring import Judge, Verdict
from endlens.vllm.hearings import Errand, Hearing
from endlens.vllm.marks import KEY
from endlens.vllm.seam import front
from endlens.vllm.startup import guarding_options, one_thread, require_version


@dataclass
class _Open:
    hearing: Hearing
    prompt: Any
    params: Any
    options: dict[str, Any]
    errands: Iterator[Errand]
    output: Any
    errand: Errand | None = None


class LLM(vllm.LLM):
    """Takes `vllm.LLM`'s options, and by default the guard's own model.

    Each output has a `verdict`, and a blocked choice has no text and the finish reason
    `content_filter`. `monitor`, `trust_system` and `on_verdict` are as for `Guard`.
    """

    def __init__(
        self,
        model: str | Path | None = None,
        *,
        guard: str | Path,
        monitor: bool = False,
        trust_system: bool = False,
        on_verdict: Callable[[Verdict], None] | None = None,
        **options: Any,
    ) -> None:
        require_version()
        with one_thread():
            judge = Judge.load(guard)
            options["model"] = str(model or judge.model.name)
            options |= guarding_options(Path(guard), judge, options)
        super().__init__(**options)
        engine, renderer = self.llm_engine, self.llm_engine.renderer
        self._record, self._open = on_verdict or (lambda _: None), dict[str, _Open]()
        try:
            self._desk = front.open_desk(engine, judge, monitor, trust_system)
            for errand in self._desk.checking():
                engine.add_request(KEY, *front.request_of(errand, {}, None))
                while engine.has_unfinished_requests():
                    engine.step()
        except BaseException:
            engine.engine_core.shutdown()
            raise
        self._render, renderer.render_cmpl = renderer.render_cmpl, self._texts
        renderer.render_chat = self._chats
        self._add, engine.add_request = engine.add_request, self._begin
        self._step, engine.step = engine.step, self._advance

    def _chats(self, chats: Sequence[Any], params: Any, *args: Any, **kwargs: Any) -> Any:
        renderer, beside = self.llm_engine.renderer, other_text(params.chat_template_kwargs)
        read = [front.chat_of(renderer, each, params, beside) for each in chats]
        hearings = [Hearing(self._desk, each, self._record) for each in read]
        prompts = self._render(list(map(front.tokens_of, hearings)), *args, **kwargs)
        return [each.messages for each in hearings], front.carrying(prompts, hearings)

    def _texts(self, texts: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        hearings = [Hearing(self._desk, front.text_of(t), self._record, is_raw=True) for t in texts]
        return front.carrying(self._render(texts, *args, **kwargs), hearings)

    def _begin(self, request_id: str, prompt: Any, params: Any, **options: Any) -> str:
        hearing = front.hearing_of(prompt, params)
        if hearing is None or params.output_kind != RequestOutputKind.FINAL_ONLY:
            raise InputError("The guard can't judge this request. Use chat() or generate().")
        limit = front.reply_limit(self.llm_engine, params)
        errands = hearing.errands(prompt.get("cache_salt"), limit)
        output = front.blocked(request_id, prompt, params)
        request = self._open[request_id] = _Open(hearing, prompt, params, options, errands, output)
        return self._send_next(request_id, request) or request_id

    def _send_next(self, request_id: str, request: _Open) -> str | None:
        request.errand = next(request.errands, None)
        if request.errand is None:
            return None
        sent = front.request_of(request.errand, request.prompt, request.params)
        return str(self._add(request_id, *sent, **request.options))

    def _advance(self) -> list[Any]:
        finished: list[Any] = []
        for output in self._step():
            request = self._open[output.request_id]
            done, has_more = request.errand, self._send_next(output.request_id, request)
            if done is request.hearing.answer:
                request.output = output
            if not has_more:
                del self._open[output.request_id]
                request.hearing.hear_reply()
                request.output.verdict = request.hearing.verdict
                finished += front.Outlet(self._desk, request.params, "").passing(request.output)
        return finished
