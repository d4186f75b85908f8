"""Writing that never leaves half a file."""

import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path

from safetensors import SafetensorError

from endlens.errors import InputError, ResourceError


@contextmanager
def replacing(path: str | Path) -> Iterator[Path]:
    """A scratch path that takes the place of `path` only once it is whole and on disk."""
    with _explaining_write_errors(Path(path)):
        path = _target(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        before = _stamp(path)
        try:
            # A folder, so that it also holds the temporary file that safetensors makes.
            with tempfile.TemporaryDirectory(
                ".partial", f".{path.name}.", path.parent, ignore_cleanup_errors=True
            ) as folder:
                scratch = Path(folder) / path.name
                scratch.touch()
                usual_mode = scratch.stat().st_mode
                yield scratch
                if scratch.stat().st_mode != usual_mode:  # safetensors ignores the umask
                    scratch.chmod(usual_mode)
                _sync(scratch)
                earlier = _scratch_of(path.parent, glob.escape(path.name))
                scratch.replace(path)
            _remove(earlier)
        except (OSError, SafetensorError):
            # If another writer has finished meanwhile, and swept, it counts as the later one.
            if _stamp(path) in (None, before):
                raise


def _target(path: str | Path) -> Path:
    """Links are written through. Moving a file onto a device or a pipe would delete it."""
    if Path(path).is_dir():
        raise InputError(f"{path} is a folder. Name a file to write.")
    if Path(path).exists() and not Path(path).is_file():
        raise InputError(f"{path} is a device, a pipe or a socket. Name a file to write.")
    return Path(os.path.realpath(path))


def _stamp(path: Path) -> tuple[int, int] | None:
    with suppress(FileNotFoundError):
        found = path.stat()
        return found.st_ino, found.st_mtime_ns
    return None


def _sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def remove_scratch(folder: Path, pattern: str) -> None:
    """Delete what killed writers left of the files whose names match."""
    _remove(_scratch_of(folder, pattern))


def _scratch_of(folder: Path, pattern: str) -> list[Path]:
    found = folder.glob(f".{pattern}.*.partial")
    return [each for each in found if fnmatch(each.name[1:].rsplit(".", 2)[0], pattern)]


def _remove(leftovers: list[Path]) -> None:
    for leftover in leftovers:
        shutil.rmtree(leftover, ignore_errors=True)
        with suppress(OSError):
            leftover.unlink()


def make_private_folder(path: Path) -> None:
    """A folder that is there already keeps its permissions: it may be anyone's, such as /tmp."""
    with _explaining_write_errors(path):
        path.mkdir(0o700, parents=True, exist_ok=True)


def write_text(path: str | Path, text: str) -> None:
    with replacing(path) as scratch:
        fill(scratch, text)


def fill(scratch: Path, text: str) -> None:
    # A page may quote a file's name, which need not be valid Unicode.
    scratch.write_text(text, "utf-8", "backslashreplace", newline="")
    _sync(scratch)


def require_writable(path: str | Path) -> None:
    """Fail now, not after an hour of work, if a file can't be put at `path`. Creates nothing."""
    with _explaining_write_errors(Path(path)):
        folder = next(parent for parent in _target(path).parents if parent.exists())
        tempfile.TemporaryFile(dir=folder).close()


@contextmanager
def _explaining_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ResourceError(
            f"Can't write {path}: {cause}. Free some space, or choose a writable folder."
        ) from error
