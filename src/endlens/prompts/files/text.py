"""Bytes to text, and text to numbered lines."""

import logging
import math
import re
from codecs import lookup

from charset_normalizer import from_bytes
from charset_normalizer.utils import iana_name

from endlens.errors import InputError
from endlens.prompts.files.limits import MAX_LINE_CHARACTERS

# Nearly any bytes are valid Windows-1252. These are what other text looks like when read so.
_NOT_WESTERN = re.compile(
    r"[ÐÝÞðýþŠŽšžƒˆ˜¤¦¨¯¸¹‚‡]|[ìò][a-z]|ñ\b|õ(?!e)"  # Central European, Turkish, Baltic
    r"|[À-ÿ]{3}|\b[À-ÿ]{2}\b|[^\0-\x7f]{4}"  # other scripts
    r"|[a-zA-Z][^\0-\x7fß-ÿœ‘’´–—…·\xa0\xad][a-z]"  # a capital or a sign inside a word
    r"|[ÂÃ](?![A-Z])|â€|â\Z|ï»¿"  # UTF-8
)

logger = logging.getLogger(__name__)


def decode(data: bytes, name: str, encoding: str | None) -> str:
    """The text, without byte-order marks and with every line break as a line feed."""
    try:  # UTF-8 stays first, since one --encoding serves all the files of a command.
        order = ["utf_8", "utf_16", iana_name(lookup(encoding or "cp1252").name, False)]
    except LookupError:
        raise InputError(f"--encoding {encoding!r} is unknown. Give one such as cp1251.") from None
    # Attack strings look like noise, and a prompt may mention a charset. So every encoding that
    # fits is admitted, and the order decides instead of the library's score.
    matches = from_bytes(data, cp_isolation=order, threshold=math.inf, preemptive_behaviour=False)
    texts = {match.encoding: str(match) for match in matches if "\0" not in str(match)}
    found = min(texts, key=order.index, default=None)
    is_assumed = found == "cp1252" and encoding is None
    if found is None or (is_assumed and _NOT_WESTERN.search(texts[found])):
        raise InputError(
            f"{name} is binary, damaged, or not {encoding or 'UTF-8'} text. Save it again as "
            "UTF-8, or name its encoding, as in --encoding cp1252, cp1251 or shift_jis."
        )
    if is_assumed:
        logger.warning("%s is not UTF-8, so it is read as Windows-1252.", name)
    # Files that were joined keep their marks.
    return with_line_feeds(texts[found]).removeprefix("\ufeff").replace("\n\ufeff", "\n")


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
