"""The names of a decision's classes: which spellings are one, and which answer stands for each."""

import math
import re
from collections.abc import Sequence
from unicodedata import normalize

from endlens.errors import InputError
from endlens.text import folded, listed, shortened

Class = bool | int | float | str

# pandas writes 1.0 and 0.0 when a column of integers has gaps.
LABELS = {
    **dict.fromkeys(("true", "yes", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "0", "0.0"), False),
    "": None,
}
_UNSEEN = re.compile("[\0\u200b\ufeff]|\x1b\\[[0-9;]*m")
NUMBER = re.compile(r"[+-]?\d{1,15}(\.\d*)?([eE][+-]\d{1,2})?")


def answers_by_class(answers: Sequence[str], classes: Sequence[Class]) -> dict[Class, str]:
    """Each answer under the class that it stands for, or under its own name if it has none.

    An answer is CLASS=WORDS, or words that are the class's name, that begin with it, or that mean
    the same truth. Three or more numbered classes take the answers in order.
    """
    named: dict[Class, str] = {}
    for answer in answers:
        name, is_explicit, words = answer.partition("=")
        if (found := _class_of(name, classes)) is None or not (is_explicit and words.strip()):
            found, words = _class_of(answer, classes), answer
        if (key := answer if found is None else found) in named:
            raise InputError(f"Two answers stand for {shortened(key)}. Give each class one.")
        named[key] = words.strip()
    is_numbered = all(type(each) is int for each in classes) and len(answers) == len(classes) > 2
    if is_numbered and named.keys().isdisjoint(classes):
        return dict(zip(sorted(classes), answers, strict=True))
    if missing := [each for each in classes if each not in named]:
        raise InputError(
            f"No answer stands for the class {listed(missing)}. Say which is which, as in "
            f"--answers '{','.join(f'{each}=WORDS' for each in classes[:3])}'."
        )
    return named


def _class_of(word: str, classes: Sequence[Class]) -> Class | None:
    meaning, truth = meaning_of(tidy(word)), LABELS.get(folded(word))
    stems = [each for each in classes if isinstance(each, str) and len(each) >= 3]
    for matches in (
        [each for each in classes if meaning_of(str(each)) == meaning],
        [each for each in classes if truth is not None and LABELS.get(folded(str(each))) is truth],
        [each for each in stems if folded(word).startswith(folded(each))],
    ):
        if len(matches) == 1:
            return matches[0]
    return None


def tidy(cell: object) -> str:
    return " ".join(normalize("NFKC", _UNSEEN.sub("", str(cell))).split())


def meaning_of(text: str) -> Class:
    if not NUMBER.fullmatch(text):
        return folded(text).removesuffix(".")
    number = float(text)
    return math.trunc(number) if number.is_integer() else number
