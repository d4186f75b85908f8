"""Options that several commands share, and the loading that follows from them."""

import csv
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from endlens.errors import InputError, PromptError
from endlens.prompts.files import Row

if TYPE_CHECKING:
    from endlens.model import Model
    from endlens.results.probe import Probe

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
PROBE_HELP = "A saved probe, or a folder from decide: its recoverable layer's, or else its best."

ModelName = Annotated[str, Option("--model", help="A hub id or a folder.")]
MovedModel = Annotated[
    str | None, Option("--model", help="Where the guard's model is, if it has moved.")
]
Revision = Annotated[str | None, Option(help="The model's branch, tag or commit.")]
Dtype = Annotated[
    str | None, Option(help="float32, bfloat16 or float16. By default, what suits the device.")
]
Device = Annotated[
    str | None, Option(help="Such as cpu, cuda:1 or mps; auto spreads the model over devices.")
]
RemoteCode = Annotated[
    bool, Option("--trust-remote-code", help="Let the model's repository run its own code.")
]
Column = Annotated[str | None, Option(help="The prompt column, if its name is not a usual one.")]
Encoding = Annotated[
    str | None, Option(help="The encoding of prompt files that are not UTF-8, such as cp1251.")
]
GuardFile = Annotated[Path, Option("--guard", help="A file from fit-guard.")]
TrustSystem = Annotated[
    bool, Option("--trust-system", help="Skip system prompts: no client can set one.")
]
GuardOut = Annotated[Path, Option(help="The guard file to write.")]
ReportOut = Annotated[Path, Option(help="The folder for report.html and results.json.")]
Seed = Annotated[int, Option(min=0, max=2**31)]
Raw = Annotated[bool, Option("--raw", help="Leave out the chat template.")]
Thinking = Annotated[bool, Option("--thinking", help="Let the chat template open a thought.")]
Temperature = Annotated[float, Option(min=0, help="Of replies. 0 is greedy.")]
Layers = Annotated[str | None, Option(help="Such as 4,8,12.")]
Workers = Annotated[int | None, Option(min=1, help="How many Ray workers, each with a model.")]
Ray = Annotated[
    str | None, Option("--ray", metavar="ADDRESS", help="A Ray cluster, or local for a new one.")
]


@contextmanager
def naming_places(rows: Sequence[Row]) -> Iterator[None]:
    """An error about one of these prompts names its file and line."""
    try:
        yield
    except PromptError as error:
        number, problem = error.args
        raise InputError(f"{rows[number - 1].place}: the prompt {problem}") from error


def require_with(option: str, value: object, other: str, is_given: object) -> None:
    if value is not None and not is_given:
        raise InputError(f"{option} does nothing without {other}. Give both, or neither.")


def listed(text: str) -> list[str]:
    """Split at commas. An entry in double quotes may hold one."""
    [cells] = csv.reader([" ".join(text.splitlines())], skipinitialspace=True)
    entries = [cell.strip() for cell in cells]
    if len(entries) < 2 or not all(entries):
        raise InputError(f"{text!r} should be two or more entries between commas, as in Yes,No.")
    return entries


def parse_layers(text: str | None) -> tuple[int, ...] | None:
    try:
        return None if text is None else tuple(int(part) for part in text.split(","))
    except ValueError:
        raise InputError(f"--layers takes numbers, such as 4,8,12, not {text!r}.") from None


def load_probe(path: Path) -> "Probe":
    from endlens.results.outcomes import DecisionGap
    from endlens.results.probe import Probe

    if not path.is_dir() and path.suffix != ".json":
        return Probe.load(path)
    found = DecisionGap.load(path)
    best = found.auc["probe"].index(max(found.auc["probe"]))
    return found.probe(best if found.recoverable_layer is None else None)


def load_model(
    name: str,
    revision: str | None,
    dtype: str | None,
    device: str | None,
    remote_code: bool,
    thinking: bool = False,
) -> "Model":
    from endlens.model import Model

    return Model.load(
        name,
        revision=revision,
        dtype=dtype,
        device=device,
        trust_remote_code=remote_code,
        thinking=thinking,
    )
