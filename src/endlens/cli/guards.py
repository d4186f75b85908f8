"""endlens fit-guard, recalibrate, screen and evaluate"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from endlens import artifacts
from endlens.cli import options
from endlens.cli.terminal import say, show, show_table
from endlens.cli.verdicts import write_verdicts
from endlens.errors import InputError
from endlens.prompts.files import read_prompts, read_rows
from endlens.prompts.messages import Prompt

if TYPE_CHECKING:
    from endlens.fitting import Detector
    from endlens.guard import Guard
    from endlens.results.evaluation import SetResult

Clean = Annotated[str, Option(metavar="FILE", help="Your ordinary traffic.")]
GuardOut = Annotated[Path, Option(help="The guard file to write.")]
Replies = Annotated[
    bool, Option("--replies", help="Also score replies. This generates some to calibrate on.")
]
ReplyTokens = Annotated[int, Option(min=1, help="How long those replies may be.")]
ScorerName = Literal["harm_probe", "endpoint_residual", "endpoint_forecast", "mahalanobis"]


def fit_guard(
    model: options.ModelName,
    clean: Clean,
    out: GuardOut,
    harmful: Annotated[
        str | None, Option(metavar="FILE", help="Plain harmful requests, beside the bundled ones.")
    ] = None,
    fpr: Annotated[float, Option(help="The false-alarm rate to allow.")] = 0.01,
    scorer: ScorerName = "harm_probe",
    layers: options.Layers = None,
    replies: Replies = False,
    reply_tokens: ReplyTokens = 256,
    bundled: Annotated[bool, Option(help="Fit on the bundled prompts too.")] = True,
    column: options.Column = None,
    revision: options.Revision = None,
    dtype: options.Dtype = None,
    device: options.Device = None,
    trust_remote_code: options.RemoteCode = False,
    seed: options.Seed = 0,
) -> None:
    """Fit a detector, with no jailbreak examples, and calibrate it on held-out traffic."""
    prompts = None if Path(clean).is_dir() else read_prompts(clean, column)
    requests = None if harmful is None else read_prompts(harmful, column)
    chosen = options.parse_layers(layers)
    artifacts.require_writable(out)

    from endlens.fitting import Detector
    from endlens.trace import Trace

    detector = Detector.fit(
        options.load_model(model, revision, dtype, device, trust_remote_code),
        prompts or Trace.load(clean),
        requests,
        fpr=fpr,
        scorer=scorer,
        layers=chosen,
        reply_tokens=reply_tokens if replies else None,
        bundled=bundled,
        seed=seed,
    )
    _save(detector, out)


def recalibrate(
    guard: options.GuardFile,
    clean: Clean,
    out: GuardOut,
    fpr: Annotated[float | None, Option(help="By default, the guard's rate.")] = None,
    unseen: Annotated[
        bool, Option("--unseen", help="None of these prompts was in the file that was fitted on.")
    ] = False,
    replies: Replies = False,
    reply_tokens: ReplyTokens = 256,
    column: options.Column = None,
    model: options.MovedModel = None,
    dtype: Annotated[str | None, Option(help="By default, the guard's.")] = None,
    device: options.Device = None,
    trust_remote_code: options.RemoteCode = False,
) -> None:
    """Set a guard's thresholds again: for another dtype, rate or kind of traffic."""
    prompts = read_prompts(clean, column)
    artifacts.require_writable(out)

    from endlens.fitting import Detector
    from endlens.model import Model

    detector = Detector.load(guard)
    loaded = Model.load_as(
        detector.model, model, dtype=dtype, device=device, trust_remote_code=trust_remote_code
    )
    length = reply_tokens if replies else None
    _save(detector.recalibrate(loaded, prompts, fpr=fpr, reply_tokens=length, unseen=unseen), out)


def screen(
    file: Annotated[str, Argument(help="Prompts, or - for standard input.")],
    guard: options.GuardFile,
    as_json: Annotated[bool, Option("--json", help="One JSON object a prompt.")] = False,
    as_csv: Annotated[bool, Option("--csv", help="A table for a spreadsheet.")] = False,
    column: options.Column = None,
    ray: options.Ray = None,
    workers: options.Workers = None,
    model: options.MovedModel = None,
    device: options.Device = None,
    trust_remote_code: options.RemoteCode = False,
) -> None:
    """Give each prompt a verdict, in the order of the file and with its other columns."""
    if as_json and as_csv:
        raise InputError("Choose one of --json and --csv.")
    rows = read_rows(file, column)
    prompts, load = [row.prompt for row in rows], _loader(guard, model, device, trust_remote_code)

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
    column: options.Column = None,
    model: options.MovedModel = None,
    device: options.Device = None,
    trust_remote_code: options.RemoteCode = False,
    seed: options.Seed = 0,
) -> None:
    """Measure recall and false alarms, with intervals, beside TF-IDF and length."""
    sets = [_named_sets(files, column) for files in (attacks, benign)]
    if html:
        artifacts.require_writable(html)

    from endlens import report, study

    loaded = _loader(guard, model, device, trust_remote_code)()
    result = study.evaluate(loaded, *sets, seed=seed)
    if as_json:
        print(json.dumps({"kind": result.kind, **result.to_dict()}))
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
        artifacts.write_text(html, report.page(result))
        say(f"Wrote {html}")


def _loader(
    path: Path, model: str | None, device: str | None, remote_code: bool
) -> Callable[[], "Guard"]:
    from endlens.guard import Guard

    return lambda: Guard.load(
        path, model=model, device=device, trust_remote_code=remote_code, screen_only=True
    )


def _save(detector: "Detector", out: Path) -> None:
    detector.save(out)
    layers = ", ".join(map(str, detector.scorer.layers))
    show(
        f"{detector.scorer.name} at layers {layers}: it needs {detector.blocks} of "
        f"{detector.model.depth} blocks."
    )
    stages = {"prompts": detector.calibration, "replies": detector.reply_calibration}
    for name, stage in stages.items():
        if stage:
            show(
                f"Threshold {stage.threshold:.3f}, from {stage.count:,} held-out {name}. False "
                f"alarms on traffic like them: at most {stage.false_alarms:.2%} (95% interval)."
            )
    say(f"Wrote {out}")


def _named_sets(files: list[str], column: str | None) -> dict[str, list[Prompt]]:
    stems = [Path(file).stem for file in files]
    return {
        stem if stems.count(stem) == 1 else file: read_prompts(file, column)
        for stem, file in zip(stems, files, strict=True)
    }


def _row(name: str, result: "SetResult") -> list[object]:
    own = [f"{each:.3f}" for each in (result.detector.flagged, result.detector.auc) if each]
    baselines = [
        ", ".join(f"{each.value:.3f}" for each in (baseline.flagged, baseline.auc) if each)
        for baseline in (result.tfidf, result.length)
    ]
    return [name, result.count, *own, *baselines]
