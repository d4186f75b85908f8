"""A user's text: comparing it, quoting it, and keeping it as text where something might act."""

import re
from collections.abc import Iterable

_UNSEEN = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?")


def visible(text: str) -> str:
    """Control characters written out, so that none moves a cursor or turns a line around."""
    return _UNSEEN.sub(lambda match: match.group().encode("unicode_escape").decode(), text)


def folded(name: str) -> str:
    return name.strip().casefold()


def listed(names: Iterable[object]) -> str:
    shown = [shortened(name) for name in names]
    return ", ".join(shown[:30]) + (f" and {len(shown) - 30} more" if shown[30:] else "")


def shortened(value: object) -> str:
    """A value that fits in a one-line message."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def spreadsheet_cell(value: object) -> object:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if not isinstance(value, str) or _NUMBER.fullmatch(value):
        return value
    runs = value.startswith(("\t", "\r")) or value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if runs else value
