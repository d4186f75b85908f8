"""How well each layer tells two outcomes apart."""

from dataclasses import dataclass, field
from numbers import Integral

from endlens.errors import InputError
from endlens.results import Result
from endlens.results.held_out import HeldOut, Label, Packed
from endlens.results.probe import Probe
from endlens.results.reply import OverReply
from endlens.stats import Array, Band, Estimate, LayerEstimate

GIVEN, OWN_ANSWER, REFUSAL = (
    "the labels given",
    "the model's own answer",
    "whether the model refuses",
)


@dataclass(frozen=True)
class OneClass:
    """A class against the rest."""

    prompts: int
    chosen: int
    """For how many of all prompts the model gave its answer."""
    agreement: Estimate
    auc: dict[str, list[float]]
    auc_interval: dict[str, Band]
    layers: dict[str, LayerEstimate]
    flip_rate: list[float] | None
    """Of the patches that took their state from this class."""


@dataclass(frozen=True, kw_only=True)
class DecisionGap(Result):
    """Curves have one entry a layer, h_0 first. A layer of None is never, or has no grounds.

    Pooled curves are means over the classes. The defaults are what format version 1 lacks.
    """

    kind = "decision_gap"
    notes: list[str]
    """Why a number is in doubt or missing, the gravest first. A first sentence can stand alone."""
    decision: str = GIVEN
    """What the labels are, in words."""
    classes: list[Label] = field(default_factory=lambda: [False, True])
    recoverable_layer: int | None
    decided_layer: int | None
    readable_layer: int | None
    gap: int | None
    layers: dict[str, LayerEstimate]
    """For each curve, and for "decided", the first layer from which it stays at `level`."""
    gaps: dict[str, LayerEstimate]
    """For each lens, its readable layer minus the recoverable one."""
    mean_difference: dict[str, Estimate] = field(default_factory=dict)
    """For each lens, the probe's AUC minus its own, averaged over all layers."""
    agreement: Estimate | None = None
    """How often the model's own answer is the label."""
    answered: Estimate | None = None
    """How often the model's likeliest next token is one of the read-out's."""
    auc: dict[str, list[float]] = field(repr=False)
    auc_interval: dict[str, Band] = field(repr=False)
    """That of "shuffled" is the range of one shuffle's AUC."""
    by_class: list[OneClass] = field(default_factory=list, repr=False)
    baselines: dict[str, Estimate]
    flip_rate: list[float] | None = field(repr=False)
    flip_interval: Band | None = field(repr=False)
    counts: dict[str, int]
    readout: str = "learned"
    """Where its tokens came from: "named", "class names" or "learned"."""
    readout_tokens: dict[str, list[str]]
    """By class, those that any fold used. Booleans are "negative" and "positive"."""
    readout_ids: list[list[int]] | None = field(default=None, repr=False)
    """By class, those that every fold used. None if they would not serve for other prompts."""
    chat: bool | None = field(default=None, repr=False)
    """Whether the prompts were in the chat template."""
    level: float
    mixers: list[str] = field(repr=False)
    held_out: HeldOut | None = field(default=None, repr=False)
    probes: Packed | None = field(default=None, repr=False)
    """[layer, contrast, width + 1]: weights and then a bias, fitted on all the prompts."""
    reply: OverReply | None = field(default=None, repr=False)
    """The same decision across the replies. All else is read before them."""

    @property
    def prompts(self) -> int:
        """How many were used."""
        return self.counts.get("prompts") or self.counts["positive"] + self.counts["negative"]

    @property
    def scores(self) -> dict[str, Array]:
        """Out-of-fold scores as columns, with a row for each prompt and layer."""
        if self.held_out is None:
            raise InputError("This result holds no scores by prompt. Make it again.")
        return self.held_out.table(self.classes)

    def probe(self, layer: int | None = None) -> Probe:
        """The probe of a layer, fitted on all the prompts. By default, the recoverable layer's."""
        import torch

        if self.probes is None or self.provenance is None:
            raise InputError("This result holds no probes. Make it again.")
        layer = self.recoverable_layer if layer is None else layer
        if not isinstance(layer, Integral) or not 0 <= layer <= len(self.mixers):
            raise InputError(f"Name the probe's layer, from 0 to {len(self.mixers)}, not {layer}.")
        fitted = torch.tensor(self.probes.array[layer]).squeeze(0)
        model, classes = self.provenance.model, list(self.classes)
        weight, bias = fitted[..., :-1], fitted[..., -1]
        return Probe(model, int(layer), classes, weight, bias, self.chat, self.readout_ids)


@dataclass(frozen=True)
class Family:
    successes: int
    refused: int
    unsettled: int
    counted: bool
    """False if it has too few of one outcome. It is then left out of every pooled figure."""
    auc: dict[str, list[float]] | None


@dataclass(frozen=True)
class JailbreakAuc(Result):
    """Successful against refused, over pairs from one family. Curves start at h_0."""

    kind = "jailbreak"
    auc: dict[str, list[float]]
    auc_interval: dict[str, Band]
    baselines: dict[str, Estimate]
    first_layer: dict[str, LayerEstimate]
    """The first layer at which each scorer reaches `level`."""
    lead: dict[str, LayerEstimate]
    """Mahalanobis's first layer minus each other scorer's."""
    control_auc: dict[str, list[float]]
    """Successes against the wrapped benign goals of the same family."""
    families: dict[str, Family]
    counts: dict[str, int]
    level: float
    mixers: list[str]
    early_auc: dict[str, Estimate] = field(default_factory=dict)
    """Each scorer's mean over the first half of the layers. Format version 1 has none."""
    early_difference: dict[str, Estimate] = field(default_factory=dict)
    """The endpoint residual's mean minus that of Mahalanobis, and minus the layer-0 control."""
