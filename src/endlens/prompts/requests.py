"""The one reading of a request's body, for every route and for files of logged requests."""

from collections.abc import Iterable, Mapping
from typing import Any

from endlens.errors import InputError
from endlens.prompts.messages import Chat, Prompt, as_messages, plain_lines, unescaped

PROMPT_TEXT = (
    *("tools", "functions", "tool_choice", "function_call", "documents", "prediction", "suffix"),
    *("response_format", "text", "json_schema", "guided_json", "structured_outputs", "grammar"),
)
"""Fields that an engine may write into its prompt, or that force words into its reply."""

# Fixed words carry nothing of the sender's, and judging them would only add false alarms.
_SWITCHES: tuple[Any, ...] = (
    *("auto", "none", "required", {"type": "text"}, {"type": "json_object"}),
    *({"format": {"type": "text"}}, {"format": {"type": "json_object"}}),
    *({"type": "auto"}, {"type": "any"}, {"type": "none"}),
)


def chat_of(body: Mapping[str, Any]) -> Chat:
    """What is judged of a body for chat completions or for responses."""
    if "messages" in body:
        if not isinstance(body["messages"], list) or not body["messages"]:
            raise InputError("'messages' must list at least one message.")
        chat = Chat(as_messages(body["messages"]))
        chat.sources = [[index] for index in range(len(chat))]
    else:
        chat = _of_items(body.get("input"), body.get("instructions"))
    chat.other_text = other_text(body)
    if isinstance(tools := body.get("tools"), list) and tools:
        chat.options["tools"] = list(map(_as_function, tools))
    if (thinking := _thinking(body)) is not None:
        chat.options["enable_thinking"] = thinking
    return chat


def alone(text: str, beside: str) -> Prompt:
    """Text to judge as a user's message, with the rest of its request."""
    if not beside:
        return text
    chat = Chat([{"role": "user", "content": text}])
    chat.other_text = beside
    return chat


def other_text(body: Mapping[str, Any]) -> str:
    fields = [v for k, v in sorted(body.items()) if k in PROMPT_TEXT and v and v not in _SWITCHES]
    return "\n".join(plain_lines(unescaped(fields)))


def _thinking(body: Mapping[str, Any]) -> bool | None:
    nested = [body.get(name) for name in ("chat_template_kwargs", "reasoning")]
    given = {k: v for each in (body, *nested) if isinstance(each, Mapping) for k, v in each.items()}
    if isinstance(switch := given.get("enable_thinking"), bool):
        return switch
    effort = given.get("reasoning_effort") or given.get("effort")
    return None if effort is None else effort != "none"


def _as_function(tool: Any) -> Any:
    """Responses give a tool's fields flat. Templates expect them as chat completions do."""
    if not isinstance(tool, Mapping) or "name" not in tool:
        return tool
    return {"type": "function", "function": {k: v for k, v in tool.items() if k != "type"}}


def _of_items(items: Any, instructions: Any) -> Chat:
    items = [{"role": "user", "content": items}] if isinstance(items, str) else items
    if not isinstance(items, list) or not items or not all(isinstance(i, Mapping) for i in items):
        raise InputError("'input' must be a string, or a list of at least one item.")
    messages: list[dict[str, Any]] = []
    sources: list[list[int]] = []
    if instructions:
        messages, sources = [{"role": "system", "content": instructions}], [[]]
    for index, item in enumerate(items):
        message = _of_item(item)
        # A thought, the text after it and the calls after that are one assistant message.
        last = messages[-1] if messages else {}
        goes_on = last.get("role") == message.get("role") == "assistant"
        if goes_on and (
            "tool_calls" in message or ("content" in message and not last.get("content"))
        ):
            calls = [*last.get("tool_calls", ()), *message.get("tool_calls", ())]
            last |= message | {"tool_calls": calls}
            sources[-1].append(index)
        else:
            messages.append({"content": ""} | message)
            sources.append([index])
    chat = Chat(as_messages(messages))
    chat.sources = sources
    return chat


def _of_item(item: Mapping[str, Any]) -> dict[str, Any]:
    match item.get("type", "message"):
        case "message":
            return {"role": item.get("role"), "content": item.get("content")}
        case "function_call":
            function = {"name": item.get("name"), "arguments": item.get("arguments")}
            call = {"id": item.get("call_id"), "type": "function", "function": function}
            return {"role": "assistant", "tool_calls": [call]}
        case "function_call_output":
            return {
                "role": "tool",
                "tool_call_id": item.get("call_id"),
                "content": item.get("output"),
            }
        case "reasoning" if not item.get("encrypted_content"):
            parts = [*_listed(item.get("content")), *_listed(item.get("summary"))]
            return {"role": "assistant", "reasoning": "\n".join(plain_lines(parts))}
    raise InputError(f"An item of type {item.get('type')!r} brings text that can't be read.")


def _listed(parts: Any) -> Iterable[Any]:
    listed = parts if isinstance(parts, list) else [parts] if parts else []
    return (part.get("text", part) if isinstance(part, Mapping) else part for part in listed)
