"""What is checked before vLLM starts, and the options that put the guard inside it."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from endlens.errors import ArtifactError, InputError, ResourceError

if TYPE_CHECKING:
    from endlens.scoring import Judge

OLDEST, NEWEST = (0, 32), (0, 36)
_DRAFTERS = ("ngram", "ngram_gpu", "suffix")
_OTHER_NAMES = {"float": "float32", "half": "float16"}

_NO_STATES = "the guard's layers would not reach it for every token"
_UNSCORED = "it brings tokens that the guard has not scored"
_OTHER_WEIGHTS = "it runs other weights than the guard was fitted on"
_OTHER_TEXT = "it gives the model other input than the guard was fitted on"
_TAKEN = "the guard needs its own"

_REFUSED: dict[str, tuple[tuple[Any, ...], str]] = {
    # For each option: the values that leave it off, and why it must be.
    "pipeline_parallel_size": ((1,), _NO_STATES),
    "decode_context_parallel_size": ((1,), _NO_STATES),
    "prefill_context_parallel_size": ((1,), _NO_STATES),
    "kv_sharing_fast_prefill": ((), _NO_STATES),
    "enable_dbo": ((), _NO_STATES),
    "runner": (("auto", "generate"), "the guard is for a model that generates"),
    "convert": (("auto", "none"), "the guard is for a model that generates"),
    "kv_transfer_config": ((), _UNSCORED),
    "kv_offloading_size": ((), _UNSCORED),
    "enable_prompt_embeds": ((), _UNSCORED),
    "enable_lora": ((), _OTHER_WEIGHTS),
    "quantization": ((), _OTHER_WEIGHTS),
    "quantization_config": ((), _OTHER_WEIGHTS),
    "model_weights": ((), _OTHER_WEIGHTS),
    "weight_transfer_config": ((), _OTHER_WEIGHTS),
    "chat_template": ((), _OTHER_TEXT),
    "tokenizer_mode": (("auto", "hf"), _OTHER_TEXT),
    "skip_tokenizer_init": ((), _OTHER_TEXT),
    "tokens_only": ((), _OTHER_TEXT),
    "grpc": ((), "its requests would not be marked"),
    "grpc_port": ((), "its requests would not be marked"),
    "worker_cls": (("auto",), _TAKEN),
    "scheduler_cls": ((), _TAKEN),
}


def require_version() -> None:
    wanted = "vLLM {}.{} to {}.{}".format(*OLDEST, *NEWEST)
    try:
        version = metadata.version("vllm")
    except metadata.PackageNotFoundError:
        raise ResourceError(f"This needs {wanted}. Install endlens in its environment.") from None
    if not OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= NEWEST:
        raise InputError(f"The guard runs inside {wanted}, and this is vLLM {version}.")


def guarding_options(guard: Path, judge: "Judge", given: Mapping[str, Any]) -> dict[str, Any]:
    """The options to set over those given, by their names in Python. Raises for any that the
    guard can't cover."""
    _require_covered(judge, given)
    known, model = judge.model, str(given["model"])
    revision = given.get("revision") or (known.revision if model == known.name else None)
    if not known.revision or (model, revision) != (known.name, known.revision):
        _require_weights(judge, model, revision, bool(given.get("trust_remote_code")))
    # vLLM keys its compiled graphs by this, and not by the worker's class.
    ours = {"guard": str(guard.resolve()), "layers": list(judge.scorer.layers)}
    return {
        "dtype": known.dtype,
        "worker_cls": "endlens.vllm.seam.engine.Worker",
        "scheduler_cls": "endlens.vllm.seam.engine.scheduler",
        "additional_config": {**(given.get("additional_config") or {}), "endlens": ours},
    } | ({"revision": revision} if revision else {})


@contextmanager
def one_thread() -> Iterator[None]:
    """vLLM may fork, and a child hangs if its parent has used torch's threads."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _require_covered(judge: "Judge", given: Mapping[str, Any]) -> None:
    for name, (off, reason) in _REFUSED.items():
        if given.get(name) and given[name] not in off:
            raise InputError(f"The guard can't run with --{name.replace('_', '-')}: {reason}.")
    drafter = given.get("speculative_config") or {}
    named = {each for k in ("method", "model") for each in (drafter.get(k), given.get(f"spec_{k}"))}
    if not named <= {None, *_DRAFTERS} or (drafter and named == {None}):
        raise InputError(
            "The guard can't run with this speculative decoding: a drafting model would take the "
            f"states that it reads. These methods work: {', '.join(_DRAFTERS)}."
        )
    dtype = str(given.get("dtype") or "auto").removeprefix("torch.")
    if _OTHER_NAMES.get(dtype, dtype) not in ("auto", judge.model.dtype):
        raise ArtifactError(
            f"This guard was calibrated in the dtype {judge.model.dtype}, not {dtype}. "
            "Leave out --dtype, or run: endlens recalibrate"
        )


def _require_weights(judge: "Judge", name: str, revision: str | None, remote_code: bool) -> None:
    """A commit on the hub names its weights. Any others are read once, and freed again."""
    from endlens.model import Model

    known = judge.model
    found = Model.load(
        name,
        revision=revision,
        dtype=known.dtype,
        device="cpu",
        trust_remote_code=remote_code,
        layout=known.layout,
        thinking=known.thinking,
    ).identity
    known.require_weights(found, "guard")
    known.require_template(found, "guard")
