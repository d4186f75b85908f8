"""Sizes above any real use, so that a wrong file is refused before it costs much."""

from endlens.errors import InputError

MAX_PROMPT_CHARACTERS = 1_000_000
MAX_LINE_CHARACTERS = 16_000_000
MAX_NESTING = 64
MAX_FILE_BYTES = 2**30
# What a row and a cell take once unpacked, beside their text.
ROW_BYTES, CELL_BYTES = 256, 16


def check_file_size(size: int, name: str) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(f"{name} holds more than the limit of {MAX_FILE_BYTES:,} bytes. Split it.")


def too_deep(place: str) -> InputError:
    return InputError(f"{place}: values are nested over {MAX_NESTING} levels deep. Flatten them.")
