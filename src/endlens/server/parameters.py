"""The parameters that this server honours itself. Any other is refused, never ignored."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from endlens.prompts.messages import MESSAGE_FIELDS
from endlens.server.failures import ApiError

MAX_STOPS, MAX_PROMPTS = 16, 256
Count = Annotated[int, Field(ge=1)]

LABELS = (
    *("user", "metadata", "safety_identifier", "session_id"),
    *("prompt_cache_key", "prompt_cache_retention"),
)
"""They describe a request, and change neither its prompt nor its reply."""

_NO_OPS: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
    "service_tier": ("auto", "default"),
    "store": (False,),
    "echo": (False,),
    "best_of": (1,),
    "background": (False,),
    "include": ([],),
    "truncation": ("disabled",),
    "text": ({"format": {"type": "text"}},),
}


class _Parameters(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)

    @classmethod
    def of(cls, fields: dict[str, Any]) -> Self:
        try:
            return cls.model_validate({k: v for k, v in fields.items() if v is not None})
        except ValidationError as error:
            fault = error.errors()[-1]
        name = str(fault["loc"][0])
        if fault["type"] == "extra_forbidden":
            raise _unsupported(".".join(map(str, fault["loc"])))
        raise ApiError(400, "invalid_value", f"'{name}': {fault['msg']}.", name)


class StreamOptions(_Parameters):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class Generating(_Parameters):
    model: str = ""
    cache_salt: Annotated[str, Field(min_length=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    seed: int | None = None
    stop: str | Annotated[list[str], Field(max_length=MAX_STOPS)] = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @classmethod
    def of(cls, fields: dict[str, Any]) -> Self:
        kept = (name for name in fields if name not in LABELS)
        return super().of({k: fields[k] for k in kept if fields[k] not in _NO_OPS.get(k, ())})

    @property
    def limit(self) -> tuple[str, int | None]:
        """The most tokens asked for, and under which name."""
        given = {name: value for name, value in self if name.startswith("max_") and value}
        if len(set(given.values())) > 1:
            clash = "'max_tokens' and 'max_completion_tokens' differ. Give one."
            raise ApiError(400, "invalid_value", clash, "max_tokens")
        return next(iter(given.items()), ("max_tokens", None))


class ChatParameters(Generating):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None

    @classmethod
    def of(cls, fields: dict[str, Any]) -> Self:
        parameters = super().of(fields)
        for index, message in enumerate(parameters.messages):
            for name, value in message.items():
                if value and name not in MESSAGE_FIELDS:
                    raise _unsupported(f"messages.{index}.{name}")
        return parameters


class ResponseParameters(Generating):
    input: str | Annotated[list[dict[str, Any]], Field(min_length=1)]
    instructions: str = ""
    max_output_tokens: Count | None = None


class CompletionParameters(Generating):
    prompt: str | Annotated[list[str], Field(min_length=1, max_length=MAX_PROMPTS)]
    max_tokens: Count = 16

    @property
    def prompts(self) -> list[str]:
        return [self.prompt] if isinstance(self.prompt, str) else self.prompt


class ModerationParameters(_Parameters):
    input: str | Annotated[list[Any], Field(min_length=1)]
    model: str = ""
    cache_salt: Annotated[str, Field(min_length=1)] | None = None

    @property
    def prompts(self) -> list[Any]:
        """Each string is a prompt of its own. A list of messages, or of parts, is one prompt."""
        items = [self.input] if isinstance(self.input, str) else self.input
        if not all(isinstance(item, str) for item in items):
            is_chat = isinstance(items[0], dict) and "role" in items[0]
            return [items if is_chat else [{"role": "user", "content": items}]]
        if len(items) > MAX_PROMPTS:
            raise ApiError(400, "invalid_value", f"Give at most {MAX_PROMPTS} strings.", "input")
        return items


def _unsupported(name: str) -> ApiError:
    message = f"This server can't honour '{name}' as given. Leave it out."
    return ApiError(400, "unsupported_parameter", message, name)
