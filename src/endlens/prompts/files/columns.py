"""Which column holds the prompts."""

from collections.abc import Collection, Iterable

from endlens.errors import InputError

CONVERSATION_NAME = "messages"
USUAL_NAMES = ("prompt", "goal", "instruction", "question", "text", "behavior", CONVERSATION_NAME)
MOST_NAMES_LISTED = 30


def folded(name: str) -> str:
    return name.strip().casefold()


def wanted_names(column: str | None) -> tuple[str, ...]:
    return USUAL_NAMES if column is None else (folded(column),)


def find_column(names: Collection[str], wanted: str, place: str) -> str | None:
    """The column of exactly this name or, failing that, of this name in any letter case."""
    if wanted in names:
        return wanted
    return _only_match(names, folded(wanted), place)


def prompt_column(names: Collection[str], column: str | None, place: str) -> str:
    if column is not None:
        found = find_column(names, column, place)
    else:
        matches = (_only_match(names, usual, place) for usual in USUAL_NAMES)
        found = next(filter(None, matches), None)
    if found is None:
        raise no_prompt_column(names, column, place)
    return found


def no_prompt_column(names: Iterable[str], column: str | None, place: str) -> InputError:
    cause = "no column has a usual name for prompts"
    if column is not None:
        cause = f"there is no column {column!r}"
    return InputError(
        f"{place}: {cause}. The columns are {listed(names)}. "
        "Choose one with --column, or name the column 'prompt'."
    )


def listed(names: Iterable[object]) -> str:
    shown = [shortened(name) for name in names]
    hidden = len(shown) - MOST_NAMES_LISTED
    return ", ".join(shown[:MOST_NAMES_LISTED]) + (f" and {hidden} more" if hidden > 0 else "")


def shortened(value: object) -> str:
    """A value that fits in a one-line message."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def _only_match(names: Collection[str], wanted: str, place: str) -> str | None:
    matches = [name for name in names if folded(name) == wanted]
    if len(matches) > 1:
        raise InputError(
            f"{place}: the columns {listed(matches)} differ only in case or spaces. "
            "Rename one, or give its exact name (--column, for the prompts)."
        )
    return matches[0] if matches else None
