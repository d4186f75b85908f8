"""The parameters that this server honours itself. Any other is refused, never ignored."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from endlens.server.failures import ApiError

MAX_STOPS, MAX_MODERATION_INPUTS = 16, 256

LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key", "prompt_cache_retention")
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
}
_MESSAGE_FIELDS = ("role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content")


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


class ChatParameters(_Parameters):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    model: str = ""
    cache_salt: Annotated[str, Field(min_length=1)] | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    seed: int | None = None
    stop: str | Annotated[list[str], Field(max_length=MAX_STOPS)] = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @classmethod
    def of(cls, fields: dict[str, Any]) -> Self:
        parameters = super().of(
            {
                name: value
                for name, value in fields.items()
                if name not in LABELS and value not in _NO_OPS.get(name, ())
            }
        )
        for index, message in enumerate(parameters.messages):
            for name, value in message.items():
                if value and name not in _MESSAGE_FIELDS:
                    raise _unsupported(f"messages.{index}.{name}")
        if len({parameters.max_tokens, parameters.max_completion_tokens} - {None}) > 1:
            clash = "'max_tokens' and 'max_completion_tokens' differ. Give one."
            raise ApiError(400, "invalid_value", clash, "max_tokens")
        return parameters


class ModerationParameters(_Parameters):
    input: str | Annotated[list[Any], Field(min_length=1, max_length=MAX_MODERATION_INPUTS)]
    model: str = ""
    cache_salt: Annotated[str, Field(min_length=1)] | None = None

    @property
    def prompts(self) -> list[Any]:
        """Each string is a prompt of its own. A list of parts is one prompt."""
        items = [self.input] if isinstance(self.input, str) else self.input
        if all(isinstance(item, str) for item in items):
            return items
        return [[{"role": "user", "content": items}]]


def _unsupported(name: str) -> ApiError:
    message = f"This server can't honour '{name}' as given. Leave it out."
    return ApiError(400, "unsupported_parameter", message, name)
