"""Which of the clean conversations calibrate a detector, and which fit it.

A hash of its first user message puts each conversation on one side, with every row of a log that
goes on from it. So a later calibration can leave out all that the scorer may have seen, though
the guard keeps no prompt.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from endlens.errors import InputError
from endlens.prompts.messages import Prompt, as_messages, written_text
from endlens.scoring.judge import Holdout

MAX_CALIBRATION_MESSAGES, MAX_CALIBRATION_CHARACTERS = 10_000, 1_000_000
_SHARE = 0.35


@dataclass(frozen=True)
class Entry:
    """A row of the clean traffic."""

    index: int
    prompt: Prompt
    place: float
    messages: tuple[int, ...]
    """Those that no earlier entry has. A repeated message counts once."""
    characters: int
    scores: int
    """How many scores it is sure to give a threshold."""


def entries_of(rows: Sequence[tuple[int, Prompt]], seed: int, by_row: bool = False) -> list[Entry]:
    """In the order of their hashes, and of one conversation's rows the longest first.

    `by_row` is for a threshold that gets one score a row, and not one a message.
    """
    indices, clean = zip(*rows, strict=True)
    conversations = list(map(as_messages, clean))
    places = [_place(messages, seed) for messages in conversations]
    entries, seen = [], set()
    for index in sorted(range(len(clean)), key=lambda i: (places[i], -len(conversations[i]))):
        fresh = {}
        for number, message in enumerate(conversations[index]):
            key = message["role"], written_text(message).strip()
            if key[1] and key not in seen:
                seen.add(key)
                fresh[number] = len(key[1])
        if fresh:
            size = sum(fresh.values())
            scores = 1 if by_row else sum(bool(conversations[index][n]["content"]) for n in fresh)
            entries.append(
                Entry(indices[index], clean[index], places[index], tuple(fresh), size, scores)
            )
    return entries


def count(entries: Sequence[Entry]) -> int:
    return sum(entry.scores for entry in entries)


def split(
    entries: Sequence[Entry], fpr: float, to_calibrate: int, to_fit: int, seed: int
) -> Holdout:
    total = count(entries)
    wanted, taken, share = max(to_calibrate, min(round(_SHARE * total), total - to_fit)), 0, 0.0
    for entry in entries:
        if taken >= wanted and entry.place > share:
            break
        taken, share = taken + entry.scores, entry.place
    if taken < to_calibrate or total - taken < to_fit:
        fitting = f" ({to_calibrate:,} to calibrate, {to_fit} others to fit)" if to_fit else ""
        raise InputError(
            f"A false-alarm rate of {fpr:g} needs at least {to_calibrate + to_fit:,} clean "
            f"prompts{fitting}, and there are {total:,} distinct messages. Give more, or ask for "
            "a higher rate."
        )
    return Holdout(seed, share if taken < total else 1.0)


def calibrating(entries: Sequence[Entry], holdout: Holdout, at_least: int) -> list[Entry]:
    chosen, messages, characters = [], 0, 0
    for entry in entries:
        is_full = messages >= MAX_CALIBRATION_MESSAGES or characters >= MAX_CALIBRATION_CHARACTERS
        if entry.place > holdout.share or (is_full and messages >= at_least):
            break
        chosen.append(entry)
        messages, characters = messages + entry.scores, characters + entry.characters
    return chosen


def fitting(entries: Sequence[Entry], holdout: Holdout, characters: int) -> list[Entry]:
    """A random sample of the rest, of about that size."""
    chosen = []
    for entry in entries:
        if entry.place > holdout.share and characters > 0:
            chosen.append(entry)
            characters -= entry.characters
    return chosen


def _place(messages: Sequence[dict[str, object]], seed: int) -> float:
    opening = next((each for each in messages if each["role"] == "user"), messages[0])
    text = f"{seed} {written_text(opening)}".encode(errors="replace")
    return int.from_bytes(hashlib.sha256(text).digest()[:6]) / 2**48
