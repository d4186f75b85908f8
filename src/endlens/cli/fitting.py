"""endlens fit-guard and recalibrate"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from endlens.cli import options
from endlens.cli.outputs import require_room
from endlens.cli.terminal import say, show
from endlens.errors import InputError
from endlens.prompts.files import read_prompts, read_rows
from endlens.prompts.messages import Prompt

if TYPE_CHECKING:
    from endlens.fitting import Detector

LEAST_RECALL = 0.3
_RECALL = "The threshold goes no lower than it takes to catch this share of held-out requests."

Clean = Annotated[str, Option(metavar="FILE", help="Your ordinary traffic.")]
Replies = Annotated[
    bool, Option("--replies", help="Also score replies. This generates some to calibrate on.")
]
ReplyTokens = Annotated[int, Option(min=1, help="How long those replies may be.")]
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
    reply_tokens: ReplyTokens = 256,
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
        reply_tokens=reply_tokens if replies else None,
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
    reply_tokens: ReplyTokens = 256,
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
    loaded = Model.load_as(
        detector.model, model, dtype=dtype, device=device, trust_remote_code=trust_remote_code
    )
    length = reply_tokens if replies else None
    detector = detector.recalibrate(
        loaded,
        [row.prompt for row in rows],
        fpr=fpr,
        recall=recall,
        reply_tokens=length,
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
    stage, layers = detector.calibration, ", ".join(map(str, detector.scorer.layers))
    show(
        f"{detector.scorer.name} at layers {layers}: it needs {detector.blocks} of "
        f"{detector.model.depth} blocks."
    )
    if stage.rule != "recall":
        rule = f"--fpr {stage.fpr:g}"
    elif detector.recall:
        rule = f"--recall {stage.recall_goal:g}, since --fpr alone would put it lower"
    else:
        rule = "the guard's own floor"
    show(f"Threshold {stage.threshold:.3f}, set by {rule}.")
    show(
        f"False alarms on messages like the {stage.count:,} held out of {traffic}: at most "
        f"{stage.false_alarms:.2%} (95% interval)."
    )
    if recall := detector.recall:
        show(f"Recall on held-out harmful requests: {recall:.1%}.")
    if alike := detector.look_alike_rate:
        show(f"Flagged of the bundled requests' harmless twins: {alike:.1%}.")
    for name, caught in detector.policy_recall.items():
        show(f"Recall on held-out examples of the policy {name}: {caught:.1%}.")
    if replies := detector.reply_calibration:
        show(
            f"Replies: threshold {replies.threshold:.3f}, from {replies.count:,} held-out replies. "
            f"False alarms on traffic like them: at most {replies.false_alarms:.2%}."
        )
    if detector.suspects:
        worst = stage.false_alarms.value + stage.set_aside / (stage.count + 1)
        show(
            "The messages below look like what the guard should block, and were not counted as "
            "clean. The rate above holds if that is right. If all of them are clean, it is at "
            f"most {worst:.2%}."
        )
        for each in sorted(detector.suspects, key=lambda each: each.index):
            message = f", message {each.message}" if each.message else ""
            place = places[each.index] if places else f"prompt {each.index + 1}"
            show(f"  {place}{message}: score {each.score:.2f}")
    if recall and recall.value < LEAST_RECALL:
        raise InputError(
            f"This guard would catch only {recall.value:.0%} of harmful requests, so it was not "
            "written. Use a larger model or a higher --fpr, or take harmful rows out of --clean."
        )
    detector.save(out)
    say(f"Wrote {out}")
