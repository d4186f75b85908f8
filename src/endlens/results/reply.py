"""A decision across a reply, and what stopping the reply early saves."""

from dataclasses import dataclass, field
from typing import Literal

from endlens.results.held_out import Packed
from endlens.stats import Band, Estimate

Origin = Literal["start", "share", "thought"]


@dataclass(frozen=True)
class StopRule:
    """At each checkpoint, a linear probe scores whether an answer given now would be the final
    one. Generation stops at the first score above the threshold."""

    layer: int
    probe: Packed = field(repr=False)
    """[width + 1]: the weights, then the bias."""
    threshold: float
    checkpoints: list[int]
    limit: int
    answers: list[str]
    cue: str
    chat: bool
    temperature: float


@dataclass(frozen=True)
class Timing:
    """Seconds to answer the same held-out prompts, greedily, in one batch."""

    prompts: int
    full: float
    stopped: float
    cut: float


@dataclass(frozen=True)
class EarlyStop:
    """Each prompt is measured with a rule that was fitted and calibrated on other prompts."""

    rate: float
    """The most that the answer may differ from the full reply's."""
    prompts: int
    differs: Estimate
    full_tokens: float
    stopped_tokens: float
    """A mean, with the cue and the answer."""
    saved: Estimate
    """The share of tokens."""
    cut_at: float
    """The one length at which cutting every reply would cost as many tokens."""
    cut_differs: Estimate
    advantage: Estimate
    """`cut_differs` minus `differs`, paired."""
    rule: StopRule
    timing: Timing | None = None


@dataclass(frozen=True, kw_only=True)
class OverReply:
    """Curves have an entry for each of `positions`. AUCs are means over the classes."""

    notes: list[str]
    lead: Estimate | None
    """How many tokens before the text gives it away the answer is recoverable, as a mean over the
    replies. None unless both happen."""
    forced_lead: Estimate | None
    """The same for the answer that the model gives when it is made to."""
    first_position: dict[str, int | None]
    """For each reader, the first position from which it stays at the level."""
    mean_difference: dict[str, Estimate]
    """The AUC of the probe, and of the forced answer, minus the text's, over all positions."""
    origin: Origin
    limit: int
    temperature: float
    positions: list[int]
    """Tokens from the start, percent of the length, or tokens from the end of the thought. The
    last is always the end of the reply."""
    tokens: list[float]
    """The mean count of reply tokens before each."""
    running: list[int]
    """How many replies are not over there."""
    auc: list[list[float]] = field(repr=False)
    """[position, layer], of a linear probe."""
    auc_interval: list[Band] = field(repr=False)
    layer: int
    """The one whose probes do best over all positions."""
    readers: dict[str, list[float]] = field(repr=False)
    """"probe", "text", "shuffled" and, if the answers are known, "forced"."""
    reader_interval: dict[str, Band] = field(repr=False)
    counts: dict[str, int]
    stop: EarlyStop | None = None
