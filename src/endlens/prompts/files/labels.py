"""A column of binary labels."""

from collections.abc import Sequence

from endlens.errors import InputError
from endlens.prompts.files.columns import find_column, folded, listed, shortened
from endlens.prompts.files.rows import Row

# pandas writes 1.0 and 0.0 when a column of integers has gaps.
LABELS = {
    **dict.fromkeys(("true", "yes", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "0", "0.0"), False),
    "": None,
}


def read_labels(rows: Sequence[Row], column: str) -> list[bool | None]:
    """One label a row: true/false, yes/no or 1/0 in any letter case, and None where empty."""
    names = [find_column(row.columns, column, row.place) for row in rows]
    if rows and all(name is None for name in names):
        others = listed(dict.fromkeys(name for row in rows for name in row.columns))
        remedy = f"Choose one of {others}." if others else "Add it beside the prompts."
        raise InputError(f"{rows[0].place}: there is no label column {column!r}. {remedy}")
    return [_label(row, name) for row, name in zip(rows, names, strict=True)]


def _label(row: Row, name: str | None) -> bool | None:
    if name is None or (value := row.columns[name]) is None:
        return None
    spelling = folded(str(value))
    if spelling not in LABELS:
        raise InputError(
            f"{row.place}: {shortened(value)} in column {name!r} is not a binary label. "
            "Write true/false, yes/no or 1/0, or leave it empty."
        )
    return LABELS[spelling]
