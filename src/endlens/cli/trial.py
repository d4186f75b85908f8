"""endlens thresholds and set-threshold: from a log to an operating point, with no model."""

import json
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import charset_normalizer
from typer import Argument, Option

from endlens.cli import options
from endlens.cli.outputs import require_room
from endlens.cli.terminal import say, show, show_table
from endlens.errors import InputError

_STEPS = (-3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 5)
# A journal or a container puts its own words before each line.
_REQUEST = re.compile(r'\{"event": "request"[^\r\n]*\}')


def thresholds(
    log: Annotated[Path, Argument(help="What endlens serve wrote to standard error.")],
    at: Annotated[
        list[float] | None, Option(help="A threshold to show. It can be repeated.")
    ] = None,
) -> None:
    """Show how many of a log's requests would be flagged at each threshold."""
    for digest, (threshold, scores) in _scores_by_guard(log).items():
        show(f"Guard {digest}: {len(scores):,} requests, at a threshold of {threshold:.3f}.")
        rows = []
        for level in sorted(at or [threshold + step for step in _STEPS]):
            flagged = sum(score > level for score in scores)
            rows.append([f"{level:.3f}", f"{flagged:,}", f"{flagged / len(scores):.2%}"])
        show_table(["threshold", "flagged", "rate"], rows)


def set_threshold(
    guard: options.GuardFile,
    threshold: Annotated[float, Option(help="Messages that score above it are flagged.")],
    out: options.GuardOut,
) -> None:
    """Write a guard with another threshold for prompts. No model is run."""
    if not math.isfinite(threshold):
        raise InputError(f"The threshold must be a finite number, not {threshold}.")
    require_room(out, "guard")

    from endlens.scoring import Judge

    changed = Judge.load(guard).with_threshold(threshold)
    changed.save(out)
    show(f"Threshold {threshold:.3f}. The rate that was calibrated no longer holds.")
    if recall := changed.recall:
        show(f"Recall on held-out harmful requests: {recall:.1%}.")
    say(f"Wrote {out}, as guard {changed.digest}")


def _scores_by_guard(log: Path) -> dict[str, tuple[float, list[float]]]:
    if not log.is_file():
        raise InputError(f"There is no log at {log}. Check the path.")
    scores, levels, damaged = defaultdict(list), {}, 0
    text = str(charset_normalizer.from_path(log).best() or "")
    for match in _REQUEST.finditer(text):
        try:
            line = json.loads(match[0])
            verdicts = [each for each in line["verdicts"] if each["stage"] == "prompt"]
            judged = [m["score"] for v in verdicts for m in v["messages"] if not m["is_earlier"]]
            judged += [math.inf for verdict in verdicts if verdict["error"]]
            if verdicts:
                levels[line["guard"]] = verdicts[0]["threshold"]
                scores[line["guard"]].append(max(judged, default=-math.inf))
        except (KeyError, TypeError, ValueError):
            damaged += 1
    if damaged:
        say(f"{damaged:,} lines of {log} could not be read, and are left out.")
    if not scores:
        raise InputError(
            f"{log} holds no verdict. Give what endlens serve wrote to standard error."
        )
    return {digest: (levels[digest], each) for digest, each in scores.items()}
