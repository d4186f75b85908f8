"""Which model a trace, lens or guard belongs to."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from endlens.errors import ArtifactError


@dataclass(frozen=True)
class Layout:
    """Module paths, for a model whose structure is not found. Give only the ones needed."""

    blocks: str | None = None
    """The list of blocks, such as "model.layers"."""
    mid: str | None = None
    """Within a block, the module whose input is the stream after the mixer."""
    head: tuple[str, ...] | None = None
    """The modules from endpoint to logits, such as ("model.norm", "lm_head")."""


@dataclass(frozen=True)
class Identity:
    name: str
    revision: str | None
    dtype: str
    depth: int
    width: int
    template: str
    """A digest of the chat template and of how the tokenizer splits text."""
    weights: tuple[str, ...]
    """For the weights outside the blocks, then for each block: "<signs>-<values>", two digests.
    The values are rounded to bfloat16, so float32 and bfloat16 give the same."""
    thinking: bool = False
    layout: Layout | None = None

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Self:
        layout = fields.get("layout")
        layout = layout and Layout(**{**layout, "head": layout["head"] and tuple(layout["head"])})
        return cls(**{**fields, "weights": tuple(fields["weights"]), "layout": layout})

    def require_weights(self, other: "Identity", what: str, blocks: int | None = None) -> None:
        """Raise unless `other` is the same model, in its first `blocks` blocks or in all."""
        parts = None if blocks is None else blocks + 1
        ours, theirs = self.weights[:parts], other.weights[:parts]
        if [self.dtype, other.dtype].count("float16") == 1:  # it rounds values its own way
            ours, theirs = (tuple(d.split("-")[0] for d in each) for each in (ours, theirs))
        if ours == theirs:
            return
        if (self.width, len(ours)) != (other.width, len(theirs)):
            difference = (
                f"{self.depth} blocks of width {self.width}, against {other.depth} of {other.width}"
            )
        else:
            part = next(i for i, (a, b) in enumerate(zip(ours, theirs, strict=True)) if a != b)
            difference = f"the weights of {f'block {part}' if part else 'the embedding'} differ"
        raise ArtifactError(
            f"This {what} was made for the model {self.name}, and {other.name} is a different "
            f"model ({difference}). Use that model, or make the {what} again."
        )

    def require_template(self, other: "Identity", what: str) -> None:
        if self.template != other.template:
            raise ArtifactError(
                f"This {what} was made with a different chat template or tokenizer than "
                f"{other.name} has now. Restore it, or make the {what} again."
            )
