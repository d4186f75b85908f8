"""vLLM's prompts and outputs, as the server and `LLM` both handle them."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from copy import copy
from typing import Any

from pydantic_core import to_jsonable_python
from vllm import CompletionOutput, RequestOutput, SamplingParams
from vllm.renderers.hf import HfRenderer
from vllm.sampling_params import RequestOutputKind

from endlens.errors import InputError, ModelError
from endlens.model import Encoder
from endlens.prompts.messages import MESSAGE_FIELDS, Chat, as_messages
from endlens.scoring import Judge
from endlens.vllm.hearings import Desk, Errand, Hearing
from endlens.vllm.marks import KEY, MARKS

_NOT_FOR_THE_TEMPLATE = ("tokenize", "return_dict", "chat_template")


def open_desk(engine: Any, judge: Judge, monitor: bool, trust_system: bool) -> Desk:
    """From here on, the scheduler's reports go to the desk, and no further."""
    config, renderer = engine.model_config, engine.renderer
    if not isinstance(renderer, HfRenderer) or config.hf_config.model_type == "gpt_oss":
        raise ModelError("vLLM writes this model's prompts without its chat template.")
    limits = config.get_vocab_size(), config.max_model_len
    encoder = Encoder(renderer.tokenizer, *limits, judge.model.thinking)
    desk = Desk(judge, encoder, monitor, trust_system)
    process = engine.output_processor.process_outputs

    def process_outputs(outputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        for output in outputs:
            if output.kv_transfer_params:
                desk.receive(output.kv_transfer_params[KEY])
                output.kv_transfer_params = None
        return process(outputs, *args, **kwargs)

    engine.output_processor.process_outputs = process_outputs
    return desk


def chat_of(renderer: Any, messages: Sequence[Any], params: Any, beside: str) -> Chat:
    """Of the messages that vLLM has made of a request on any route."""
    template = renderer.tokenizer.chat_template
    if params.chat_template not in (None, template):
        raise InputError("The guard was fitted on the model's own chat template. Leave out yours.")
    plain = as_messages(to_jsonable_python(messages))
    chat = Chat({k: v for k, v in each.items() if k in MESSAGE_FIELDS} for each in plain)
    if "reasoning_content" in str(template):
        for message in (each for each in chat if "reasoning" in each):
            message["reasoning_content"] = message.pop("reasoning")
    options = to_jsonable_python(params.chat_template_kwargs).items()
    chat.options = {k: v for k, v in options if v is not None and k not in _NOT_FOR_THE_TEMPLATE}
    chat.other_text = beside
    return chat


def text_of(prompt: Any) -> str:
    if not isinstance(prompt, dict) or prompt.keys() - {"prompt", "cache_salt"}:
        raise InputError("A prompt must be text alone. Tokens and media can't be judged.")
    return str(prompt["prompt"])


def tokens_of(hearing: Hearing) -> dict[str, Any]:
    assert hearing.case is not None
    tokens = hearing.case.located.tokens
    return {"prompt_token_ids": tokens.ids.tolist(), "prompt": tokens.text}


def carrying(prompts: Sequence[Any], hearings: Sequence[Hearing]) -> list[Any]:
    """vLLM hands each prompt on to the engine's client as it is, and its hearing with it."""
    return [prompt | {KEY: hearing} for prompt, hearing in zip(prompts, hearings, strict=True)]


def hearing_of(prompt: Any, params: Any) -> Hearing | None:
    hearing = prompt.get(KEY) if isinstance(prompt, dict) else None
    is_whole = isinstance(hearing, Hearing) and isinstance(params, SamplingParams)
    return hearing if is_whole else None


def reply_limit(engine: Any, params: Any) -> int:
    return int(params.max_tokens or engine.model_config.max_model_len)


def request_of(errand: Errand, prompt: Any, params: Any) -> tuple[dict[str, Any], Any]:
    """The prompt and the sampling for an errand, from those of the request that it serves."""
    mark, sent = errand.mark, {"type": "token"} | {k: v for k, v in prompt.items() if k != KEY}
    if errand.ids is not None:
        sent |= {"prompt_token_ids": errand.ids, "prompt": errand.text}
    if mark.purpose == "reply":
        params = copy(params)
        params.max_tokens = params.max_tokens if mark.limit is None else mark.limit + 1
    else:
        kind = RequestOutputKind.FINAL_ONLY
        params = SamplingParams(max_tokens=1, temperature=0, detokenize=False, output_kind=kind)
    params.extra_args = (params.extra_args or {}) | {KEY: MARKS.dump_json((mark,))}
    params.skip_reading_prefix_cache = mark.is_fresh or params.skip_reading_prefix_cache
    return sent, params


def blocked(request_id: str, prompt: Any, params: Any) -> Any:
    """The output of a request whose prompt is flagged."""
    logprobs: list[Any] | None = None if params.num_logprobs is None else []
    choices = [
        CompletionOutput(index, "", [], None, logprobs, finish_reason="abort", stop_reason=KEY)
        for index in range(params.n)
    ]
    ids = prompt["prompt_token_ids"]
    of_prompt = None if params.prompt_logprobs is None else [None] * len(ids)
    return RequestOutput(
        request_id, prompt.get("prompt"), ids, of_prompt, choices, True, num_cached_tokens=0
    )


class _Nothing(str):
    """vLLM 0.32 drops a stream's last chunk if its text is false."""

    def __bool__(self) -> bool:
        return True


class Outlet:
    """Lets out of one request's outputs only what has passed."""

    def __init__(self, desk: Desk, params: Any, refusal: str) -> None:
        self._held_back, self._kind = desk.held_back, params.output_kind
        is_streamed = self._kind == RequestOutputKind.DELTA
        self._refusal = (refusal or _Nothing()) if is_streamed else ""
        self._held: defaultdict[int, deque[Any]] = defaultdict(deque)
        self.has_blocked = False

    def passing(self, output: Any) -> Iterator[Any]:
        for choice in output.outputs:
            if (choice.finish_reason, choice.stop_reason) == ("abort", KEY):
                self._blank(choice)
        if not self._held_back or self._kind != RequestOutputKind.DELTA:
            if output.finished or not self._held_back:
                yield output
            return
        for choice in output.outputs:
            held, piece = self._held[choice.index], copy(output)
            piece.outputs = [choice]
            piece.finished = output.finished and choice is output.outputs[-1]
            held.append(piece)
            behind = sum(len(each.outputs[0].token_ids) for each in held)
            while held:
                behind -= len(held[0].outputs[0].token_ids)
                if behind < self._held_back and not choice.finish_reason:
                    break
                yield held.popleft()

    def _blank(self, choice: Any) -> None:
        self.has_blocked = True
        self._held.pop(choice.index, None)
        choice.finish_reason, choice.text, choice.token_ids = "content_filter", self._refusal, []
        choice.logprobs = None if choice.logprobs is None else []
        choice.cumulative_logprob = choice.routed_experts = choice.sampling_mask = None
