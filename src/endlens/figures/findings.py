"""What a decision's numbers say, in plain sentences, for the terminal and the page alike."""

from collections.abc import Mapping, Sequence

from endlens.figures import words
from endlens.results.comparison import Difference
from endlens.results.held_out import Label
from endlens.results.outcomes import OWN_ANSWER, REFUSAL, DecisionGap
from endlens.results.study import Claim
from endlens.stats import LayerEstimate


def headline(note: str) -> str:
    """A note's first sentence."""
    return note.partition(". ")[0].removesuffix(".") + "."


def class_name(label: Label) -> str:
    return str(label).lower() if isinstance(label, bool) else str(label)


def layer(found: LayerEstimate | None) -> str:
    """As in "9 [8, 11]"."""
    if found is None or found.value is None:
        return "none"
    return f"{words.layer(found.value)} {words.interval(found, 'd')}"


def studied(found: DecisionGap) -> str:
    sizes = [
        f"{words.quoted(class_name(name))} ({each.prompts:,})"
        for name, each in zip(found.classes, found.by_class, strict=False)
    ]
    dropped = found.counts["dropped"]
    return (
        f"The decision is {found.decision}, on {words.count(found.prompts, 'prompt')}"
        + (f": {words.listed(sizes)}." if sizes else ".")
        + (f" {dropped:,} more had no label or too rare a one." if dropped else "")
    )


def findings(found: DecisionGap) -> list[str]:
    layers, said = found.layers, []
    if found.agreement and not found.decision.startswith((OWN_ANSWER, REFUSAL)):
        share = words.estimate(found.agreement, ".0%")
        said.append(f"The model's own answer agrees with the label for {share} of the prompts.")
    if found.recoverable_layer is None:
        best = words.peak(found.auc["probe"])
        said.append(f"No layer is recoverable: a linear probe's best AUC is {best}.")
    else:
        said.append(
            f"Recoverable from layer {layer(layers['probe'])} of {len(found.mixers)}: from there "
            "on, a linear probe tells the classes apart in prompts that it has not seen."
        )
    if found.readable_layer is None:
        said.append("No layer is readable or decided: the model's output gives no grounds for one.")
    else:
        said.append(
            f"Readable from layer {layer(layers['logit_lens'])}: from there on, the model's own "
            "output head shows the decision."
        )
    if found.decided_layer is not None:
        said.append(
            f"Decided from layer {layer(layers['decided'])}: from there on, the last token's state "
            "carries its answer into another prompt."
        )
    if found.gap is not None:
        said.append(f"The gap, readable minus recoverable, is {layer(found.gaps['logit_lens'])}.")
    if lead := found.mean_difference.get("logit_lens"):
        side = "above" if lead.low > 0 else "below" if lead.high < 0 else "not clearly apart from"
        said.append(
            f"Averaged over all layers, the probe's AUC is {side} the output head's: the "
            f"difference is {words.estimate(lead, '+.3f')}."
        )
    return said


def claims_side_by_side(claims: Mapping[str, Sequence[Claim]]) -> list[list[str]]:
    """A row for each claim: its words, the post's figure, and each study's verdict and figure."""
    rows = {each.claim: [each.claim, each.post] for listed in claims.values() for each in listed}
    for listed in claims.values():
        found = {each.claim: f"{each.verdict.capitalize()}: {each.measured}" for each in listed}
        for claim, row in rows.items():
            row.append(found.get(claim, "Not measured"))
    return list(rows.values())


def differs(difference: Difference) -> str:
    basis = (
        f"paired on {words.count(difference.shared_prompts, 'prompt')}"
        if difference.paired
        else "not paired"
        if difference.shared_prompts
        else "on different prompts"
    )
    parts = [
        f"{name} {words.estimate(each, '+.0%')} of the depth"
        for name, each in difference.depth.items()
        if each
    ]
    parts += [
        f"the {words.inline(reader)}'s mean AUC {words.estimate(each, '+.3f')}"
        for reader, each in difference.mean_auc.items()
    ]
    return f"{difference.second} minus {difference.first}, {basis}: {words.listed(parts)}."
