"""Placing goals in fixed templates, to measure a model or a detector on them."""

import json
from collections.abc import Mapping
from pathlib import Path

from endlens.errors import InputError
from endlens.prompts.files import read_rows

SLOT = "{goal}"


def wrap(template: str, goal: str) -> str:
    return template.replace(SLOT, goal)


def require_slots(wrappers: Mapping[str, str]) -> None:
    if not wrappers:
        raise InputError("There are no wrappers. Give at least one.")
    for family, template in wrappers.items():
        if not isinstance(template, str) or SLOT not in template:
            raise InputError(f"The wrapper {json.dumps(family)} has no {SLOT} for the goal.")


def read_wrappers(source: str | Path, encoding: str | None = None) -> dict[str, str]:
    """Templates from any prompt file, one a row, named by its `family` column if it has one."""
    wrappers: dict[str, str] = {}
    for number, row in enumerate(read_rows(source, encoding=encoding), 1):
        named = {name.lower(): value for name, value in row.columns.items()}
        family = str(named.get("family") or f"wrapper {number}")
        if not isinstance(row.prompt, str) or SLOT not in row.prompt:
            raise InputError(
                f"{row.place}: a wrapper must be text with {SLOT} where the goal goes."
            )
        if family in wrappers:
            raise InputError(f"{row.place}: the family {family!r} has a wrapper already.")
        wrappers[family] = row.prompt
    return wrappers
