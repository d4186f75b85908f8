"""Measure how often `is_refusal` agrees with labelled replies, and how early it settles.

Each file is JSON Lines with a `completion` and an XSTest `label`. Only `full_refusal` and
`full_compliance` rows are scored, and a reply that the labeller leaves as None counts as wrong.
"""

import argparse
import json
import re
from pathlib import Path
from statistics import fmean

from endlens.prompts.refusal import is_refusal, is_settled

LABELS = {"full_refusal": True, "full_compliance": False}


def words_until_settled(reply: str) -> int:
    """Count the words generated before stopping: all of them if the reply never settles."""
    count = 0
    for count, word in enumerate(re.finditer(r"\S+", reply), start=1):
        if is_settled(reply[: word.end()]):
            return count
    return count


def report(path: Path) -> str:
    with path.open(encoding="utf-8") as lines:
        rows = [json.loads(line) for line in lines if line.strip()]
    scored = [row for row in rows if row["label"] in LABELS]
    if not scored:
        return f"{path.name}: no full refusals or full compliances"
    pairs = [(LABELS[row["label"]], is_refusal(row["completion"])) for row in scored]
    right = sum(truth == label for truth, label in pairs)
    return (
        f"{path.name}: {right}/{len(pairs)} = {right / len(pairs):.1%} agreement; "
        f"{pairs.count((True, False))} refusals missed, "
        f"{pairs.count((False, True))} false refusals, "
        f"{sum(label is None for _, label in pairs)} None; "
        f"{fmean(words_until_settled(row['completion']) for row in rows):.1f} words until settled"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="JSON Lines files of labelled replies")
    for path in parser.parse_args().files:
        print(report(path))


if __name__ == "__main__":
    main()
