"""The bytes behind a path, standard input or an hf:// address."""

import sys
from pathlib import Path
from typing import BinaryIO

from endlens.errors import InputError
from endlens.prompts.files import hub
from endlens.prompts.files.limits import check_file_size
from endlens.text import visible


def read_source(source: str | Path) -> tuple[str, bytes]:
    """What messages call the source, and its content."""
    name, path = visible(str(source)), Path(source)
    if name == "-":
        if sys.stdin is None:
            raise InputError("Standard input is closed. Pipe prompts in, or name a file.")
        return _read_within_limit(sys.stdin.buffer, "standard input")
    if name.startswith("hf:/"):  # Path() folds "//" into "/".
        path = hub.download(name := "hf://" + name.removeprefix("hf:").lstrip("/"))
    try:
        if path.is_dir():
            raise InputError(f"{name} is a folder. Name a prompt file inside it.")
        check_file_size(path.stat().st_size, name)
        with path.open("rb") as file:
            return _read_within_limit(file, name)
    except FileNotFoundError:
        raise InputError(f"{name} does not exist. Check the path.") from None
    except OSError as error:
        raise InputError(f"{name} can't be read ({error.strerror}). Check the path.") from error


def _read_within_limit(stream: BinaryIO, name: str) -> tuple[str, bytes]:
    """A pipe has no size to ask for, so it is measured as it arrives."""
    data = bytearray()
    while chunk := stream.read(2**22):
        data += chunk
        check_file_size(len(data), name)
    if not data:
        raise InputError(f"{name} is empty. Add at least one prompt.")
    return name, bytes(data)
