"""Versioned safetensors files, and writing that never leaves half a file."""

import glob
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from endlens.errors import ArtifactError, InputError, ResourceError

if TYPE_CHECKING:
    from torch import Tensor

Stored = tuple[dict[str, "Tensor"], dict[str, Any]]
"""Tensors, and fields in JSON's types."""

FORMAT_VERSIONS = {"guard": 2, "lens": 1, "probe": 1, "results": 2, "shard": 1, "trace": 1}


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


def header(kind: str) -> dict[str, Any]:
    return {"kind": kind, "format_version": FORMAT_VERSIONS[kind]}


def require_header(fields: Any, kind: str, path: str | Path) -> None:
    found = fields.get("kind") if isinstance(fields, dict) else None
    if found != kind:
        instead = f"an endlens {found}" if str(found) in FORMAT_VERSIONS else "not from endlens"
        raise ArtifactError(f"{path} is not a {kind} file: it is {instead}. Name a {kind} file.")
    if fields.get("format_version") not in range(1, FORMAT_VERSIONS[kind] + 1):
        raise ArtifactError(
            f"{path} has format version {fields.get('format_version')}, and this endlens reads "
            f"up to {FORMAT_VERSIONS[kind]}. Upgrade endlens."
        )


def save(
    path: str | Path, kind: str, tensors: Mapping[str, "Tensor"], fields: Mapping[str, Any]
) -> None:
    from safetensors.torch import save_file

    dense = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    text = json.dumps({**fields, **header(kind)})
    with replacing(path) as scratch:
        save_file(dense, scratch, metadata=_metadata(dense, text))


def load(path: str | Path, kind: str, check: bool = True) -> Stored:
    """The tensors, mapped from the file, and the fields. Both are checked against the digests."""
    with _opened(path, kind) as (file, fields):
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        found = file.metadata()
    if check:
        expected = _metadata(tensors, found["endlens"])
        if "sha256" not in found or not found.items() <= expected.items():
            raise _damaged(path, kind)
    return tensors, fields


def peek(path: str | Path, kind: str) -> dict[str, Any]:
    """The fields, checked. No tensor is read if their own digest vouches for them."""
    with _opened(path, kind) as (file, fields):
        found = file.metadata()
    is_intact = found.get("fields_sha256") == digest({}, found["endlens"])
    return fields if is_intact else load(path, kind)[1]


def _metadata(tensors: Mapping[str, "Tensor"], text: str) -> dict[str, str]:
    return {"endlens": text, "sha256": digest(tensors, text), "fields_sha256": digest({}, text)}


def read_json(path: str | Path, kind: str) -> dict[str, Any]:
    _require_file(path, kind)
    try:
        fields: dict[str, Any] = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise _damaged(path, kind) from error
    require_header(fields, kind, path)
    return fields


@contextmanager
def _opened(path: str | Path, kind: str) -> Iterator[tuple[Any, dict[str, Any]]]:
    _require_file(path, kind)
    try:
        with safe_open(path, framework="pt") as file:
            fields = json.loads((file.metadata() or {}).get("endlens", "null"))
            require_header(fields, kind, path)
            yield file, fields
    except (SafetensorError, json.JSONDecodeError) as error:
        raise _damaged(path, kind) from error


def _require_file(path: str | Path, kind: str) -> None:
    if not Path(path).is_file():
        raise InputError(f"There is no {kind} file at {path}. Check the path.")


def _damaged(path: str | Path, kind: str) -> ArtifactError:
    return ArtifactError(
        f"{path} is truncated, damaged or not a {kind} file. Restore it, or make it again."
    )


def digest(tensors: Mapping[str, "Tensor"], text: str = "") -> str:
    import torch

    hasher = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        hasher.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        hasher.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return hasher.hexdigest()


@contextmanager
def _explaining_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ResourceError(
            f"Can't write {path}: {cause}. Free some space, or choose a writable folder."
        ) from error
