"""Stored files, each with its kind, its format's version and its checksums."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from endlens.errors import ArtifactError, InputError
from endlens.writing import replacing

if TYPE_CHECKING:
    from torch import Tensor

Stored = tuple[dict[str, "Tensor"], dict[str, Any]]
"""Tensors, and fields in JSON's types."""

RESULTS_FILE = "results.json"
FORMAT_VERSIONS = {"guard": 2, "lens": 1, "probe": 1, "results": 2, "shard": 1, "trace": 1}


def results_file(path: str | Path) -> Path:
    """A command's output folder stands for the result in it."""
    return Path(path) / RESULTS_FILE if Path(path).is_dir() else Path(path)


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
