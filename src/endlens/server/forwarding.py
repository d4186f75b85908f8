"""What may go on to an engine: only the fields that are known to be safe, or have been judged."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from endlens.model import Encoder
from endlens.prompts.messages import MESSAGE_FIELDS, as_messages, unescaped
from endlens.prompts.requests import PROMPT_TEXT
from endlens.server.failures import ApiError
from endlens.server.parameters import LABELS

_NUMBERS = (
    *("temperature", "top_p", "top_k", "min_p", "typical_p", "seed", "n", "best_of", "priority"),
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "min_tokens", "n_predict"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "repeat_penalty"),
    *("logprobs", "top_logprobs", "stream", "store", "echo", "parallel_tool_calls", "ignore_eos"),
    *("max_tool_calls", "enable_thinking", "skip_special_tokens", "include_stop_str_in_output"),
    *("add_generation_prompt", "continue_final_message", "cache_prompt", "include_reasoning"),
)
_OUTSIDE_THE_PROMPT = (
    *LABELS,
    *("model", "stop", "stop_token_ids", "stream_options", "logit_bias", "service_tier"),
    *("cache_salt", "request_id", "keep_alive", "include"),
)
_WORDS = ("none", "minimal", "low", "medium", "high", "xhigh", "auto", "concise", "detailed")
_IN_AN_ITEM = {
    "message": ("role", "content", "phase"),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
    "reasoning": ("content", "summary"),
}
_SAFE: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(_NUMBERS, lambda value: isinstance(value, int | float)),
    **dict.fromkeys((*_OUTSIDE_THE_PROMPT, *PROMPT_TEXT), lambda _: True),
    **dict.fromkeys(("reasoning_effort", "verbosity"), lambda value: value in _WORDS),
    "modalities": lambda value: value == ["text"],
    "truncation": lambda value: value == "disabled",
    "background": lambda value: value is False,
    "chat_template_kwargs": lambda value: _only(value, ("enable_thinking",), (True, False)),
    "reasoning": lambda value: _only(value, ("effort", "summary"), (*_WORDS, None)),
}


def require_known(fields: Mapping[str, Any], prompt_fields: tuple[str, ...]) -> None:
    unknown = [
        name
        for name, value in fields.items()
        if value is not None and name not in prompt_fields and not _SAFE.get(name, _never)(value)
    ]
    for name in ("messages", "input"):
        for index, entry in enumerate(_objects(fields.get(name))):
            of_item = (
                "type",
                "id",
                "status",
                *_IN_AN_ITEM.get(str(entry.get("type", "message")), ()),
            )
            known = MESSAGE_FIELDS if name == "messages" else of_item
            unknown += (f"{name}.{index}.{k}" for k, v in entry.items() if v and k not in known)
    if unknown:
        message = f"'{unknown[0]}' could change what the engine reads, unjudged. Leave it out."
        raise ApiError(400, "unscreenable_parameter", message, unknown[0])


def as_judged(fields: dict[str, Any], encoder: Encoder) -> dict[str, Any]:
    """The request in a form that every engine reads alike: each message's parts as one string,
    and each of the model's control strings broken, so that it stays text."""
    fields = dict(fields)
    for name in ("messages", "input"):
        if entries := _objects(fields.get(name)):
            fields[name] = list(map(_joined, entries))
    # A stop string is matched against the reply, and a raw prompt is its sender's to lay out.
    kept = (*_OUTSIDE_THE_PROMPT, "prompt")
    return {k: v if k in kept else _defused(v, encoder.control_pattern) for k, v in fields.items()}


def _joined(entry: dict[str, Any]) -> dict[str, Any]:
    if "role" in entry and isinstance(entry.get("content"), list):
        return as_messages([entry])[0] | {"role": entry["role"]}
    if isinstance(entry.get("output"), list):
        return entry | {
            "output": as_messages([{"role": "tool", "content": entry["output"]}])[0]["content"]
        }
    return entry


def _defused(value: Any, controls: re.Pattern[str]) -> Any:
    if isinstance(value, dict):
        return {_defused(k, controls): _defused(v, controls) for k, v in value.items()}
    if isinstance(value, list):
        return [_defused(item, controls) for item in value]
    if not isinstance(value, str):
        return value
    if not controls.search(plain := unescaped(value)):
        return value
    if plain != value:  # JSON in a string, which the engine will parse
        value = re.sub(r"(?<!\\)((?:\\\\)*)\\(/|u[0-9a-fA-F]{4})", _unescape, value)
    for _ in range(len(value)):
        value, count = controls.subn(
            lambda m: f"{m[0][0]}\u200b{m[0][1:]}" if m[0][1:] else "\ufffd", value
        )
        if not count:
            break
    return value


def _unescape(match: re.Match[str]) -> str:
    character = "/" if match[2] == "/" else chr(int(match[2][1:], 16))
    must_stay = character in '"\\' or character < " " or "\ud800" <= character <= "\udfff"
    return match[0] if must_stay else match[1] + character


def _objects(value: Any) -> list[dict[str, Any]]:
    return value if isinstance(value, list) and all(isinstance(v, dict) for v in value) else []


def _only(value: Any, names: tuple[str, ...], choices: tuple[Any, ...]) -> bool:
    return isinstance(value, dict) and all(k in names and v in choices for k, v in value.items())


def _never(_: Any) -> bool:
    return False
