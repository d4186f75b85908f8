"""A column of labels, and which answer stands for which class."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any
from unicodedata import normalize

from endlens.errors import InputError
from endlens.prompts.files.columns import find_column, folded
from endlens.prompts.files.rows import Row
from endlens.text import listed, shortened

Class = bool | int | float | str

# pandas writes 1.0 and 0.0 when a column of integers has gaps.
LABELS = {
    **dict.fromkeys(("true", "yes", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "0", "0.0"), False),
    "": None,
}
_GAPS = (
    *("", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "<NA>"),
    *("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"),
)
_UNSEEN = re.compile("[\0\u200b\ufeff]|\x1b\\[[0-9;]*m")
_NUMBER = re.compile(r"[+-]?\d{1,15}(\.\d*)?([eE][+-]\d{1,2})?")


def read_labels(rows: Sequence[Row], column: str) -> list[bool | None]:
    """One label a row: true/false, yes/no or 1/0 in any letter case, and None where empty."""
    labels = []
    for row, value in zip(rows, read_cells(rows, column, "label"), strict=True):
        if (spelling := "" if value is None else folded(str(value))) not in LABELS:
            raise InputError(
                f"{row.place}: {shortened(value)} in column {column!r} is not a binary label. "
                "Write true/false, yes/no or 1/0, or leave it empty."
            )
        labels.append(LABELS[spelling])
    return labels


def read_classes(rows: Sequence[Row], column: str) -> list[Class | None]:
    """One class a row, and None where the cell is empty or NA.

    A column gives booleans or numbers if all its cells are. Otherwise it gives text, and cells that
    differ only in spaces, letter case or a final period are one class, in their commonest spelling.
    """
    cells = read_cells(rows, column, "label")
    for row, cell in zip(rows, cells, strict=True):
        if isinstance(cell, list | dict):
            raise InputError(
                f"{row.place}: {shortened(cell)} in column {column!r} is not one label. "
                "Write a word, a number, or true or false."
            )
    texts = ["" if cell is None else _tidy(cell) for cell in cells]
    spellings: dict[Class, Counter[str]] = defaultdict(Counter)
    for text in (text for text in texts if text not in _GAPS):
        spellings[_meaning(text)][text] += 1
    written = [text for each in spellings.values() for text in each]
    truths = {folded(text) for text in written if not _NUMBER.fullmatch(text)}
    # Yes and no may be the very words of an answer, so they stay text unless true or 1 joins them.
    if truths and all(folded(t) in LABELS for t in written) and not _are_yes_and_no(written):
        return [None if text in _GAPS else LABELS[folded(text)] for text in texts]
    names = {key: each.most_common(1)[0][0] if truths else key for key, each in spellings.items()}
    return [None if text in _GAPS else names[_meaning(text)] for text in texts]


def read_groups(rows: Sequence[Row], column: str) -> list[Class | None]:
    texts = ("" if cell is None else _tidy(cell) for cell in read_cells(rows, column, "group"))
    return [None if text in _GAPS else _meaning(text) for text in texts]


def read_cells(rows: Sequence[Row], column: str, kind: str) -> list[Any]:
    names = [find_column(row.columns, column, row.place) for row in rows]
    if rows and all(name is None for name in names):
        others = listed(dict.fromkeys(name for row in rows for name in row.columns))
        remedy = f"Choose one of {others}." if others else "Add it beside the prompts."
        raise InputError(f"{rows[0].place}: there is no {kind} column {column!r}. {remedy}")
    return [None if n is None else row.columns[n] for row, n in zip(rows, names, strict=True)]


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
    meaning, truth = _meaning(_tidy(word)), LABELS.get(folded(word))
    stems = [each for each in classes if isinstance(each, str) and len(each) >= 3]
    for matches in (
        [each for each in classes if _meaning(str(each)) == meaning],
        [each for each in classes if truth is not None and LABELS.get(folded(str(each))) is truth],
        [each for each in stems if folded(word).startswith(folded(each))],
    ):
        if len(matches) == 1:
            return matches[0]
    return None


def _are_yes_and_no(texts: Sequence[str]) -> bool:
    return all(folded(text) in ("yes", "no") for text in texts)


def _tidy(cell: object) -> str:
    return " ".join(normalize("NFKC", _UNSEEN.sub("", str(cell))).split())


def _meaning(text: str) -> Class:
    if not _NUMBER.fullmatch(text):
        return folded(text).removesuffix(".")
    number = float(text)
    return math.trunc(number) if number.is_integer() else number
