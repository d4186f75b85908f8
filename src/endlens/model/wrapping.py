"""Keeping up with a model and a tokenizer that their owner may change at any time."""

import os
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from endlens.batching import Ids
from endlens.errors import ModelError
from endlens.identity import Identity, Layout
from endlens.model.parts.hooks import lock_of
from endlens.model.parts.snapshot import Snapshot
from endlens.model.parts.twin import has_users_code, uncompiled
from endlens.model.running.check import PROBE_LENGTH
from endlens.model.running.engine import Engine
from endlens.model.text.tokens import Encoder, require_fast


@dataclass(frozen=True)
class Current:
    """All that was worked out from the model as it stands."""

    engine: Engine
    encoder: Encoder
    identity: Identity
    snapshot: Snapshot | None
    """None while no one else holds the model."""
    vocabulary: tuple[object, ...]
    process: int


class Wrapping:
    def __init__(
        self,
        hf_model: Any,
        tokenizer: Any,
        layout: Layout | None,
        thinking: bool,
        revision: str | None,
        is_private: bool,
    ) -> None:
        self._hf_model, self._is_private = hf_model, is_private
        self.tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a multimodal processor's
        require_fast(self.tokenizer)
        self.layout, self.thinking, self.revision = layout, thinking, revision
        self.network = _network_of(hf_model)
        self.last = self._examined()

    def hand_out(self) -> Any:
        """The model itself, whole. From now on it may change between any two calls."""
        if self._is_private:
            with lock_of(self.network):
                self.last.engine.products.restore()
                self._is_private = False
                self.last = replace(self.last, snapshot=Snapshot.of(self.network))
        return self._hf_model

    @property
    def is_customised(self) -> bool:
        return not self._is_private and has_users_code(self.network)

    def current(self, to_run: bool = False) -> Current:
        """`to_run` also makes sure of the packed copies, which means reading their weights."""
        if self.last.process != os.getpid() and torch.get_num_threads() > 1:
            raise ModelError(
                "This model was made before the process forked, and torch's threads would hang. "
                "Start the process with 'spawn', or call torch.set_num_threads(1) in it first."
            )
        if self._has_changed(to_run):
            with lock_of(self.network):
                if self._has_changed(to_run):
                    self.last.engine.products.restore()
                    self.last = self._examined()
        return self.last

    def _has_changed(self, to_run: bool) -> bool:
        last = self.last
        return (
            (last.process, last.vocabulary) != (os.getpid(), self._vocabulary())
            or (last.snapshot is not None and last.snapshot != Snapshot.of(self.network))
            or (last.snapshot is not None and to_run and last.engine.products.is_stale())
        )

    def _vocabulary(self) -> tuple[object, ...]:
        return repr(self.tokenizer.chat_template), len(self.tokenizer)

    def _examined(self) -> Current:
        network, vocabulary = self.network, len(self.network.get_input_embeddings().weight)
        with lock_of(network):
            probe = _probe_ids(self.tokenizer, vocabulary)
            engine = Engine(network, self.layout or Layout(), probe, self._is_private)
            snapshot = None if self._is_private else Snapshot.of(network)
        encoder = Encoder(self.tokenizer, vocabulary, engine.context_length, self.thinking)
        identity = Identity(
            name=network.config.name_or_path or type(network).__name__,
            revision=self.revision,
            dtype=str(engine.twin.dtype).removeprefix("torch."),
            depth=engine.twin.depth,
            width=engine.twin.anatomy.width,
            template=encoder.digest,
            weights=engine.weights,
            thinking=self.thinking,
            layout=self.layout,
        )
        return Current(engine, encoder, identity, snapshot, self._vocabulary(), os.getpid())


def _network_of(hf_model: Any) -> Any:
    """The transformers model itself. PEFT's adapters sit inside its modules, so they still act."""
    hf_model = uncompiled(hf_model)
    if hasattr(hf_model, "get_base_model"):
        if hf_model.active_peft_config.is_prompt_learning:
            raise ModelError("Prompt-tuning adapters add hidden tokens, and can't be read exactly.")
        hf_model = uncompiled(hf_model.get_base_model())
    config = getattr(hf_model, "config", None)
    if config is None or getattr(config, "is_encoder_decoder", False):
        raise ModelError(f"{type(hf_model).__name__} is not a decoder-only transformers model.")
    return hf_model


def _probe_ids(tokenizer: Any, vocabulary: int) -> Ids:
    """Fixed ordinary tokens for the checks."""
    size = min(len(tokenizer), vocabulary, 4096)
    ordinary = np.setdiff1d(np.arange(size), list(tokenizer.added_tokens_decoder))
    return np.resize(np.random.default_rng(0).permutation(ordinary), PROBE_LENGTH)
