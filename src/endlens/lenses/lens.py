"""What the three lenses share: they fit, apply, save, load and are evaluated alike."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from jaxtyping import Float
from torch import Tensor

from endlens import artifacts
from endlens.errors import ArtifactError, InputError
from endlens.identity import Identity
from endlens.lens_map import predicted_endpoints
from endlens.lenses.sources import Source, flights_of, logit_batch, regrouped
from endlens.model import Model
from endlens.prompts.messages import as_prompts
from endlens.results.provenance import Provenance
from endlens.results.readings import LensQuality
from endlens.trace import Trace


@dataclass(frozen=True, eq=False, repr=False)
class Lens:
    name: ClassVar[str]
    model: Identity | None = None
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    """Named "<layer>.<part>". The last layer has none: every lens is the identity there."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model.name if self.model else ''})"

    def __call__(
        self, states: Float[Tensor, "... width"], layer: int
    ) -> Float[Tensor, "... width"]:
        """The predicted endpoints, in float32 on the states' device."""
        states = states.float()
        if self.model is None:
            return states
        if states.shape[-1] != self.model.width:
            raise ArtifactError(
                f"This lens was made for {self.model.name}, of width {self.model.width}, and "
                f"these states have width {states.shape[-1]}. Use a lens of their model."
            )
        if layer == self.model.depth:
            return states
        if not (parts := self.parts(layer)):
            raise InputError(
                f"This lens has no layer {layer}: its model has 0 to {self.model.depth}."
            )
        return predicted_endpoints(states, {name: part.to(states) for name, part in parts.items()})

    def require_model(self, identity: Identity) -> None:
        if self.model is not None:
            self.model.require_weights(identity, "lens")

    def evaluate(self, model: Model, source: Source, *, chat: bool | None = None) -> LensQuality:
        """How well the lens foresees the model on a trace, or at every position of some texts."""
        self.require_model(model.identity)
        source = source if isinstance(source, Trace) else as_prompts(source)
        sums, count = torch.zeros(3, model.depth + 1, dtype=torch.float64), 0
        for states in regrouped(flights_of(model, source, chat), logit_batch(model)):
            endpoints = states[:, -1].float().to(model.head.device)
            final = model.unembed(endpoints).log_softmax(dim=-1)
            probabilities, answers = final.exp(), final.argmax(dim=-1)
            for layer in range(model.depth + 1):
                predicted = self(states[:, layer].to(endpoints.device), layer)
                read = model.unembed(predicted).log_softmax(dim=-1)
                measures = [
                    (probabilities * (final - read)).sum(),
                    (read.argmax(dim=-1) == answers).sum(),
                    ((predicted - endpoints).norm(dim=-1) / endpoints.norm(dim=-1)).sum(),
                ]
                sums[:, layer] += torch.stack(measures).cpu()
            count += len(states)
        kl, top1, error = (sums / count).tolist()
        texts = source.prompts if isinstance(source, Trace) else source
        made = Provenance.of(model.identity, None, texts=texts, lens=artifacts.digest(self.tensors))
        return LensQuality(self.name, count, kl, top1, error, list(model.mixers), provenance=made)

    def save(self, path: str | Path) -> None:
        artifacts.save(path, "lens", self.tensors, self.fields())

    @classmethod
    def load(cls, path: str | Path) -> Self:
        tensors, fields = artifacts.load(path, "lens")
        if fields["lens"] != getattr(cls, "name", None):
            raise ArtifactError(f"{path} holds a {fields['lens']} lens. Open it with load_lens.")
        return cls.restore(tensors, fields)

    def fields(self) -> dict[str, Any]:
        return {"lens": self.name, "model": self.model and asdict(self.model)}

    @classmethod
    def restore(cls, tensors: Mapping[str, Tensor], fields: Mapping[str, Any]) -> Self:
        return cls(fields["model"] and Identity.from_dict(fields["model"]), tensors)

    def parts(self, layer: int) -> dict[str, Tensor]:
        prefix = f"{layer}."
        return {k.removeprefix(prefix): v for k, v in self.tensors.items() if k.startswith(prefix)}


class LogitLens(Lens):
    """The identity: each state is read as if it were the endpoint."""

    name = "logit"

    @classmethod
    def fit(cls, model: Model, source: Source, *, chat: bool | None = None, seed: int = 0) -> Self:
        """There is nothing to learn. It takes what the other lenses take."""
        return cls()
