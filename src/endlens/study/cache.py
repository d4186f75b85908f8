"""Model work kept on disk, under a key of everything that affects it.

Prompts are cut into fixed batches, each saved as it is done, so an interrupted run loses at most
one. The code of the layers that do the work is part of the key.
"""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import endlens.model
from endlens import artifacts, progress
from endlens.errors import ArtifactError, InputError
from endlens.model import Model
from endlens.model.packing import prefix_order
from endlens.prompts import refusal
from endlens.prompts.messages import Prompt
from endlens.trace import Trace

Stored = tuple[Mapping[str, Tensor], Mapping[str, Any]]

_BATCH = 384


def default_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("ENDLENS_CACHE") or home / "endlens")


class CachedModel:
    def __init__(self, model: Model, folder: Path) -> None:
        self._model, self._folder = model, folder
        identity = replace(model.identity, name="", revision=None)
        settings = model.hf_model.config.to_dict() | {"_name_or_path": ""}
        libraries = version("torch"), version("transformers")
        # An adapter that was switched off or rescaled shows in the states, not in the weights.
        [(_, states)] = model.read([model.encoder.split("a b")[:3]], [0], [model.depth])
        self._key = (
            artifacts.digest({"": states}),
            asdict(identity),
            settings,
            model.head.device.type,
            libraries,
            _code_digest(),
        )

    def trace(
        self, title: str, prompts: Sequence[Prompt], sublayers: bool = False, chat: bool = True
    ) -> Trace:
        def work(batch: list[Prompt]) -> Stored:
            return self._model.trace(batch, sublayers=sublayers, chat=chat).to_stored()

        return self._in_batches(title, prompts, chat, ("trace", sublayers), work)[0]

    def trace_and_reply(
        self,
        title: str,
        prompts: Sequence[Prompt],
        limit: int,
        early: bool,
        sublayers: bool = False,
    ) -> tuple[Trace, list[str]]:
        """`early` stops each reply once its refusal label is settled."""

        def work(batch: list[Prompt]) -> Stored:
            trace, replies = self._model.trace_and_generate(
                batch, limit, until=refusal.is_settled if early else None, sublayers=sublayers
            )
            tensors, fields = trace.to_stored()
            return tensors, {**fields, "replies": replies}

        generator = self._model.generator
        options = (
            limit,
            early,
            sublayers,
            sorted(generator.stop_ids),
            generator.repetition_penalty,
        )
        return self._in_batches(title, prompts, True, ("reply", options), work)

    def patched_endpoints(self, trace: Trace, donors: Sequence[int]) -> Tensor:
        def work() -> Stored:
            return {"endpoints": self._model.patched_endpoints(trace, donors)}, {}

        key = ("patch", trace.prompts, trace.chat, donors, artifacts.digest({"": trace.states}))
        return self.fetch(key, work)[0]["endpoints"]

    def fetch(self, key: object, work: Callable[[], Stored]) -> Stored:
        name = hashlib.sha256(repr((self._key, key)).encode()).hexdigest()[:32]
        path = self._folder / f"{name}.safetensors"
        try:
            return artifacts.load(path, "cache")
        except (ArtifactError, InputError):  # damaged, or not there yet
            stored = work()
        artifacts.save(path, "cache", *stored)
        return stored

    def _in_batches(
        self,
        title: str,
        prompts: Sequence[Prompt],
        chat: bool,
        key: object,
        work: Callable[[list[Prompt]], Stored],
    ) -> tuple[Trace, list[str]]:
        sequences = [tokens.ids for tokens in self._model.encoder.encode(prompts, chat)]
        order = prefix_order(sequences)
        parts, replies = [], []
        with progress.step(title, len(prompts)) as advance:
            for rows in np.array_split(order, -(-len(order) // _BATCH)):
                batch, ids = [prompts[i] for i in rows], [sequences[i].tolist() for i in rows]
                with progress.part_of(advance, len(rows)):
                    tensors, fields = self.fetch((key, ids, batch), lambda: work(batch))  # noqa: B023
                parts.append(Trace.from_stored(tensors, fields))
                replies += fields.get("replies", [])
        given = torch.tensor(order).argsort().tolist()
        joined = Trace.join(parts)
        parts.clear()
        trace = replace(joined.select(given), model=self._model.identity)
        return trace, [replies[i] for i in given] if replies else []


@cache
def _code_digest() -> str:
    files = [*sorted(Path(endlens.model.__file__).parent.glob("*.py")), Path(refusal.__file__)]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
