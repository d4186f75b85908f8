"""A Hugging Face causal language model, wrapped so that its residual stream can be read."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import torch
from jaxtyping import Float
from torch import Tensor

from endlens import progress
from endlens.batching import Ids
from endlens.errors import InputError, ModelError
from endlens.identity import Identity, Layout
from endlens.model.parts.head import Head
from endlens.model.parts.loading import load_pretrained
from endlens.model.recording import Recording
from endlens.model.replying import Decoding, Writing, taken_rows
from endlens.model.running.attention_weights import attention_rows
from endlens.model.running.engine import Engine, Running
from endlens.model.running.requests import Patch, Reader, Request, Taps
from endlens.model.running.sampling import ReplySettings
from endlens.model.running.sites import Sites, sites_of
from endlens.model.text.tokens import Encoder
from endlens.model.weighing import Weighing
from endlens.model.wrapping import Wrapping
from endlens.prompts.messages import Prompt, as_prompts
from endlens.trace import MixerKind, Positions, Trace


class Model:
    """Wraps a model in memory, after checking that it can be read exactly.

    The model is not copied or changed, and what its owner does to it later is followed. `thinking`
    lets a thinking template open a thought; by default it is asked to answer at once, so the
    answer follows the state read.
    """

    def __init__(
        self, hf_model: Any, tokenizer: Any, *, layout: Layout | None = None, thinking: bool = False
    ) -> None:
        self._wrapping = Wrapping(hf_model, tokenizer, layout, thinking, None, is_private=False)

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
        model = cls.__new__(cls)
        model._wrapping = Wrapping(network, tokenizer, layout, thinking, commit, is_private=True)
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

    def __getstate__(self) -> tuple[Any, ...]:
        kept = self._wrapping
        return self.hf_model, self.tokenizer, kept.layout, kept.thinking, kept.revision

    def __setstate__(self, state: tuple[Any, Any, Layout | None, bool, str | None]) -> None:
        self._wrapping = Wrapping(*state, is_private=False)

    def __repr__(self) -> str:
        known = self._wrapping.last.identity
        return f"Model({known.name}, {known.depth} blocks of width {known.width}, {known.dtype})"

    @property
    def hf_model(self) -> Any:
        return self._wrapping.hand_out()

    @property
    def tokenizer(self) -> Any:
        return self._wrapping.tokenizer

    @property
    def identity(self) -> Identity:
        """A new object whenever the model has changed."""
        return self._wrapping.current().identity

    @property
    def encoder(self) -> Encoder:
        return self._wrapping.current().encoder

    @property
    def head(self) -> Head:
        return self._engine.head

    @property
    def config(self) -> dict[str, Any]:
        return dict(self._wrapping.network.config.to_dict())

    @property
    def reply_settings(self) -> ReplySettings:
        return ReplySettings.of(self._wrapping.network, self.tokenizer)

    @property
    def is_customised(self) -> bool:
        """Whether it has hooks or modules of its owner's, and so runs one prompt at a time."""
        return self._wrapping.is_customised

    @property
    def depth(self) -> int:
        return self.identity.depth

    @property
    def width(self) -> int:
        return self.identity.width

    @property
    def context_length(self) -> int:
        return self._engine.context_length

    @property
    def mixers(self) -> tuple[MixerKind, ...]:
        return tuple(block.kind for block in self._engine.twin.anatomy.blocks)

    @property
    def has_sublayers(self) -> bool:
        return all(block.has_mid for block in self._engine.twin.anatomy.blocks)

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
        if positions not in ("last", "user", "all"):
            raise InputError(
                f"positions must be 'last', 'user' or 'all', not {positions!r}. "
                "For 'reply', use trace_and_generate."
            )
        batch, taps = as_prompts(prompts), self.taps(layers, sublayers)
        encoded = self.encoder.encode(batch, chat)
        sequences = [tokens.ids for tokens in encoded]
        starts = [tokens.last_of_user for tokens in encoded] if positions == "user" else None
        if starts and not self.is_customised:  # a hook may act on whichever token is last
            sequences = [ids[: start + 1] for ids, start in zip(sequences, starts, strict=True)]
        recording = Recording(taps, sequences, positions == "all", starts)
        self.complete("Tracing", recording.requests, Reader(taps))
        return self._as_trace(*recording.rows, taps, batch, positions, chat)

    def generate(
        self,
        prompts: Iterable[Prompt],
        max_new_tokens: int = 64,
        *,
        until: Callable[[str], bool] | None = None,
        chat: bool = True,
        temperature: float = 0.0,
        seed: int = 0,
    ) -> list[str]:
        """Replies, by default greedy. Each stops early once `until` is true of its text so far."""
        decoding = Decoding(max_new_tokens, temperature, seed, until)
        writings = self.writings(as_prompts(prompts), decoding, chat)
        self.complete("Generating", [w.request for w in writings], Reader(Taps((self.depth,))))
        return [writing.text() for writing in writings]

    def trace_and_generate(
        self,
        prompts: Iterable[Prompt],
        max_new_tokens: int = 64,
        *,
        until: Callable[[str], bool] | None = None,
        sublayers: bool = False,
        layers: Iterable[int] | None = None,
        positions: Literal["last", "reply"] = "last",
        chat: bool = True,
        temperature: float = 0.0,
        seed: int = 0,
    ) -> tuple[Trace, list[str]]:
        """`trace` and `generate` from the same passes. With `positions="reply"`, a prompt's rows
        are its last token and then each token of its reply."""
        if positions not in ("last", "reply"):
            raise InputError(f"positions must be 'last' or 'reply', not {positions!r}.")
        batch, taps = as_prompts(prompts), self.taps(layers, sublayers)
        decoding = Decoding(max_new_tokens, temperature, seed, until, positions == "reply")
        writings = self.writings(batch, decoding, chat)
        self.complete("Generating", [writing.request for writing in writings], Reader(taps))
        trace = self.trace_of(writings, batch, taps, chat)
        return trace, [reply.text for reply in trace.replies]

    def writings(
        self,
        prompts: Sequence[Prompt],
        decoding: Decoding,
        chat: bool,
        places: Sequence[int] | None = None,
    ) -> list[Writing]:
        """Replies whose requests are yet to be run. `places` are the prompts' in a longer list."""
        encoder = self.encoder
        placed = zip(encoder.encode(prompts, chat), places or range(len(prompts)), strict=True)
        return [Writing(encoder, tokens, decoding, place) for tokens, place in placed]

    def trace_of(
        self, writings: Sequence[Writing], prompts: Sequence[Prompt], taps: Taps, chat: bool
    ) -> Trace:
        """The states of finished replies, which give them up."""
        lengths = tuple(len(writing.rows) for writing in writings)
        positions: Positions = "reply" if writings[0].request.observes_reply else "last"
        rows = taken_rows(writings, len(taps.layers))
        trace = self._as_trace(*rows, lengths, taps, prompts, positions, chat)
        return replace(trace, replies=tuple(writing.written() for writing in writings))

    def trace_and_weigh(
        self, prompts: Iterable[Prompt], answers: Sequence[Sequence[int]], *, chat: bool = True
    ) -> tuple[Trace, Float[Tensor, "prompt answer"]]:
        """`trace`, and each answer's log-probability but for a constant, from one prefill."""
        batch, taps = as_prompts(prompts), self.taps(None, False)
        sequences = [tokens.ids for tokens in self.encoder.encode(batch, chat)]
        recording = Recording(taps, sequences)
        weighing = Weighing(sequences, answers, self.context_length)
        self.complete("Tracing", [*recording.requests, *weighing.requests], Reader(taps))
        weights = weighing.log_odds(recording.states[:, -1], self.unembed)
        return self._as_trace(*recording.rows, taps, batch, "last", chat), weights

    def unembed(
        self, states: Float[Tensor, "... width"], tokens: list[int] | None = None
    ) -> Float[Tensor, "... vocabulary"]:
        """The model's own logits, of all tokens or of some, in float32 on the states' device."""
        with self._engine.lending(self.is_customised) as (runner, head):
            if states.shape[-1] != (width := runner.anatomy.width):
                raise InputError(f"States must have width {width}, not {states.shape[-1]}.")
            logits = head.in_float32(states.reshape(1, -1, width), tokens)
        return logits.to(states.device).view(*states.shape[:-1], -1)

    def read(
        self, sequences: Sequence[Ids], starts: Sequence[int], layers: Iterable[int] | None = None
    ) -> Iterator[tuple[int, Float[Tensor, "token layer width"]]]:
        """Each sequence's index and its states from its start on, a step's worth at a time."""
        ready: deque[tuple[int, Tensor]] = deque()
        requests = [
            Request(ids, start, partial(lambda i, rows: ready.append((i, rows.clone())), index))
            for index, (ids, start) in enumerate(zip(sequences, starts, strict=True))
        ]
        with self.submit(requests, Reader(self.taps(layers, False))) as running:
            while running.open or ready:
                running.wait(lambda: bool(ready))
                running.raise_error()
                while ready:
                    yield ready.popleft()

    def patched_endpoints(self, trace: Trace, donors: Sequence[int]) -> Float[Tensor, "p l width"]:
        """[prompt, layer]: the endpoint reached when the last token's state at that layer is
        replaced by that of prompt `donors[prompt]`."""
        encoded, depth = self.encoder.encode(trace.prompts, trace.chat), self.depth
        sequences = [tokens.ids for tokens in encoded for _ in range(depth + 1)]
        states = trace.states[list(donors)].flatten(0, 1)
        patches = [
            Patch(index % (depth + 1), len(ids) - 1, state)
            for index, (ids, state) in enumerate(zip(sequences, states, strict=True))
        ]
        return self.patched(sequences, patches).view(len(trace), depth + 1, -1)

    def patched(
        self, sequences: Sequence[Ids], patches: Sequence[Patch]
    ) -> Float[Tensor, "patch width"]:
        """The endpoint that each sequence reaches under its patch."""
        if not self._wrapping.current().engine.can_skip_blocks:
            patches = [replace(patch, unpatched=None) for patch in patches]
        recording = Recording(Taps((self.depth,)), sequences)
        for request, patch in zip(recording.requests, patches, strict=True):
            request.patch = patch
        self.complete("Patching", recording.requests, Reader(recording.taps))
        return recording.states[:, 0]

    def sites(self, ids: Ids, first: int) -> Sites:
        """The vectors that a patch could replace, from one token on."""
        with self._wrapping.current(to_run=True).engine.lending(self.is_customised) as (runner, _):
            return sites_of(runner, ids, first)

    def attention_rows(
        self, prompt: Prompt, rows: int, chat: bool = True
    ) -> dict[int, Float[Tensor, "row token"]]:
        """For each softmax layer, the last positions' weights on each token, as a mean of heads."""
        [tokens] = self.encoder.encode([prompt], chat)
        with self._wrapping.current(to_run=True).engine.lending(self.is_customised) as (runner, _):
            return attention_rows(runner, tokens.ids, rows)

    def submit(
        self, requests: Sequence[Request], reader: Reader, cache_salt: Hashable = None
    ) -> Running:
        """Hand requests to the scheduler. They run while anyone waits for a request."""
        engine = self._wrapping.current(to_run=True).engine
        return engine.submit(requests, reader, self.reply_settings, cache_salt, self.is_customised)

    def release_memory(self) -> None:
        """Give back the cached prefixes, and the copies of weights that CPU jobs keep."""
        self._engine.release_memory()

    def taps(self, layers: Iterable[int] | None, sublayers: bool) -> Taps:
        """The checked places at which a trace with these options reads the stream."""
        blocks = self._engine.twin.anatomy.blocks
        every = range(len(blocks) + 1)
        asked = list(every if layers is None else layers)
        if not asked or any(not -len(every) <= layer < len(every) for layer in asked):
            raise InputError(f"layers must name at least one of 0 to {self.depth}, not {asked}.")
        kept = tuple(every[layer] for layer in asked)
        if list(kept) != sorted(set(kept)):
            raise InputError(f"layers must be in rising order, each once, not {asked}.")
        taps = Taps(kept, sublayers)
        for layer in taps.blocks:
            if not blocks[layer - 1].has_mid:
                raise ModelError(
                    f"The stream between mixer and MLP was not found in block {layer}. "
                    "Name the module that reads it with Layout(mid=...)."
                )
        return taps

    @property
    def _engine(self) -> Engine:
        return self._wrapping.current().engine

    def complete(self, title: str, requests: Sequence[Request], reader: Reader) -> None:
        """Run requests to their ends, and raise the first error among them."""
        with (
            self.submit(requests, reader) as running,
            progress.step(title, len(requests)) as advance,
        ):
            for _ in running.as_they_end():
                advance(1)

    def _as_trace(
        self,
        states: Tensor,
        mid: Tensor,
        lengths: tuple[int, ...],
        taps: Taps,
        prompts: Sequence[Prompt],
        positions: Positions,
        chat: bool,
    ) -> Trace:
        current = self._wrapping.last
        blocks = current.engine.twin.anatomy.blocks
        return Trace(
            states=states,
            mid=mid if taps.mid else None,
            layers=taps.layers,
            prompts=tuple(prompts),
            lengths=lengths,
            positions=positions,
            chat=chat and current.encoder.has_template,
            mixers=tuple(block.kind for block in blocks),
            parallel_blocks=any(block.parallel for block in blocks),
            model=current.identity,
        )
