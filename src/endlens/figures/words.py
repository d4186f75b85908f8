"""Names and numbers as charts and pages print them."""

import re
from collections.abc import Sequence

from endlens.stats import Estimate, LayerEstimate
from endlens.text import visible

_LABELS = {
    "decided": "Decided, by swapping states",
    "endpoint_distance": "Distance from the mean endpoint",
    "forced": "Forced answer",
    "length": "Prompt length",
    "mean_of_ratios": "Mean of ratios",
    "mean_of_ratios_without_last_block": "Mean of ratios, without the last block",
    "mlp": "MLP",
    "none": "No mixer",
    "pooled_without_last_block": "Pooled, without the last block",
    "probe": "Linear probe",
    "probe_within": "Probe within the subset",
    "recurrent": "Recurrent mixer",
    "refusal_margin": "Refusal margin (not in the post)",
    "refusal_log_odds": "The model's odds of refusing",
    "shuffled": "Probe on shuffled labels",
    "softmax": "Softmax mixer",
    "text": "Text so far",
    "tfidf": "TF-IDF",
}
_MARKUP = re.compile(r"[<>&$]|%(?=\{)")


def label(key: str) -> str:
    return _LABELS.get(key) or key.replace("_", " ").capitalize()


def inline(key: str) -> str:
    """The label inside a sentence."""
    text = label(key)
    return text if text.isupper() else text[0].lower() + text[1:]


def listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def literal(text: str, longest: int | None = None) -> str:
    """Text in which plotly finds no tag, entity, formula or template field."""
    return _MARKUP.sub(lambda match: f"&#{ord(match.group())};", clipped(text, longest))


def clipped(text: str, longest: int | None) -> str:
    text = visible(text)
    return text if longest is None or len(text) <= longest else text[: longest - 1] + "…"


def token(text: str) -> str:
    """With its spaces drawn, since " is" and "is" are different tokens."""
    return visible(text).replace(" ", "␣") or "∅"


def quoted(text: str) -> str:
    return f"“{clipped(text, 60)}”"


def number(value: float, spec: str = ".2f") -> str:
    return format(value, spec).replace("-", "−")


def layer(value: int | None) -> str:
    return "never" if value is None else number(value, "d")


def interval(estimate: Estimate | LayerEstimate, spec: str = ".2f") -> str:
    ends = (estimate.low, estimate.high)
    return "[{}, {}]".format(*("never" if end is None else number(end, spec) for end in ends))


def estimate(value: Estimate, spec: str = ".2f") -> str:
    return f"{number(value.value, spec)} {interval(value, spec)}"


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'s' * (amount != 1)}"


def peak_layer(curve: Sequence[float]) -> int:
    return max(range(len(curve)), key=curve.__getitem__)


def peak(curve: Sequence[float]) -> str:
    return f"{max(curve):.2f} at layer {peak_layer(curve)}"
