"""A fitted linear probe, as a value. It imports torch only when it is used."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, Self

from endlens import artifacts
from endlens.errors import InputError
from endlens.identity import Identity
from endlens.results.held_out import Label

if TYPE_CHECKING:
    from torch import Tensor


class _Trace(Protocol):
    @property
    def model(self) -> Identity: ...

    def at(self, layer: int) -> "Tensor": ...


@dataclass(frozen=True, eq=False)
class Probe:
    """Of two classes, a score rises toward the second. With more, each has its own row."""

    model: Identity
    layer: int
    classes: list[Label]
    weight: "Tensor" = field(repr=False)
    """[width], or [class, width]. It acts on states as they are, with no scaling."""
    bias: "Tensor" = field(repr=False)
    chat: bool | None = None
    """Whether it learned from prompts in the chat template, if that is known."""
    readout: list[list[int]] | None = field(default=None, repr=False)
    """By class, the ids of the tokens that its decision was read by."""

    @property
    def direction(self) -> "Tensor":
        """The weight at unit length. It is zero at a layer whose states were all alike."""
        from torch.nn.functional import normalize

        return normalize(self.weight, dim=-1)

    def score(self, trace: _Trace) -> "Tensor":
        """[row], or [row, class]. A class was fitted to +1, and the rest to -1."""
        if not hasattr(trace, "at"):
            raise InputError("A probe scores a trace. Make one with model.trace(prompts).")
        self.model.require_weights(trace.model, "probe")
        return self.score_states(trace.at(self.layer))

    def score_states(self, states: "Tensor") -> "Tensor":
        return (states.double() @ self.weight.double().t() + self.bias).float()

    def save(self, path: str | Path) -> None:
        fields = {"model": asdict(self.model), "layer": self.layer, "classes": self.classes}
        fields |= {"chat": self.chat, "readout": self.readout}
        artifacts.save(path, "probe", {"weight": self.weight, "bias": self.bias}, fields)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        tensors, fields = artifacts.load(path, "probe")
        weight, bias = (tensors[name].clone() for name in ("weight", "bias"))
        model = Identity.from_dict(fields["model"])
        asked = fields.get("chat"), fields.get("readout")
        return cls(model, fields["layer"], fields["classes"], weight, bias, *asked)
