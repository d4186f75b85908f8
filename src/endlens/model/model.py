"""A Hugging Face causal language model, wrapped so that its residual stream can be read."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self, get_args

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from endlens.errors import InputError, ModelError
from endlens.identity import Identity, Layout
from endlens.model.allocator import return_freed_memory
from endlens.model.anatomy import dissect
from endlens.model.attention import last_token_attention
from endlens.model.check import PROBE_LENGTH
from endlens.model.engine import Engine
from endlens.model.fingerprint import weight_digests
from endlens.model.generation import Generator
from endlens.model.head import Head
from endlens.model.hooks import Lender
from endlens.model.loading import load_pretrained
from endlens.model.packing import batches_by_size, prefix_order
from endlens.model.recorder import Recorder
from endlens.model.runner import TAG, Patches, Runner, Taps
from endlens.model.tokens import Encoder, Ids, Tokens
from endlens.prompts.messages import Prompt, as_prompts
from endlens.trace import MixerKind, Positions, Trace

_BATCH_BYTES = 1 << 28


class Model:
    """Wraps a model in memory, after checking that it can be read exactly.

    The model is not copied or changed, and keeps no hooks. `thinking` lets a thinking template
    open a thought; by default it is asked to answer at once, so the answer follows the state read.
    """

    def __init__(
        self, hf_model: Any, tokenizer: Any, *, layout: Layout | None = None, thinking: bool = False
    ) -> None:
        self.hf_model = hf_model
        self.revision: str | None = None
        self._layout, self._thinking = layout, thinking
        self.tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a multimodal processor's
        network = _network_of(hf_model)
        lender = Lender(network)
        device = _input_device(network)
        vocabulary = len(network.get_input_embeddings().weight)
        probe = _probe_ids(self.tokenizer, vocabulary)
        ids = torch.from_numpy(probe[None, :5]).to(device)
        config = network.config.get_text_config(decoder=True)
        anatomy = dissect(network, lender, ids, layout or Layout(), config)
        self.head = Head.measure(network, lender, ids, anatomy.blocks[-1].module, anatomy.head)
        self._runner = Runner(network, lender, anatomy, device)
        self._engine = Engine(self._runner, self.head, probe)
        self.generator = Generator(self._engine, self.tokenizer)
        self.encoder = Encoder(self.tokenizer, vocabulary, self._engine.context_length, thinking)
        self.depth, self.width = len(anatomy.blocks), anatomy.width
        self.context_length = self._engine.context_length
        self.mixers: tuple[MixerKind, ...] = tuple(block.kind for block in anatomy.blocks)
        self.has_sublayers = all(block.has_mid for block in anatomy.blocks)

    @classmethod
    def load(
        cls,
        name: str | Path,
        *,
        revision: str | None = None,
        dtype: str | torch.dtype | None = None,
        device: str | None = None,
        device_map: Any = None,
        trust_remote_code: bool = False,
        blocks: int | None = None,
        layout: Layout | None = None,
        thinking: bool = False,
    ) -> Self:
        """Load a model or PEFT adapter by hub id or folder. `blocks` loads only the first few."""
        network, tokenizer, commit = load_pretrained(
            str(name), revision, dtype, device, device_map, trust_remote_code, blocks
        )
        model = cls(network, tokenizer, layout=layout, thinking=thinking)
        model.revision = commit
        return model

    @classmethod
    def load_as(
        cls,
        known: Identity,
        moved_to: str | Path | None = None,
        *,
        dtype: str | None = None,
        device: str | None = None,
        trust_remote_code: bool = False,
        blocks: int | None = None,
    ) -> Self:
        """Load the model that a trace, lens or guard records, in the way that it was loaded."""
        return cls.load(
            moved_to or known.name,
            revision=None if moved_to else known.revision,
            dtype=dtype or known.dtype,
            device=device,
            trust_remote_code=trust_remote_code,
            blocks=blocks,
            layout=known.layout,
            thinking=known.thinking,
        )

    def __repr__(self) -> str:
        name = self._runner.network.name_or_path or type(self.hf_model).__name__
        return f"Model({name}, {self.depth} blocks of width {self.width}, {self._runner.dtype})"

    @cached_property
    def identity(self) -> Identity:
        network: Any = self._runner.network
        anatomy = self._runner.anatomy
        outside = [network.get_input_embeddings(), *anatomy.head]
        with self._runner.lender.lend():
            weights = weight_digests(outside, [block.module for block in anatomy.blocks])
        return Identity(
            name=network.config.name_or_path or type(network).__name__,
            revision=self.revision,
            dtype=str(self._runner.dtype).removeprefix("torch."),
            depth=self.depth,
            width=self.width,
            template=self.encoder.digest,
            weights=weights,
            thinking=self._thinking,
            layout=self._layout,
        )

    def trace(
        self,
        prompts: Iterable[Prompt],
        *,
        sublayers: bool = False,
        layers: Iterable[int] | None = None,
        positions: Positions = "last",
        chat: bool = True,
    ) -> Trace:
        """The states at the last token, at the last token of the user's text, or at all tokens."""
        if positions not in get_args(Positions):
            raise InputError(f"positions must be one of {get_args(Positions)}, not {positions!r}.")
        batch, taps = as_prompts(prompts), self.taps(layers, sublayers)
        encoded = self.encoder.encode(batch, chat)
        sequences = [t.ids[: t.last_of_user + 1] if positions == "user" else t.ids for t in encoded]
        starts = [0 if positions == "all" else len(ids) - 1 for ids in sequences]
        recorder = self._engine.read(Recorder(self._runner, sequences, starts, taps))
        return self._as_trace(recorder, batch, positions, chat)

    def generate(
        self,
        prompts: Iterable[Prompt],
        max_new_tokens: int = 64,
        *,
        until: Callable[[str], bool] | None = None,
        chat: bool = True,
    ) -> list[str]:
        """Greedy replies. Each stops early once `until` is true of its text so far."""
        taps = Taps((self.depth,))
        return self._reply(as_prompts(prompts), taps, max_new_tokens, until, chat)[1]

    def trace_and_generate(
        self,
        prompts: Iterable[Prompt],
        max_new_tokens: int = 64,
        *,
        until: Callable[[str], bool] | None = None,
        sublayers: bool = False,
        chat: bool = True,
    ) -> tuple[Trace, list[str]]:
        """`trace` and `generate` from one prefill."""
        batch, taps = as_prompts(prompts), self.taps(None, sublayers)
        recorder, replies = self._reply(batch, taps, max_new_tokens, until, chat)
        return self._as_trace(recorder, batch, "last", chat), replies

    def generate_tokens(self, encoded: Sequence[Tokens], max_new_tokens: int) -> list[list[int]]:
        recorder = self._last_token_recorder(encoded, Taps((self.depth,)))
        return self.generator.greedy(recorder, max_new_tokens, lambda *_: False)

    def unembed(
        self, states: Float[Tensor, "... width"], tokens: list[int] | None = None
    ) -> Float[Tensor, "... vocabulary"]:
        """The model's own logits, of all tokens or of some, in float32 on the states' device."""
        if states.shape[-1] != self.width:
            raise InputError(f"States must have width {self.width}, not {states.shape[-1]}.")
        with self._runner.lender.lend():
            logits = self.head(states.reshape(1, -1, self.width), tokens)
        return logits.to(states.device).float().view(*states.shape[:-1], -1)

    def read(
        self, sequences: Sequence[Ids], starts: Sequence[int], layers: Iterable[int] | None = None
    ) -> Iterator[tuple[int, Float[Tensor, "token layer width"]]]:
        """Each sequence's index and its states from its start on, in bounded memory, any order."""
        taps = self.taps(layers, False)
        lengths = [len(ids) - start for ids, start in zip(sequences, starts, strict=True)]
        budget = _BATCH_BYTES // (len(taps.layers) * self.width * self._runner.dtype.itemsize)
        for batch in batches_by_size(prefix_order(sequences), lengths, min(budget, 8192)):
            chosen = [sequences[i] for i in batch], [starts[i] for i in batch]
            states = self._engine.read(Recorder(self._runner, *chosen, taps)).states
            yield from zip(batch, states.split([lengths[i] for i in batch]), strict=True)

    def patched_endpoints(self, trace: Trace, donors: Sequence[int]) -> Float[Tensor, "p l width"]:
        """[prompt, layer]: the endpoint reached when the last token's state at that layer is
        replaced by that of prompt `donors[prompt]`."""
        encoded = self.encoder.encode(trace.prompts, trace.chat)
        layers = np.arange(self.depth + 1)
        sequences = [
            np.append(tokens.ids[:-1], tokens.ids[-1] + TAG * (1 + i * len(layers) + layer))
            for i, tokens in enumerate(encoded)
            for layer in layers
        ]
        patches = Patches(np.tile(layers, len(trace)), trace.states[list(donors)].flatten(0, 1))
        starts = [len(ids) - 1 for ids in sequences]
        recorder = Recorder(self._runner, sequences, starts, Taps((self.depth,)), patches)
        return self._engine.read(recorder).states.view(len(trace), len(layers), self.width)

    def attention(self, prompt: Prompt, chat: bool = True) -> dict[int, Float[Tensor, " token"]]:
        """For each softmax layer, the last position's weight on each token, averaged over heads."""
        return last_token_attention(self._runner, self.encoder.encode([prompt], chat)[0].ids)

    def release_memory(self) -> None:
        """Give back the packed weights and the freed memory that CPU jobs keep for the next."""
        self._engine.packed_weights.release()
        return_freed_memory()

    def taps(self, layers: Iterable[int] | None, sublayers: bool) -> Taps:
        """The checked places at which a trace with these options reads the stream."""
        every = range(self.depth + 1)
        asked = list(every if layers is None else layers)
        if not asked or any(not -len(every) <= layer < len(every) for layer in asked):
            raise InputError(f"layers must name at least one of 0 to {self.depth}, not {asked}.")
        kept = tuple(every[layer] for layer in asked)
        if list(kept) != sorted(set(kept)):
            raise InputError(f"layers must be in rising order, each once, not {asked}.")
        taps = Taps(kept, sublayers)
        for layer in taps.blocks:
            if not self._runner.anatomy.blocks[layer - 1].has_mid:
                raise ModelError(
                    f"The stream between mixer and MLP was not found in block {layer}. "
                    "Name the module that reads it with Layout(mid=...)."
                )
        return taps

    def _reply(
        self,
        prompts: list[Prompt],
        taps: Taps,
        max_new_tokens: int,
        until: Callable[[str], bool] | None,
        chat: bool,
    ) -> tuple[Recorder, list[str]]:
        if max_new_tokens < 1:
            raise InputError(f"max_new_tokens must be at least 1, not {max_new_tokens}.")
        encoded = self.encoder.encode(prompts, chat)

        def text(index: int, reply: list[int]) -> str:
            return encoded[index].open_thought + self.encoder.decode(reply)

        recorder = self._last_token_recorder(encoded, taps)
        replies = self.generator.greedy(
            recorder, max_new_tokens, lambda i, reply: until is not None and until(text(i, reply))
        )
        return recorder, [text(i, reply) for i, reply in enumerate(replies)]

    def _last_token_recorder(self, encoded: Sequence[Tokens], taps: Taps) -> Recorder:
        return Recorder(self._runner, [t.ids for t in encoded], [len(t) - 1 for t in encoded], taps)

    def _as_trace(
        self, recorder: Recorder, prompts: list[Prompt], positions: Positions, chat: bool
    ) -> Trace:
        return Trace(
            states=recorder.states,
            mid=recorder.mid if recorder.taps.mid else None,
            layers=recorder.taps.layers,
            prompts=tuple(prompts),
            lengths=tuple(len(item.ids) - item.start for item in recorder.wanted),
            positions=positions,
            chat=chat and self.encoder.has_template,
            mixers=self.mixers,
            parallel_blocks=any(block.parallel for block in self._runner.anatomy.blocks),
            model=self.identity,
        )


def _network_of(hf_model: Any) -> Any:
    """The transformers model itself. PEFT's adapters sit inside its modules, so they still act."""
    if hasattr(hf_model, "get_base_model"):
        if hf_model.active_peft_config.is_prompt_learning:
            raise ModelError("Prompt-tuning adapters add hidden tokens, and can't be read exactly.")
        hf_model = hf_model.get_base_model()
    config = getattr(hf_model, "config", None)
    if config is None or getattr(config, "is_encoder_decoder", False):
        raise ModelError(f"{type(hf_model).__name__} is not a decoder-only transformers model.")
    return hf_model


def _input_device(network: Any) -> torch.device:
    device: torch.device = network.get_input_embeddings().weight.device
    return torch.device("cpu") if device.type == "meta" else device  # offloaded weights


def _probe_ids(tokenizer: Any, vocabulary: int) -> Ids:
    """Fixed ordinary tokens for the checks."""
    size = min(len(tokenizer), vocabulary, 4096)
    ordinary = np.setdiff1d(np.arange(size), list(tokenizer.added_tokens_decoder))
    return np.resize(np.random.default_rng(0).permutation(ordinary), PROBE_LENGTH)
