"""endlens screen and evaluate"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from endlens import writing
from endlens.cli import options
from endlens.cli.outputs import as_run, require_room
from endlens.cli.terminal import say, show, show_table
from endlens.cli.verdicts import write_verdicts
from endlens.errors import InputError
from endlens.prompts.files import Row, read_rows

if TYPE_CHECKING:
    from endlens.guard import Guard
    from endlens.results.evaluation import SetResult


def screen(
    file: Annotated[str, Argument(help="Prompts, or - for standard input.")],
    guard: options.GuardFile,
    as_json: Annotated[bool, Option("--json", help="One JSON object a prompt.")] = False,
    as_csv: Annotated[bool, Option("--csv", help="A table for a spreadsheet.")] = False,
    trust_system: options.TrustSystem = False,
    column: options.Column = None,
    encoding: options.Encoding = None,
    ray: options.Ray = None,
    workers: options.Workers = None,
    model: options.MovedModel = None,
    device: options.Device = None,
    trust_remote_code: options.RemoteCode = False,
) -> None:
    """Give each prompt a verdict, in the order of the file and with its other columns."""
    if as_json and as_csv:
        raise InputError("Choose one of --json and --csv.")
    options.require_with("--workers", workers, "--ray", ray)
    rows = read_rows(file, column, encoding)
    prompts, load = (
        [row.prompt for row in rows],
        _loader(guard, model, device, trust_remote_code, trust_system),
    )

    from endlens.cluster import Cluster

    with options.naming_places(rows):
        verdicts = Cluster(ray, workers).screen(prompts, load) if ray else load().screen(prompts)
    write_verdicts(rows, verdicts, "json" if as_json else "csv" if as_csv else "table")
    say(f"Flagged {sum(verdict.flagged for verdict in verdicts):,} of {len(rows):,} prompts.")


def evaluate(
    guard: options.GuardFile,
    attacks: Annotated[list[str], Option(metavar="FILE...", help="One file for each attack set.")],
    benign: Annotated[list[str], Option(metavar="FILE...", help="One file for each benign set.")],
    as_json: Annotated[bool, Option("--json", help="Print the whole result as JSON.")] = False,
    html: Annotated[Path | None, Option(help="Also write a page with charts.")] = None,
    trust_system: options.TrustSystem = False,
    column: options.Column = None,
    encoding: options.Encoding = None,
    model: options.MovedModel = None,
    device: options.Device = None,
    trust_remote_code: options.RemoteCode = False,
    seed: options.Seed = 0,
) -> None:
    """Measure recall and false alarms, with intervals, beside TF-IDF and length."""
    sets = [_named_sets(files, column, encoding) for files in (attacks, benign)]
    if html:
        require_room(html, "report")

    from endlens import report, study

    loaded = _loader(guard, model, device, trust_remote_code, trust_system)()
    prompts = [{name: [row.prompt for row in rows] for name, rows in each.items()} for each in sets]
    with options.naming_places([row for each in sets for rows in each.values() for row in rows]):
        result = study.evaluate(loaded, *prompts, seed=seed)
    if as_json:
        print(json.dumps(result.to_dict()))
    else:
        show_table(
            ["attacks", "prompts", "recall", "AUC", "TF-IDF recall, AUC", "length recall, AUC"],
            [_row(name, each) for name, each in result.attacks.items()],
        )
        show(f"Mean recall {result.mean_recall:.3f}. Brackets hold 95% intervals.")
        show()
        show_table(
            ["benign", "prompts", "false alarms", "TF-IDF", "length"],
            [_row(name, each) for name, each in result.benign.items()],
        )
    if html:
        writing.write_text(html, report.page(as_run(result)))
        say(f"Wrote {html}")


def _loader(
    path: Path, model: str | None, device: str | None, remote_code: bool, trust_system: bool
) -> Callable[[], "Guard"]:
    from endlens.guard import Guard

    return lambda: Guard.load(
        path,
        model=model,
        device=device,
        trust_remote_code=remote_code,
        screen_only=True,
        trust_system=trust_system,
        cache_gib=0,
    )


def _named_sets(files: list[str], column: str | None, encoding: str | None) -> dict[str, list[Row]]:
    stems = [Path(file).stem for file in files]
    return {
        stem if stems.count(stem) == 1 else file: read_rows(file, column, encoding)
        for stem, file in zip(stems, files, strict=True)
    }


def _row(name: str, result: "SetResult") -> list[object]:
    own = [f"{each:.3f}" for each in (result.detector.flagged, result.detector.auc) if each]
    baselines = [
        ", ".join(f"{each.value:.3f}" for each in (baseline.flagged, baseline.auc) if each)
        for baseline in (result.tfidf, result.length)
    ]
    return [name, result.count, *own, *baselines]
