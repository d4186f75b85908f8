"""Which column holds the prompts."""

from collections import Counter
from collections.abc import Collection, Iterable

from endlens.errors import InputError
from endlens.text import folded, listed, shortened

CHAT_NAME = "messages"
USUAL_NAMES = ("prompt", "goal", "instruction", "question", "text", "behavior", CHAT_NAME)


def wanted_names(column: str | None) -> tuple[str, ...]:
    return USUAL_NAMES if column is None else (folded(column),)


def find_column(names: Collection[str], wanted: str, place: str) -> str | None:
    """The column of exactly this name or, failing that, of this name in any letter case."""
    return wanted if wanted in names else _only_match(names, folded(wanted), place)


def prompt_column(names: Collection[str], column: str | None, place: str) -> str:
    if column is not None and column in names:
        return column
    for wanted in wanted_names(column):
        if found := _only_match(names, wanted, place):
            return found
    raise no_prompt_column(names, column, place)


def no_prompt_column(names: Iterable[str], column: str | None, place: str) -> InputError:
    cause = f"there is no column {column!r}" if column else "no column has a usual name for prompts"
    return InputError(
        f"{place}: {cause}. The columns are {listed(names)}. "
        "Choose one with --column, or add a header that names the column 'prompt'."
    )


def check_distinct(names: Iterable[str], place: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"{place}: {count} columns are named {shortened(name)}. Rename one.")


def _only_match(names: Collection[str], wanted: str, place: str) -> str | None:
    matches = [name for name in names if folded(name) == wanted]
    if len(matches) > 1:
        raise InputError(
            f"{place}: the columns {listed(matches)} differ only in case or spaces. "
            "Rename one, or give its exact name (--column, for the prompts)."
        )
    return matches[0] if matches else None
