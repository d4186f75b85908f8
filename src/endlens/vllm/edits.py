"""vLLM's answers, made to look as those of `endlens serve` do: blocked, and with a verdict."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from endlens.vllm.marks import KEY

Answer = dict[str, Any]
_EVENT = re.compile(rb"^(?:event: ([^\n]*)\n)?data: (\{[^\n]*)$", re.MULTILINE)


class Editor:
    """Looks only: the text of a blocked reply is gone before it gets here."""

    def __init__(
        self, verdicts: Sequence[Answer | None], choices: int, is_blocked: bool, refusal: str
    ) -> None:
        """Each prompt has a verdict, as the sender may see it, and so many choices."""
        self._verdicts, self._choices = verdicts, choices
        self._is_blocked, self._refusal = is_blocked, refusal
        self._verdict = max(filter(None, verdicts), key=lambda each: each["flagged"], default=None)

    def whole(self, body: bytes) -> bytes:
        answer = json.loads(body)
        if not isinstance(answer, dict):
            return body
        edit: Callable[[Answer], None] = self._response
        if "choices" in answer:
            edit = self._completion
        elif answer.get("type") == "message":
            edit = self._message
        edit(answer)
        return json.dumps(answer).encode()

    def events(self, chunk: bytes) -> bytes:
        return _EVENT.sub(self._event, chunk)

    def _event(self, match: re.Match[bytes]) -> bytes:
        event = json.loads(match[2])
        kind = event.get("type")
        if ended := [each for each in event.get("choices", ()) if each.get("finish_reason")]:
            for choice in ended:
                self._choice(choice)
            prompt = ended[0]["index"] // self._choices
            event["verdict"] = self._verdicts[prompt] if self._verdicts else None
        elif kind in ("response.completed", "response.incomplete"):
            self._response(event["response"])
            event["type"] = "response.incomplete" if self._is_blocked else kind
        elif kind == "message_delta":
            event["verdict"] = self._verdict
            if self._is_blocked:
                event["delta"] |= {"stop_reason": "refusal", "stop_sequence": None}
        else:
            return match[0]
        name = f"event: {event['type']}\n" if match[1] else ""
        return f"{name}data: {json.dumps(event)}".encode()

    def _completion(self, answer: Answer) -> None:
        answer["verdict"] = self._verdict
        for choice in filter(self._choice, answer["choices"]):
            if "message" in choice:
                choice["message"] = {"role": "assistant", "content": self._refusal, "refusal": None}
            else:
                choice["text"] = self._refusal
            choice["logprobs"] = None

    def _choice(self, choice: Answer) -> bool:
        # A sender's stop string is a stop reason too.
        is_blocked = self._is_blocked and choice.get("stop_reason") == KEY
        if is_blocked:
            choice |= {"finish_reason": "content_filter", "stop_reason": None}
        return is_blocked

    def _response(self, answer: Answer) -> None:
        answer["verdict"] = self._verdict
        if self._is_blocked:
            part = {"type": "output_text", "text": self._refusal, "annotations": []}
            item = {"id": f"msg_{answer['id']}", "type": "message", "role": "assistant"}
            answer |= {
                "status": "incomplete",
                "incomplete_details": {"reason": "content_filter"},
                "output": [item | {"status": "incomplete", "content": [part]}],
            }

    def _message(self, answer: Answer) -> None:
        answer["verdict"] = self._verdict
        if self._is_blocked:
            content = [{"type": "text", "text": self._refusal}]
            answer |= {"content": content, "stop_reason": "refusal", "stop_sequence": None}
