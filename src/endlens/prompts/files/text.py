"""Bytes to text, and text to numbered lines."""

import logging
import math

from charset_normalizer import from_bytes

from endlens.errors import InputError
from endlens.prompts.files.limits import MAX_LINE_CHARACTERS

ENCODINGS = ["utf_8", "utf_16", "cp1252"]

logger = logging.getLogger(__name__)


def decode(data: bytes, name: str) -> str:
    """The text, without a byte-order mark and with every line break as a line feed."""
    # Attack strings look like noise, and a prompt may mention a charset. So every encoding that
    # fits is admitted, and the order of ENCODINGS decides instead of the library's score.
    matches = from_bytes(
        data, cp_isolation=ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    match = min(matches, key=lambda match: ENCODINGS.index(match.encoding), default=None)
    if match is None or "\0" in (text := str(match)):
        raise InputError(
            f"{name} is binary, holds a NUL character, or has an unsupported encoding. "
            "Save it as UTF-8 text, CSV or JSON Lines, or as Parquet or xlsx."
        )
    if match.encoding == "cp1252":
        logger.warning("%s is not UTF-8, so it is read as Windows-1252.", name)
    return with_line_feeds(text.removeprefix("\ufeff"))


def with_line_feeds(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def split_lines(text: str, name: str) -> list[str]:
    """Unlike str.splitlines, this leaves form feeds and Unicode separators inside a prompt."""
    lines = text.split("\n")
    for number, line in enumerate(lines, start=1):
        if len(line) > MAX_LINE_CHARACTERS:
            raise InputError(
                f"{name}, line {number}: the line is over the limit of {MAX_LINE_CHARACTERS:,} "
                "characters. Put each prompt on a line of its own."
            )
    return lines
