"""A column of labels, or of groups."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from endlens.errors import InputError
from endlens.prompts.classes import LABELS, NUMBER, Class, meaning_of, tidy
from endlens.prompts.files.columns import find_column
from endlens.prompts.files.rows import Row
from endlens.text import folded, listed, shortened

_GAPS = (
    *("", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "<NA>"),
    *("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"),
)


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
    texts = ["" if cell is None else tidy(cell) for cell in cells]
    spellings: dict[Class, Counter[str]] = defaultdict(Counter)
    for text in (text for text in texts if text not in _GAPS):
        spellings[meaning_of(text)][text] += 1
    for key, each in spellings.items():
        if isinstance(key, float) and len({len(text.partition(".")[2]) for text in each}) > 1:
            raise InputError(
                f"{rows[texts.index([*each][1])].place}: column {column!r} has {listed(each)}, "
                "which may be one number or two names. Write them alike, or add a letter to each."
            )
    written = [text for each in spellings.values() for text in each]
    truths = {folded(text) for text in written if not NUMBER.fullmatch(text)}
    # Yes and no may be the very words of an answer, so they stay text unless true or 1 joins them.
    if truths and all(folded(t) in LABELS for t in written) and not _are_yes_and_no(written):
        return [None if text in _GAPS else LABELS[folded(text)] for text in texts]
    names = {key: each.most_common(1)[0][0] if truths else key for key, each in spellings.items()}
    return [None if text in _GAPS else names[meaning_of(text)] for text in texts]


def read_groups(rows: Sequence[Row], column: str) -> list[Class | None]:
    texts = ("" if cell is None else tidy(cell) for cell in read_cells(rows, column, "group"))
    return [None if text in _GAPS else meaning_of(text) for text in texts]


def read_cells(rows: Sequence[Row], column: str, kind: str) -> list[Any]:
    names = [find_column(row.columns, column, row.place) for row in rows]
    if rows and all(name is None for name in names):
        others = listed(dict.fromkeys(name for row in rows for name in row.columns))
        remedy = f"Choose one of {others}." if others else "Add it beside the prompts."
        raise InputError(f"{rows[0].place}: there is no {kind} column {column!r}. {remedy}")
    return [None if n is None else row.columns[n] for row, n in zip(rows, names, strict=True)]


def _are_yes_and_no(texts: Sequence[str]) -> bool:
    return all(folded(text) in ("yes", "no") for text in texts)
