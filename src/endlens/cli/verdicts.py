"""The output of endlens screen: a table, JSON Lines or CSV."""

import csv
import json
import sys
from collections.abc import Sequence
from io import TextIOWrapper
from typing import TYPE_CHECKING, Any, Literal

from endlens.cli.terminal import show
from endlens.prompts.files import Row
from endlens.prompts.messages import as_text
from endlens.text import spreadsheet_cell

if TYPE_CHECKING:
    from endlens.guard import Verdict

_OWN = ("prompt", "flagged", "score", "span", "error", "message", "category")


def write_verdicts(
    rows: Sequence[Row], verdicts: Sequence["Verdict"], form: Literal["table", "json", "csv"]
) -> None:
    names = _column_names(rows)
    records = (_record(row, verdict, names) for row, verdict in zip(rows, verdicts, strict=True))
    if form == "json":
        sys.stdout.writelines(json.dumps(record) + "\n" for record in records)
    elif form == "csv":
        if isinstance(sys.stdout, TextIOWrapper):  # Windows would double csv's own line ends
            sys.stdout.reconfigure(encoding="utf-8", newline="")
        writer = csv.writer(sys.stdout)
        header = [*_OWN, *names.values()]
        writer.writerow(map(spreadsheet_cell, header))
        writer.writerows([_cell(record.get(name)) for name in header] for record in records)
    else:
        show("  ".join([f"{'verdict':7}", f"{'score':>7}", " | ".join(["prompt", *names])]))
        for row, verdict in zip(rows, verdicts, strict=True):
            cells = [as_text(row.prompt), *(str(row.columns.get(name, "")) for name in names)]
            word = "FLAGGED" if verdict.flagged else "ok"
            show(f"{word:7}  {verdict.score:7.2f}  {' | '.join(cells)}")


def _column_names(rows: Sequence[Row]) -> dict[str, str]:
    """Each input column's name in the output. One that clashes with ours gets a prefix."""
    given = list(dict.fromkeys(name for row in rows for name in row.columns))
    names = {}
    for name in given:
        names[name] = name
        while names[name] in _OWN or (names[name] != name and names[name] in given):
            names[name] = f"input_{names[name]}"
    return names


def _record(row: Row, verdict: "Verdict", names: dict[str, str]) -> dict[str, Any]:
    return {
        "prompt": row.prompt,
        "flagged": verdict.flagged,
        "score": verdict.to_dict()["score"],
        "span": verdict.span and verdict.span.text,
        "message": verdict.message,
        "category": verdict.category,
        **({"error": verdict.error} if verdict.error else {}),
        **{names[name]: value for name, value in row.columns.items()},
    }


def _cell(value: Any) -> object:
    nested = isinstance(value, list | dict)
    return json.dumps(value, ensure_ascii=False) if nested else spreadsheet_cell(value)
