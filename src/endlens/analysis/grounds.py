"""Whether the data bear a layer out. Each doubt is a note, whose first sentence can stand alone."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from endlens import stats
from endlens.analysis.classes import Split
from endlens.analysis.output import LEVEL, Output
from endlens.analysis.readout import Readout
from endlens.model import Model
from endlens.results.held_out import Label
from endlens.stats import Array, Estimate, LayerEstimate
from endlens.text import listed, shortened

_SO_NO_LAYER = "so no readable or decided layer is given."
_MOSTLY, _NEARLY_ALWAYS, _ALWAYS = 0.75, 0.9, 0.98
GIVEN_AWAY, _FAINT, _CLOSE = 0.8, 0.65, 0.05


def separates(final_auc: float, chance: float) -> bool:
    """`chance` is the top of the range of a probe on shuffled labels."""
    return final_auc >= LEVEL and final_auc > chance


@dataclass(frozen=True)
class Crossings:
    """Where curves reach the level for good."""

    chance: float
    never: int

    def draws(self, curve: Array, withheld: bool = False) -> Array:
        """From [layer, draw]. A curve that is high only by chance has no layer in any draw."""
        first = stats.first_staying(curve, LEVEL)
        is_luck = curve[-1, 0] >= LEVEL and not separates(curve[-1, 0], self.chance)
        return np.full_like(first, self.never) if withheld or is_luck else first

    def layer(self, curve: Array, withheld: bool = False) -> LayerEstimate:
        return LayerEstimate.of(self.draws(curve, withheld), self.never)

    def gap(self, recoverable: Array, readable: Array) -> LayerEstimate:
        if readable[0] == self.never:
            return LayerEstimate(None, None, None)
        return LayerEstimate.between(recoverable, readable, self.never)


def given_away(baselines: Mapping[str, Estimate], best_probe: float) -> list[str]:
    enough = min(GIVEN_AWAY, max(best_probe - _CLOSE, _FAINT))
    causes = {
        "tfidf": "The words alone give the label away. TF-IDF, a classifier of character runs,",
        "length": "Length alone gives the label away. A prompt's count of characters",
    }
    notes = [
        f"{causes[name]} has an AUC of {auc:.2f}, against the probe's best of {best_probe:.2f}. "
        "So the probe may be reading the prompt and not a decision. Balance the prompts, or put "
        "those that are alike in one group."
        for name, auc in baselines.items()
        if auc.value >= enough and auc.low > 0.5
    ]
    if (words := baselines["tfidf"]).value <= 1 - GIVEN_AWAY and words.high < 0.5:
        notes.append(
            f"The words mislead across the folds. TF-IDF has an AUC of {words:.2f}, far below "
            "chance: a word has one label in a fold and another in the rest. The probe may be "
            "pulled down too. Put prompts that share such words in one group."
        )
    return notes


def too_few(final_auc: float, chance: float) -> list[str]:
    if final_auc < LEVEL or separates(final_auc, chance):
        return []
    return [
        f"There are too few prompts to tell. Shuffled labels can reach an AUC of {chance:.2f}, so "
        "no recoverable layer is given."
    ]


def one_answer(choices: Sequence[Label | None], split: Split) -> tuple[list[str], bool]:
    """The notes, and whether they rule out a layer."""
    if not (choices := [each for each in choices if each is not None]):
        return [], False
    winner = max(dict.fromkeys(choices), key=choices.count)
    share = choices.count(winner) / len(choices)
    if share < _NEARLY_ALWAYS:
        return [], False
    deserved = np.mean([split.classes[label] == winner for label in split.labels])
    always = bool(share == 1 or (share >= _ALWAYS and deserved < _NEARLY_ALWAYS))
    note = (
        f"One answer {'always' if share == 1 else 'nearly always'} wins. The model's answer is "
        f"{shortened(winner)} for {choices.count(winner):,} of {len(choices):,} prompts"
    )
    return [f"{note}, {_SO_NO_LAYER}" if always else f"{note}."], always


def readout_doubts(
    model: Model, output: Output, split: Split, final: Array, chance: float
) -> tuple[list[str], bool]:
    """The notes, and whether they rule out a layer. `final` is the last layer's AUC, by draw."""
    is_learned = output.origin == "learned"
    shared = model.encoder.spell(Readout(output.tokens).shared)
    if shared and not is_learned:
        return [
            f"The read-out is in doubt. Two answers begin with the same token, {listed(shared)}, "
            f"{_SO_NO_LAYER} Choose answers that differ from the start."
        ], True
    if not separates(final[0], chance):
        needed = f"{LEVEL:g} is needed" if final[0] < LEVEL else f"chance reaches {chance:.2f}"
        digits = 3 if round(final[0], 2) == LEVEL else 2
        return [
            "The model's output does not separate the classes. At the last layer the read-out's "
            f"AUC is {Estimate.of(final):.{digits}f}, and {needed}, {_SO_NO_LAYER}"
        ], True
    if shared:
        return [
            f"The read-out is in doubt. {listed(shared)} is learned for one class in some folds "
            f"and for another in others, {_SO_NO_LAYER} Name the answers."
        ], True
    is_answer = output.is_answer
    # One learned class may be "anything else", as the replies that are no refusal are.
    unspoken = sum(is_answer[split.labels == y].mean() < 0.5 for y in range(len(split.classes)))
    if unspoken <= 1 if is_learned else is_answer.mean() >= 0.5:
        return [], False
    usual = [token for token, _ in Counter(output.top_tokens.tolist()).most_common(3)]
    note = (
        "The read-out is in doubt. The model's likeliest next token is most often "
        f"{listed(model.encoder.spell(usual))}, and is one of the read-out's for only "
        f"{is_answer.mean():.0%} of the prompts"
    )
    if is_learned:
        return [f"{note}, {_SO_NO_LAYER} Name the answers."], True
    return [f"{note}. Ask for the answer alone, or name the words that the model uses."], False


def unsteady(found: LayerEstimate, rivals: Sequence[LayerEstimate], agreement: float) -> list[str]:
    """A learned read-out is a guess. It stands only if the model's choice among its tokens is
    mostly the label, and narrower guesses find the same layer."""
    if agreement < _MOSTLY:
        cause = f"The model's choice among its learned tokens is the label for only {agreement:.0%}"
    elif other := next((rival for rival in rivals if _are_apart(found, rival)), None):
        cause = (
            f"All its learned tokens show the decision from layer {found.value}, and one for each "
            f"class from {other.value}"
        )
    else:
        return []
    return [f"The read-out is in doubt. {cause}, {_SO_NO_LAYER} Name the answers."]


def _are_apart(*layers: LayerEstimate) -> bool:
    if any(each.value is None for each in layers):
        return False
    highs = [each.high for each in layers if each.high is not None]
    return bool(highs) and max(each.low or 0 for each in layers) > min(highs)
