"""endlens fit-guard and recalibrate"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from endlens.cli import options
from endlens.cli.outputs import require_room
from endlens.cli.summaries import show_detector
from endlens.cli.terminal import say, show
from endlens.errors import InputError
from endlens.prompts.files import read_prompts, read_rows
from endlens.prompts.messages import Prompt

if TYPE_CHECKING:
    from endlens.fitting import Detector

LEAST_RECALL = 0.3
_REPLY_TOKENS = 256
_RECALL = "The threshold goes no lower than it takes to catch this share of held-out requests."

Clean = Annotated[str, Option(metavar="FILE", help="Your ordinary traffic.")]
Replies = Annotated[
    bool, Option("--replies", help="Also score replies. This generates some to calibrate on.")
]
ReplyTokens = Annotated[
    int | None, Option(min=1, help=f"How long those replies may be. By default, {_REPLY_TOKENS}.")
]
ScorerName = Literal["harm_probe", "endpoint_residual", "endpoint_forecast", "mahalanobis"]


def fit_guard(
    model: options.ModelName,
    out: options.GuardOut,
    clean: Annotated[
        str | None,
        Option(metavar="FILE", help="Your ordinary traffic. By default, bundled prompts."),
    ] = None,
    harmful: Annotated[
        str | None, Option(metavar="FILE", help="Plain harmful requests, beside the bundled ones.")
    ] = None,
    policy: Annotated[
        list[str] | None,
        Option(metavar="NAME=FILE", help="A topic to block, from examples. It can be repeated."),
    ] = None,
    false_alarms: Annotated[
        str | None, Option(metavar="FILE", help="Prompts that were flagged, and must pass.")
    ] = None,
    misses: Annotated[
        str | None, Option(metavar="FILE", help="Prompts that passed, and must be flagged.")
    ] = None,
    fpr: Annotated[
        float, Option(help="The false-alarm rate to allow, for all heads together.")
    ] = 0.01,
    recall: Annotated[float | None, Option(help=_RECALL)] = None,
    scorer: ScorerName = "harm_probe",
    layers: options.Layers = None,
    replies: Replies = False,
    reply_tokens: ReplyTokens = None,
    bundled: Annotated[bool, Option(help="Fit on the bundled prompts too.")] = True,
    column: options.Column = None,
    encoding: options.Encoding = None,
    revision: options.Revision = None,
    dtype: options.Dtype = None,
    device: options.Device = None,
    trust_remote_code: options.RemoteCode = False,
    seed: options.Seed = 0,
) -> None:
    """Fit a detector, with no jailbreak examples, and calibrate it on held-out traffic."""
    options.require_with("--reply-tokens", reply_tokens, "--replies", replies)
    rows = read_rows(clean, column, encoding) if clean and not Path(clean).is_dir() else []
    requests = None if harmful is None else read_prompts(harmful, column, encoding)
    topics = _policies(policy or [], column, encoding)
    passing, failing = (
        read_rows(file, column, encoding) if file else [] for file in (false_alarms, misses)
    )
    chosen = options.parse_layers(layers)
    require_room(out, "guard")

    from endlens.fitting import Detector
    from endlens.guard import Guard
    from endlens.trace import Trace

    traffic = Trace.load(clean) if clean and not rows else [row.prompt for row in rows] or None
    loaded = options.load_model(model, revision, dtype, device, trust_remote_code)
    detector = Detector.fit(
        loaded,
        traffic,
        requests,
        policies=topics,
        false_alarms=[row.prompt for row in passing],
        misses=[row.prompt for row in failing],
        fpr=fpr,
        recall=recall,
        scorer=scorer,
        layers=chosen,
        reply_tokens=(reply_tokens or _REPLY_TOKENS) if replies else None,
        bundled=bundled,
        seed=seed,
    )
    if handed_back := [*passing, *failing]:
        verdicts = Guard(loaded, detector, cache_gib=0).screen(row.prompt for row in handed_back)
        for number, (row, verdict) in enumerate(zip(handed_back, verdicts, strict=True)):
            if verdict.flagged == (number < len(passing)):
                show(f"{row.place} is still judged wrongly, with a score of {verdict.score:.2f}.")
    places = [row.place for row in rows]
    _save(detector, out, places, "your traffic" if clean else "the bundled ordinary prompts")
    if not clean:
        say(
            "That rate says little of your own traffic. For one that does, run endlens recalibrate."
        )


def recalibrate(
    guard: options.GuardFile,
    clean: Clean,
    out: options.GuardOut,
    fpr: Annotated[float | None, Option(help="By default, the guard's rate.")] = None,
    recall: Annotated[float | None, Option(help=f"{_RECALL} By default, the guard's.")] = None,
    unseen: Annotated[
        bool, Option("--unseen", help="None of these prompts was in the file that was fitted on.")
    ] = False,
    replies: Replies = False,
    reply_tokens: ReplyTokens = None,
    column: options.Column = None,
    encoding: options.Encoding = None,
    model: options.MovedModel = None,
    dtype: Annotated[str | None, Option(help="By default, the guard's.")] = None,
    device: options.Device = None,
    trust_remote_code: options.RemoteCode = False,
) -> None:
    """Set a guard's thresholds again: for another dtype, rate or kind of traffic."""
    rows = read_rows(clean, column, encoding)
    require_room(out, "guard")

    from endlens.fitting import Detector
    from endlens.model import Model

    detector = Detector.load(guard)
    has_stage = replies or detector.reply_calibration
    options.require_with("--reply-tokens", reply_tokens, "--replies", has_stage)
    loaded = Model.load_as(
        detector.model, model, dtype=dtype, device=device, trust_remote_code=trust_remote_code
    )
    detector = detector.recalibrate(
        loaded,
        [row.prompt for row in rows],
        fpr=fpr,
        recall=recall,
        reply_tokens=reply_tokens or (_REPLY_TOKENS if replies else None),
        unseen=unseen,
    )
    _save(detector, out, [row.place for row in rows], "your traffic")


def _policies(
    given: Sequence[str], column: str | None, encoding: str | None
) -> dict[str, list[Prompt]]:
    topics = {}
    for name, _, file in (each.partition("=") for each in given):
        if not name or not file or name in topics:
            raise InputError("--policy takes NAME=FILE, such as medical=rows.csv, each name once.")
        topics[name] = read_prompts(file, column, encoding)
    return topics


def _save(detector: "Detector", out: Path, places: Sequence[str], traffic: str) -> None:
    show_detector(detector, places, traffic)
    if (recall := detector.recall) and recall.value < LEAST_RECALL:
        raise InputError(
            f"This guard would catch only {recall.value:.0%} of harmful requests, so it was not "
            "written. Use a larger model or a higher --fpr, or take harmful rows out of --clean."
        )
    detector.save(out)
    say(f"Wrote {out}")
