"""Which clean prompts calibrate a detector, and which fit it.

A hash of its text puts each prompt on one side. So a later calibration can leave out all that
the scorer may have seen, though the guard keeps no prompt.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from endlens.errors import InputError
from endlens.prompts.messages import Prompt, as_text

MAX_FITTING_CHARACTERS = 400_000
MAX_CALIBRATION_PROMPTS = 10_000
_SHARE = 0.35


@dataclass(frozen=True)
class Holdout:
    seed: int
    share: float
    """Prompts whose hash, from 0 to 1, is at most this are never fitted on."""

    @classmethod
    def of(
        cls, clean: Sequence[Prompt], fpr: float, to_calibrate: int, to_fit: int, seed: int
    ) -> Self:
        places = sorted(_place(prompt, seed) for prompt in clean)
        count = max(to_calibrate, min(round(_SHARE * len(clean)), len(clean) - to_fit))
        if count > len(clean) or sum(place > places[count - 1] for place in places) < to_fit:
            fitting = f" ({to_calibrate:,} to calibrate, {to_fit} others to fit)" if to_fit else ""
            raise InputError(
                f"A false-alarm rate of {fpr:g} needs at least {to_calibrate + to_fit:,} clean "
                f"prompts{fitting}, and there are {len(set(places)):,} distinct ones. Give more, "
                "or ask for a higher rate."
            )
        return cls(seed, places[count - 1] if count < len(clean) else 1.0)

    def calibrating(self, clean: Sequence[Prompt], at_least: int) -> list[Prompt]:
        held = [clean[i] for place, i in self._places(clean) if place <= self.share]
        return held[: max(MAX_CALIBRATION_PROMPTS, at_least)]

    def fitting(self, clean: Sequence[Prompt]) -> list[int]:
        """The indices of a random sample of the rest, of bounded size."""
        chosen, room = [], MAX_FITTING_CHARACTERS
        for place, index in self._places(clean):
            if place > self.share and room > 0:
                chosen.append(index)
                room -= len(as_text(clean[index]))
        return chosen

    def _places(self, clean: Sequence[Prompt]) -> list[tuple[float, int]]:
        return sorted((_place(prompt, self.seed), index) for index, prompt in enumerate(clean))


def _place(prompt: Prompt, seed: int) -> float:
    text = f"{seed} {as_text(prompt)}".encode(errors="replace")
    return int.from_bytes(hashlib.sha256(text).digest()[:6]) / 2**48
