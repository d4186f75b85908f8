"""The one path from tokens to states: it sends each sequence down the fastest exact lane."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from endlens import progress
from endlens.errors import ModelError
from endlens.model.allocator import keep_freed_memory
from endlens.model.check import Reference
from endlens.model.forks import read_forks
from endlens.model.head import Head
from endlens.model.kernels import PackedWeights
from endlens.model.recorder import Recorder, Wanted
from endlens.model.runner import Runner
from endlens.model.tokens import Ids
from endlens.model.tree import read_tree

Lane = Literal["tree", "forks", "alone"]

UNLIMITED = 1 << 20
_WORTH_PACKING = 512  # tokens in a call
_BY_CACHE_PLACE = ("alibi", "attn_temperature_tuning")
_WINDOW_FIELDS = ("sliding_window", "attention_chunk_size", "window_size", "index_topk")


class Engine:
    def __init__(self, runner: Runner, head: Head, probe: Ids) -> None:
        self.runner, self.head = runner, head
        config = runner.config
        self.context_length = _smallest(config, ("max_position_embeddings", "max_seq_len"))
        self.rope_switch = _rope_switch(config)
        if on_cpu := runner.device.type == "cpu":
            keep_freed_memory()
        self.packed_weights = PackedWeights([block.module for block in runner.anatomy.blocks])
        longest = min(self.context_length, self.rope_switch)
        reference = Reference.measure(runner, probe, longest)
        reference.require_head(head)
        # A tree mask overrides the model's own window, so it serves only what fits inside.
        reach = min(_smallest(config, _WINDOW_FIELDS), self.rope_switch)
        self._tree_reach = reach if self._obeys_masks() else 0
        if self._tree_reach and reference.fault_of_tree():
            self._tree_reach = 0
        # A recurrent mixer's float32 scratch outgrows a CPU's cache sooner.
        self.pack_size = (1024 if self._tree_reach else 512) if on_cpu else 2048
        # Whether going on from a forked cache gives the states of a plain pass.
        self.caches = reference.fault_of_forks(cached=True) is None
        if not self.caches:
            _require_causal(reference)

    def lanes(
        self, wanted: Sequence[Wanted], new_tokens: int = 0
    ) -> Iterator[tuple[Lane, list[Wanted]]]:
        lanes: dict[Lane, list[Wanted]] = {"tree": [], "forks": [], "alone": []}
        for item in wanted:
            length = len(item.ids) + new_tokens
            if length <= self._tree_reach:
                lanes["tree"].append(item)
            else:
                lanes["forks" if length <= self.rope_switch else "alone"].append(item)
        return ((lane, items) for lane, items in lanes.items() if items)

    def prepare(self, recorder: Recorder, new_tokens: int = 0) -> None:
        """Give a job packed weights, if it is large enough to gain by them."""
        work = sum(len(item.ids) + new_tokens for item in recorder.wanted)
        if len(recorder.wanted) > 1 and work >= _WORTH_PACKING:
            with self.runner.lender.lend():
                recorder.packed = self.packed_weights.refreshed(max(recorder.taps.layers))

    def read(self, recorder: Recorder) -> Recorder:
        self.prepare(recorder)
        with progress.step("Tracing", len(recorder.wanted)) as advance:
            if len(recorder.wanted) == 1:
                # With nothing to share, the model's own causal attention is the fastest.
                read_forks(recorder, recorder.wanted, self.pack_size, advance, cached=False)
                return recorder
            for lane, wanted in self.lanes(recorder.wanted):
                if lane == "tree":
                    read_tree(recorder, wanted, self.pack_size, advance)
                elif lane == "forks":
                    read_forks(recorder, wanted, self.pack_size, advance, self.caches)
                else:
                    read_forks(recorder, wanted, 1, advance, cached=False)
        return recorder

    def _obeys_masks(self) -> bool:
        """Whether all that crosses tokens goes by the mask and the position ids given."""
        network: Any = self.runner.network
        return (
            self.runner.takes_positions
            and network.is_backend_compatible()
            and all(block.kind != "recurrent" for block in self.runner.anatomy.blocks)
            # These go by a token's place in the cache, which a short check can't show.
            and not any(getattr(self.runner.config, name, False) for name in _BY_CACHE_PLACE)
        )


def _require_causal(reference: Reference) -> None:
    if fault := reference.fault_of_forks(cached=False):
        raise ModelError(
            f"In a batch, {fault} from those of a plain forward pass. The model lets later "
            "tokens or other prompts reach a state, so endlens can't read it exactly."
        )


def _smallest(config: Any, fields: Sequence[str]) -> int:
    values = [getattr(config, name, None) for name in fields]
    return min((v for v in values if isinstance(v, int) and v > 0), default=UNLIMITED)


def _rope_switch(config: Any) -> int:
    """The length past which LongRoPE turns every token, earlier ones too, at other rates."""
    rope = getattr(config, "rope_parameters", None) or {}
    settings = [rope, *(value for value in rope.values() if isinstance(value, dict))]
    return min(
        (
            s["original_max_position_embeddings"]
            for s in settings
            if s.get("rope_type") == "longrope"
        ),
        default=UNLIMITED,
    )
