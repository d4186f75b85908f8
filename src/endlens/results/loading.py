"""Opening a saved result of any kind."""

from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from endlens import artifacts
from endlens.errors import ArtifactError
from endlens.results import Result, causes, comparison, evaluation, study  # noqa: F401 - every kind


def load_result(path: str | Path) -> Result:
    """What `result.save` wrote, or the results.json in a command's output folder."""
    path = artifacts.results_file(path)
    fields = artifacts.read_json(path, "results")
    kinds = {each.kind: each for each in Result.__subclasses__()}
    kind = str(fields.get("result", study.Study.kind))  # version 1 knew only studies
    if kind not in kinds:
        raise ArtifactError(f"{path} holds an unknown result, {kind!r}. Upgrade endlens.")
    try:
        return TypeAdapter(kinds[kind]).validate_python(fields)
    except ValidationError as error:
        place = ".".join(map(str, error.errors()[0]["loc"]))
        raise ArtifactError(f"{path} has no valid {place!r}. Make it again.") from error
