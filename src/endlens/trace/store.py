"""A job's results on disk: safetensors shards and a manifest.

The manifest is written first and says how many shards there will be. Each shard is written whole
or not at all, and carries the job's digest and its own checksum. So the files present are the
progress: a run resumes by making the shards that are missing, from any number of processes.
"""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from endlens import artifacts, writing
from endlens.artifacts import Stored
from endlens.errors import ArtifactError, InputError, ResourceError

MANIFEST = "manifest.json"
_SHARDS = "shard-*.safetensors"
_PER_PROMPT = ("prompts", "beside", "lengths", "replies", "log_odds", "checkpoints")


@dataclass(frozen=True)
class Store:
    folder: Path
    job: str
    """A digest of the model, the prompts and the options."""
    shards: int
    prompts: int

    @classmethod
    def create(cls, folder: str | Path, job: object, shards: int, prompts: int) -> Self:
        """Start a store, or take up the one that the same job left."""
        store = cls(Path(folder).absolute(), _digest(job), shards, prompts)
        has_shards = any(store.folder.glob(_SHARDS))  # first, as another run may be starting
        if not (store.folder / MANIFEST).exists():
            if has_shards:
                raise ArtifactError(
                    f"{folder} holds shards but no {MANIFEST}. Choose another folder."
                )
            store._write_manifest()
        if cls.open(folder) != store:
            raise InputError(
                f"{folder} holds a trace of another model, other prompts or other options. "
                "Choose another folder, or delete that one."
            )
        return store

    @classmethod
    def in_cache(cls, cache: str | Path, job: object, shards: int, prompts: int) -> Self:
        """The job's private store among others. No other job has its folder, so none is refused."""
        digest = _digest(job)
        store = cls(Path(cache).absolute() / digest[:32], digest, shards, prompts)
        with suppress(ArtifactError, InputError):
            if cls.open(store.folder) == store:
                return store
        writing.make_private_folder(store.folder.parent)
        writing.make_private_folder(store.folder)
        store._write_manifest()
        return store

    @classmethod
    def open(cls, folder: str | Path) -> Self:
        path = Path(folder) / MANIFEST
        if not path.is_file():
            raise InputError(
                f"There is no trace in {folder}: it has no {MANIFEST}. Check the path."
            )
        fields = artifacts.read_json(path, "trace")
        try:
            return cls(
                Path(folder).absolute(),
                fields["job"],
                int(fields["shards"]),
                int(fields["prompts"]),
            )
        except (KeyError, TypeError, ValueError) as error:
            raise ArtifactError(f"{path} is damaged. Restore it, or trace again.") from error

    def path(self, shard: int) -> Path:
        return self.folder / f"shard-{shard:05}.safetensors"

    def missing(self) -> list[int]:
        """The shards still to be made. A damaged one is among them."""
        return [shard for shard in range(self.shards) if not self._is_whole(shard)]

    def fill(self, shard: int, indices: Sequence[int], work: Callable[[], Stored]) -> None:
        """Make a shard, unless it is there. `indices` are its prompts' places in the job."""
        if self._is_whole(shard):
            return
        tensors, fields = work()
        place = {"job": self.job, "shard": shard, "indices": list(indices)}
        try:
            artifacts.save(self.path(shard), "shard", tensors, fields | place)
        except ResourceError:
            if not self._is_whole(shard):  # or else another run finished, and swept
                raise

    def sweep(self) -> None:
        """Delete scratch files. Only once every shard is there does no other run need its own."""
        writing.remove_scratch(self.folder, _SHARDS)

    def read(self, shard: int, check: bool = True) -> Stored:
        """A shard's tensors, mapped from its file, and its fields."""
        tensors, fields = artifacts.load(self.path(shard), "shard", check)
        self._require_ours(shard, fields)
        return tensors, fields

    def fields(self) -> dict[str, Any]:
        """The shards' fields as one, with lists by prompt in the order given. `places` has each
        prompt's shard and its row there."""
        shards = [self._fields_of(shard) for shard in range(self.shards)]
        found = {
            index: (shard, row)
            for shard, fields in enumerate(shards)
            for row, index in enumerate(fields["indices"])
        }
        if not found or len(found) != self.prompts:
            raise ArtifactError(f"{self.folder / MANIFEST} is damaged. Restore it, or trace again.")
        places = [found[index] for index in range(self.prompts)]
        joined = {
            name: [shards[at][name][row] if name in shards[at] else None for at, row in places]
            for name in _PER_PROMPT
            if any(name in fields for fields in shards)
        }
        return shards[0] | joined | {"places": places}

    def _write_manifest(self) -> None:
        fields = {**artifacts.header("trace"), **asdict(self)}
        del fields["folder"]
        writing.write_text(self.folder / MANIFEST, json.dumps(fields, indent=1))

    def _fields_of(self, shard: int) -> dict[str, Any]:
        if not self.path(shard).is_file():
            raise ArtifactError(
                f"{self.path(shard)} is missing, so the trace is unfinished. "
                "Run the same endlens trace command again."
            )
        fields = artifacts.peek(self.path(shard), "shard")
        self._require_ours(shard, fields)
        return fields

    def _require_ours(self, shard: int, fields: Mapping[str, Any]) -> None:
        if (fields.get("job"), fields.get("shard")) != (self.job, shard):
            raise ArtifactError(
                f"{self.path(shard)} belongs to another trace or place. "
                "Run the same endlens trace command again to replace it."
            )

    def _is_whole(self, shard: int) -> bool:
        try:
            self.read(shard)
        except (ArtifactError, InputError):
            return False
        return True


def _digest(job: object) -> str:
    return hashlib.sha256(repr(job).encode()).hexdigest()
