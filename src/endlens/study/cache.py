"""A study's model work, kept in stores under a key of everything that affects it.

The code of the layers that do the work is part of the key.
"""

import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from importlib.metadata import version
from pathlib import Path

import numpy as np
from torch import Tensor

import endlens
from endlens import artifacts
from endlens.artifacts import Stored
from endlens.model import Model
from endlens.prompts.messages import Prompt
from endlens.stats import Array
from endlens.study.tracing import Plan, ReplyOptions, TraceOptions
from endlens.trace import Trace
from endlens.trace.store import Store
from endlens.trace.trace import StoredTrace

_CODE = (
    "model/**/*.py",
    "batching.py",
    "prompts/refusal.py",
    "prompts/thoughts.py",
    "analysis/positions.py",
    "study/checkpoints.py",
)


def default_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("ENDLENS_CACHE") or home / "endlens")


@dataclass(frozen=True, kw_only=True)
class _AnswerOptions(TraceOptions):
    answers: Sequence[Sequence[int]]

    def work(self, model: Model, prompts: Sequence[Prompt]) -> Stored:
        trace, weights = model.trace_and_weigh(prompts, self.answers, chat=self.chat)
        tensors, fields = trace.to_stored()
        return tensors, fields | {"log_odds": weights.tolist()}


class CachedModel:
    """Its traces stay on disk until their states are asked for."""

    def __init__(self, model: Model, folder: Path) -> None:
        self._model, self._folder = model, folder
        identity = replace(model.identity, name="", revision=None)
        settings = model.config | {"_name_or_path": ""}
        libraries = version("torch"), version("transformers")
        # An adapter that was switched off or rescaled shows in the states, not in the weights.
        [(_, states)] = model.read([model.encoder.split("a b")[:3]], [0], [model.depth])
        self._key = (
            artifacts.digest({"": states}),
            asdict(identity),
            settings,
            model.head.device.type,
            libraries,
            _code_digest(Path(endlens.__file__).parent),
        )

    def trace(
        self, title: str, prompts: Sequence[Prompt], sublayers: bool = False, chat: bool = True
    ) -> Trace:
        return self.opened(self.filled(title, prompts, TraceOptions(sublayers, chat=chat)))

    def trace_and_reply(
        self,
        title: str,
        prompts: Sequence[Prompt],
        limit: int,
        early: bool,
        sublayers: bool = False,
        chat: bool = True,
    ) -> tuple[Trace, list[str]]:
        """`early` stops each reply once its refusal label is settled."""
        settings = self._model.reply_settings
        options = ReplyOptions(
            sublayers, chat=chat, limit=limit, settings=settings, until_settled=early
        )
        trace = self.opened(self.filled(title, prompts, options))
        return trace, [reply.text for reply in trace.replies]

    def trace_and_weigh(
        self, title: str, prompts: Sequence[Prompt], answers: Sequence[Sequence[int]], chat: bool
    ) -> tuple[Trace, Array]:
        store = self.filled(title, prompts, _AnswerOptions(chat=chat, answers=answers))
        return self.opened(store), np.array(store.fields()["log_odds"])

    def patched_endpoints(self, trace: Trace, donors: Sequence[int]) -> Tensor:
        def work() -> Stored:
            return {"endpoints": self._model.patched_endpoints(trace, donors)}, {}

        key = ("patch", trace.prompts, trace.chat, donors, artifacts.digest({"": trace.states}))
        return self.fetch(key, work)[0]["endpoints"]

    def fetch(self, key: object, work: Callable[[], Stored]) -> Stored:
        """Work that is not cut by prompt, as a store of one shard."""
        store = self._store_for(key, 1, 0)
        store.fill(0, [], work)
        store.sweep()
        return store.read(0)

    def _store_for(self, job: object, shards: int, prompts: int) -> Store:
        return Store.in_cache(self._folder, (self._key, job), shards, prompts)

    def filled(self, title: str, prompts: Sequence[Prompt], options: TraceOptions) -> Store:
        plan = Plan.of(self._model, prompts, options, self._store_for)
        plan.run(self._model, title)
        return plan.store

    def opened(self, store: Store) -> Trace:
        return StoredTrace(store, self._model.identity)  # it may have been stored by another name


@cache
def _code_digest(package: Path) -> str:
    files = sorted(file for pattern in _CODE for file in package.glob(pattern))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
