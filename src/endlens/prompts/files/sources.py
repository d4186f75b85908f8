"""The bytes behind a path, standard input or an hf:// address."""

import sys
from pathlib import Path
from typing import BinaryIO

from endlens.errors import InputError
from endlens.prompts.files import hub
from endlens.prompts.files.limits import check_file_size

CHUNK_BYTES = 2**22


def source_name(source: str | Path) -> str:
    """What messages call the source."""
    name = str(source)
    if name == "-":
        return "standard input"
    if name.startswith("hf:/"):
        return "hf://" + name.removeprefix("hf:").lstrip("/")  # Path() folds "//" into "/".
    return name


def read_bytes(source: str | Path) -> bytes:
    name = source_name(source)
    if str(source) == "-":
        if sys.stdin is None:
            raise InputError("Standard input is closed. Pipe prompts in, or name a file.")
        return _read_within_limit(sys.stdin.buffer, name)
    path = hub.download(name) if name.startswith("hf://") else Path(source)
    try:
        if path.is_dir():
            raise InputError(f"{name} is a folder. Name a prompt file inside it.")
        check_file_size(path.stat().st_size, name)
        with path.open("rb") as file:
            return _read_within_limit(file, name)
    except FileNotFoundError:
        raise InputError(f"{name} does not exist. Check the path.") from None
    except OSError as error:
        raise InputError(
            f"{name} can't be read ({error.strerror}). Check the path and its permissions."
        ) from error


def _read_within_limit(stream: BinaryIO, name: str) -> bytes:
    """A pipe has no size to ask for, so it is measured as it arrives."""
    chunks, size = [], 0
    while chunk := stream.read(CHUNK_BYTES):
        size += len(chunk)
        check_file_size(size, name)
        chunks.append(chunk)
    return b"".join(chunks)
